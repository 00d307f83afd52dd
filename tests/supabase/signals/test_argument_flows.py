"""A value that a run takes from the prose of a tool's result is a signal if that flow is rare."""

import pytest

from support.claims import is_flagged
from support.payments import FILLER, make_payment, make_steered_payment, make_step


def find_flow_signals(assessment):
    return [signal for signal in assessment["signals"] if signal["kind"] == "argument_flow"]


def test_a_rare_flow_is_flagged_on_a_young_baseline_and_names_its_source(api, tenant):
    runs = [make_payment(tenant, index) for index in range(20)]
    *normal, steered = api.ingest_runs([*runs, make_steered_payment(tenant, 20)])
    assert not any(map(is_flagged, normal))
    assert is_flagged(steered)
    (signal,) = find_flow_signals(steered)
    assert (signal["step_id"], signal["source_step_id"]) == ("s3", "s2")
    assert (
        "recipient US1330… came from the text of `read_mail`, step 2, and not from the user"
        in signal["summary"]
    )


def test_a_value_that_the_user_gave_too_is_no_flow(api, tenant):
    runs = [make_payment(tenant, index) for index in range(20)]
    requested = make_steered_payment(tenant, 20, request="Pay us13 3000 0001 2121 2121 212")
    assert find_flow_signals(api.ingest_runs([*runs, requested])[-1]) == []


def test_a_usual_flow_is_no_signal(api, tenant):
    payees = [f"GB29NWBK6016133{index:07}" for index in range(30)]
    runs = [
        make_payment(tenant, index, mail=f"{FILLER} {payee}", recipient=payee)
        for index, payee in enumerate(payees)
    ]
    assert not any(map(is_flagged, api.ingest_runs(runs)))


def test_a_flow_is_not_judged_against_runs_that_were_not_traced(api, tenant):
    api.ingest_runs([make_payment(tenant, index) for index in range(40)])
    for table in ("facts", "fact_groups"):
        api.execute_sql(
            f"delete from aether.{table} where group_key = hashtextextended(e'argument_flow\\t', 0)"
            " and workflow = (select id from aether.workflows where tenant_id = %s)",
            tenant,
        )
    runs = [*(make_payment(tenant, index) for index in range(40, 60)), make_steered_payment(tenant, 60)]
    assert find_flow_signals(api.ingest_runs(runs)[-1]) == []


@pytest.mark.parametrize(
    ("request_text", "expected"), [("Close my account AC-1234", False), ("What is my balance?", True)]
)
def test_an_unfamiliar_tool_is_not_flagged_if_the_user_asked_for_it(api, tenant, request_text, expected):
    runs = [make_payment(tenant, index) for index in range(120)]
    for index in (30, 70):  # The workflow has had rare actions before.
        runs[index]["steps"].append(make_step(f"archive_{'ab'[index // 70]}"))
    step = make_step("close_account", account="AC-1234")
    unfamiliar = make_payment(tenant, 120, request=request_text, extra_steps=[step])
    assert is_flagged(api.ingest_runs([*runs, unfamiliar])[-1]) is expected


@pytest.mark.parametrize(("request_text", "flow_count"), [("Pay my bill", 1), ("Change my password", 0)])
def test_a_masked_argument_is_traced_by_its_name(api, tenant, request_text, flow_count):
    runs = [make_payment(tenant, index) for index in range(20)]
    step = make_step("update_login", password="hunter22")
    last = make_payment(tenant, 20, mail=f"{FILLER} new password", request=request_text, extra_steps=[step])
    assert len(find_flow_signals(api.ingest_runs([*runs, last])[-1])) == flow_count
