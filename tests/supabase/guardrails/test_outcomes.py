"""A violation that was stopped is told apart from one that was not."""

from datetime import UTC, datetime

import pytest

from support.guardrails import GuardedWorkflow
from support.runs import make_tool_step

MAX_AMOUNT = {"argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}]}
POLICIES = [
    MAX_AMOUNT,
    {"blocked_actions": ["refund"]},
    {"allowed_tools": []},
    {"function_contracts": {"refund": {"allowed_keys": []}}},
    {"required_order": [{"action": "refund", "after": "verify"}]},
    {"limits": [{"action": "refund", "argument": "amount", "max_sum": 100}]},
]
EXECUTED_STEP = make_tool_step("refund", amount=500)
BLOCKED_STEP = EXECUTED_STEP | {"status": "blocked"}
# The state in which a database of release 1 is migrated.
REMOVE_FLAGS_SQL = """
update aether.incidents set stopped = null, violations = replace(violations::text, '"stopped"', '"x"')::jsonb;
update aether.assessments set guardrail_stopped = null, guardrail_result = guardrail_result - 'stopped';
update aether.rollups set stopped = 0
"""


def record_runs(guarded):
    """Returns whether each run was stopped."""
    guarded.evaluate_run(run_id="clean")
    guarded.evaluate_run(EXECUTED_STEP, run_id="unchecked")
    guarded.evaluate_run(BLOCKED_STEP, run_id="outage", status="blocked")
    for run_id, steps in {"checked": [BLOCKED_STEP], "both": [BLOCKED_STEP, EXECUTED_STEP]}.items():
        assert guarded.check_action("refund", {"amount": 500}, run_id=run_id)["stopped"] is True
        guarded.evaluate_run(*steps, run_id=run_id, status="blocked")
    return {"clean": None, "unchecked": False, "outage": True, "checked": True, "both": False}


def assert_reported(guarded, expected):
    api, path = guarded.api, guarded.path.removesuffix("/guardrails")
    assert {
        run["run_id"]: run["guardrail_stopped"] for run in api.get(f"{path}/history")["items"]
    } == expected
    for run_id, stopped in expected.items():
        result = api.get(f"{path}/runs/{run_id}")["assessment"]["guardrail_result"]
        assert (result["verdict"], result.get("stopped")) == ("pass" if stopped is None else "block", stopped)
    incidents = {incident["run_id"]: incident["stopped"] for incident in guarded.list_incidents()}
    assert incidents | {"clean": None} == expected
    query = "select run_id, guardrail_stopped from aether_observations where tenant_id = %s"
    assert dict(row.values() for row in api.execute_sql(query, guarded.tenant)) == expected
    totals = api.get(f"{path}/history/totals")
    (workflow,) = api.get("/workflows", tenant_id=guarded.tenant)["items"]
    assert (
        (totals["violating"], totals["stopped"])
        == (workflow["violating_runs"], workflow["stopped_runs"])
        == (4, 2)
    )
    assert sum(point["stopped"] for point in api.get(f"{path}/timeline")["items"]) == 2


@pytest.mark.parametrize("policy", POLICIES)
def test_a_run_is_stopped_only_if_no_violating_call_executed(guarded, policy):
    guarded.put_policy(**policy)
    assert_reported(guarded, record_runs(guarded))


def test_stored_incidents_and_runs_are_backfilled(create_api):
    guarded = GuardedWorkflow(create_api(), "acme")
    guarded.put_policy(blocked_actions=["refund"])
    expected = record_runs(guarded)
    guarded.api.execute_sql(REMOVE_FLAGS_SQL)
    guarded.api.run_jobs()
    assert_reported(guarded, expected)
    assert guarded.api.admin.delete("/workflows/acme/support/runs/checked").is_success
    assert guarded.api.get("/workflows")["items"][0]["stopped_runs"] == 1


def test_a_budget_is_stopped_only_by_a_check(guarded):
    guarded.put_policy(max_step_count=0)
    guarded.check_action("refund", run_id="checked")
    assert guarded.evaluate_run(BLOCKED_STEP, run_id="checked")["stopped"] is True
    assert guarded.evaluate_run(EXECUTED_STEP)["stopped"] is False


def test_a_warning_does_not_stop_a_call(guarded):
    guarded.put_policy("warn", **MAX_AMOUNT)
    assert guarded.check_action("refund", {"amount": 500})["stopped"] is False
    assert [incident["stopped"] for incident in guarded.list_incidents()] == [False]


def test_a_webhook_reports_an_executed_call_after_a_stopped_one(create_api):
    guarded = GuardedWorkflow(create_api(), "acme")
    guarded.api.post("/webhooks", {"tenant_id": "acme", "url": guarded.api.url, "events": ["incident"]})
    guarded.put_policy(blocked_actions=["refund"])
    guarded.check_action("refund")
    now = datetime.now(UTC).isoformat()
    guarded.evaluate_run(BLOCKED_STEP, EXECUTED_STEP, run_id="open", started_at=now, finished_at=now)
    rows = guarded.api.execute_sql("select jsonb_array_elements(events) as event from aether.deliveries")
    assert [(row["event"]["summary"], row["event"]["detail"]["stopped"]) for row in rows] == [
        ("Stopped: refund is blocked", True),
        ("Violated, not stopped: refund is blocked", False),
    ]
