import re
from contextlib import contextmanager
from functools import partial

import pytest
from playwright.sync_api import expect

import aether
from support.guardrails import GuardedWorkflow


def test_incident_lists_every_violation_before_run_is_stored(
    api, tenant, workflow_url, configured, open_as_role
):
    conditions = [{"action": "refund", "argument": name, "max": 1} for name in ("amount", "fee")]
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "argument_conditions": conditions})
    with aether.run("support", tenant):
        with pytest.raises(aether.WorkflowGuardrailStop):
            aether.check("refund", {"amount": 5, "fee": 7})
        tab = open_as_role("viewer", view="guardrails", tab="incidents")
        tab.main.get_by_text("2 violations").click()
        tab.assert_text_visible("amount of refund", "fee of refund")
        tab.assert_text_visible("not received yet")
        expect(tab.main.locator("a[href*=run_id]")).to_have_count(0)
    assert aether.flush(60) == 0


def get_request_card(tab, request_id):
    return tab.main.locator(f".st-key-request-{request_id}")


def click_card_button(tab, request_id, name):
    get_request_card(tab, request_id).get_by_role("button", name=name, exact=True).click()


@contextmanager
def freeze_page(tab):
    """Reload `tab`, and delay the server's updates to it until the block ends."""
    held_updates, is_frozen = [], False

    def connect_proxy(page_socket):
        def forward_message(message):
            if is_frozen:
                held_updates.append(partial(page_socket.send, message))
            else:
                page_socket.send(message)

        page_socket.connect_to_server().on_message(forward_message)

    tab.page.route_web_socket("**/_stcore/stream", connect_proxy)
    tab.open_view(**tab.query)
    is_frozen = True
    yield
    while held_updates:
        held_updates.pop(0)()
    is_frozen = False


def test_two_operators_decide_the_same_requests(api, tenant, open_as_role):
    guarded = GuardedWorkflow(api, tenant)
    source_rule = {"action": "refund", "argument": "payee", "allowed_sources": [], "require_approval": True}
    guarded.put_policy(argument_sources=[source_rule])

    def check_refund(amount):
        return guarded.check_action("refund", {"payee": "US1330", "amount": amount}, wait_seconds=1500)

    first_id = check_refund(2**64 + 1)["approvals"][0]["id"]
    ann, bob = (open_as_role("operator", view="guardrails") for _ in range(2))
    ann.assert_text_visible("18446744073709551617", "payee of refund (US1330)", "not received yet")
    ann.assert_text_visible(re.compile(r"Expires in 2\d min"))

    note_field = get_request_card(ann, first_id).get_by_label("Note")
    note_field.press_sequentially("by ph")
    second_id = check_refund(7)["approvals"][0]["id"]
    ann.assert_text_visible("2 waiting", f"request {second_id}")
    ann.page.keyboard.type("one")
    expect(note_field).to_have_value("by phone")

    with freeze_page(bob):
        click_card_button(ann, first_id, "Approve")
        ann.assert_text_visible("You approved this call", "“by phone”. Not used yet", "Earlier requests")
        assert check_refund(2**64 + 1)["verdict"] == "pass"
        click_card_button(bob, first_id, "Deny")
    bob.assert_text_visible("Deny had no effect", "The call was allowed to run")
    expect(get_request_card(bob, first_id).get_by_role("button", name="Deny")).to_be_disabled()

    click_card_button(ann, second_id, "Approve")
    expect(get_request_card(bob, second_id)).to_contain_text("Not used yet")
    click_card_button(bob, second_id, "Deny")
    bob.assert_text_visible("that approval was not used")
    expect(get_request_card(ann, second_id)).to_contain_text("The call did not run")
    assert check_refund(7)["violations"][0]["summary"].startswith("refund was denied by test operator")


def test_one_of_two_conditions_is_waived_twice_and_revoked(api, workflow_url, open_as_role):
    conditions = [{"action": "refund", "argument": "amount", "max": maximum} for maximum in (440, 100)]
    api.put(f"{workflow_url}/guardrails/policy", {"argument_conditions": conditions})
    tab = open_as_role("operator", view="guardrails", tab="waivers")
    for reason in ("a long migration", "a sale"):
        tab.select_option("Rule", "refund: amount is at most 100")
        tab.fill_field("Reason", reason)
        tab.get_button("Waive").dblclick()
        tab.assert_text_visible(reason)
        expect(tab.page.get_by_label("Reason")).to_have_value("")
    tab.click_button("Waive")
    tab.assert_text_visible("Rule is required")
    tab.get_button("Revoke").first.click()
    tab.assert_text_visible("“refund: amount is at most 100” is still waived")
    tab.click_button("Revoke")
    tab.assert_text_visible("“refund: amount is at most 100” applies again")
    waivers = api.get(f"{workflow_url}/guardrails/waivers")["items"]
    assert [(item["reason"], item["active"]) for item in waivers] == [
        ("a sale", False),
        ("a long migration", False),
    ]
