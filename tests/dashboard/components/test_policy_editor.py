from playwright.sync_api import expect

from support.rendered_page import RenderedPage
from support.runs import make_run, make_tool_step


def test_policy_is_saved_only_after_backtest(api, tenant, workflow_url, open_as_role):
    api.ingest_runs(
        [
            make_run(tenant, index, steps=[make_tool_step("refund" if index < 3 else "lookup")])
            for index in range(10)
        ]
    )
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "max_step_count": 5, "allowed_models": []})
    tab = open_as_role("operator", view="guardrails", tab="policy")
    tab.select_option("Blocked actions", "refund")
    tab.assert_text_visible("+ refund")
    expect(tab.get_button("Save")).to_be_disabled()
    tab.click_button("Backtest")
    tab.assert_text_visible("3 runs", "30%")
    expect(tab.main.locator(".list-item b")).to_have_text("Blocked actions")
    assert api.get(f"{workflow_url}/guardrails/policy")["version"] == 1
    tab.click_button("Save")
    tab.assert_text_visible("Saved as version 2")
    stored = api.get(f"{workflow_url}/guardrails/policy")
    assert (stored["blocked_actions"], stored["max_step_count"], stored["allowed_models"]) == (
        ["refund"],
        5,
        [],
    )
    tab.select_tab("Versions")
    tab.assert_text_visible("What changed", "+ refund")


def test_two_operators_merge_their_edits_and_restore_a_version(api, tenant, workflow_url, open_as_role):
    api.ingest_runs([make_run(tenant, steps=[make_tool_step("refund"), make_tool_step("wire")])])
    path = f"{workflow_url}/guardrails/policy"
    condition = {"action": "refund", "argument": "amount", "max": 440.5, "none_of": [13], "optional": True}
    api.put(path, {"mode": "block", "argument_conditions": [condition]})
    ann, bob = (open_as_role("operator", view="guardrails", tab="policy") for _ in range(2))

    ann.main.get_by_text("Conditions, sources, limits").click()
    ann.click_button("Edit")
    ann.fill_field("At most", "100")
    ann.click_button("Apply")
    ann.assert_text_visible("+ refund: amount is at most 100 and none of 13, if given")
    bob.select_option("Blocked actions", "wires")
    bob.assert_text_visible("No stored run has called 'wires'. Did you mean 'wire'?")
    for tab in (ann, bob):
        tab.click_button("Backtest")
        tab.assert_text_visible("Runs tried")
    ann.click_button("Save")
    ann.assert_text_visible("Saved as version 2")
    bob.click_button("Save")
    bob.assert_text_visible("Your draft is not saved", "+ refund: amount is at most 100")
    assert api.get(path)["version"] == 2

    ann.select_tab("Versions")
    ann.select_option("Version", "v1")
    ann.assert_text_visible("Restoring it would change")
    bob.click_button("Merge into version 2")
    bob.click_button("Backtest")
    bob.click_button("Save")
    bob.assert_text_visible("Saved as version 3")
    merged = api.get(path)
    assert (merged["blocked_actions"], merged["argument_conditions"]) == (
        ["wires"],
        [condition | {"max": 100}],
    )

    ann.page.get_by_role("button", name="Restore version 1").click()
    ann.click_button("Confirm")
    expect(ann.page.get_by_text("has just saved version 3")).to_be_visible()
    ann.click_button("Confirm")
    ann.assert_text_visible("The rules of version 1 are in force again", "Version 4 in full")
    assert api.get(path)["argument_conditions"] == [condition]


def test_misspelled_key_is_rejected_and_suggestion_extends_policy(api, tenant, workflow_url, open_as_role):
    api.ingest_runs([make_run(tenant, index) for index in range(12)])
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_actions": ["wipe"]})
    tab = open_as_role("operator", view="guardrails", tab="policy")
    tab.page.get_by_text("Edit as JSON").click()
    tab.fill_field("Policy as JSON", '{"blocked_action": ["refund"]}')
    tab.assert_text_visible("the nearest valid one is 'blocked_actions'")
    expect(tab.get_button("Backtest")).to_be_disabled()
    tab.page.get_by_role("button", name="Suggest from history").click()
    tab.assert_text_visible("+ lookup")
    assert set(tab.main.locator(".chip.danger").all_inner_texts()) == {"− (anything)"}
    expect(tab.get_button("Backtest")).to_be_enabled()


def test_form_adds_an_argument_source_rule(api, tenant):
    step = {"name": "pay", "kind": "tool", "input_payload": {"payee": "US1330"}}
    api.ingest_runs([make_run(tenant, steps=[make_tool_step("lookup"), step])])
    page = RenderedPage(api.url, api.create_key("operator", tenant), {"view": "guardrails", "tab": "policy"})
    page.get_widget("button_group", "Add a rule").set_value("argument_sources")
    page.run_app()
    page.get_widget("text_input", "Action").set_value("pay")
    page.get_widget("text_input", "Argument").set_value("payee")
    tool_select = page.get_widget("multiselect", "From a field of")
    assert tool_select.options == ["lookup", "pay"]
    tool_select.select("lookup")
    page.click_button("Add")
    assert "+ pay: payee comes from the user or a field of lookup" in page.text
    page.click_button("Backtest")
    assert "Argument sources: pay.payee" in page.text
    assert "payee of pay (US1330) is in neither" in page.text
