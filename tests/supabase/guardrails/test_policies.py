"""Policy storage, modes and versions, inline policies, waivers and incidents."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from support.guardrails import get_violation_kinds
from support.runs import make_tool_step

WIPE_STEP = make_tool_step("wipe")


def make_future_timestamp(**delta):
    return (datetime.now(UTC) + timedelta(**delta)).isoformat()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"blocked_action": ["a"]}, "nearest valid one is 'blocked_actions'"),
        ({"Mode": "block"}, "nearest valid one is 'mode'"),
        ({"function_contracts": {"f": {"required": []}}}, "function_contracts.f: unknown key 'required'"),
        ({"dynamic_baseline": {"action_from_history": True}}, "'actions_from_history'"),
        ({"mode": "blocking"}, "mode: "),
        ({"blocked_actions": "wipe"}, "blocked_actions: "),
        ({"workflow_id": "billing"}, "the policy is for 'billing'"),
        ({"argument_conditions": [{"action": "a", "argument": "b"}]}, "needs path, or argument with"),
        ({"argument_conditions": [{"action": "a", "path": "$.a <<"}]}, "syntax error"),
        ({"argument_conditions": [{"action": "a", "path": "$amount < 5"}]}, "no variables"),
        (
            {"argument_conditions": [{"action": "a", "argument": "b", "matches": "a)|(b"}]},
            "regular expression",
        ),
        ({"limits": [{"action": "a", "per": "user", "max_calls": 1}]}, "period_seconds is required"),
        ({"argument_conditions": [{"action": "a", "argument": "b[*].c", "max": 1}]}, "dotted name"),
        ({"limits": [{"action": "a", "max_sum": 1}]}, "max_sum and argument must be set together"),
    ],
)
def test_an_invalid_policy_is_rejected_with_the_reason(guarded, policy, message):
    response = guarded.api.admin.put(f"{guarded.path}/policy", json=policy)
    assert response.status_code == 422 and message in response.json()["detail"]
    assert guarded.api.admin.get(f"{guarded.path}/policy").status_code == 404


def test_a_duplicate_key_is_rejected(guarded):
    text = '{"blocked_actions": ["wipe"], "blocked_actions": ["pay"]}'
    response = guarded.api.admin.put(
        f"{guarded.path}/policy", content=text, headers={"Content-Type": "application/json"}
    )
    assert response.status_code == 422 and "'blocked_actions' appears 2 times" in response.json()["detail"]


def test_surrounding_whitespace_does_not_bypass_a_denylist(guarded):
    guarded.put_policy(blocked_actions=["wipe"], limits=[{"action": "pay", "max_calls": 0}])
    results = [
        guarded.check_action("wipe "),
        guarded.check_action(" pay"),
        guarded.evaluate_run(make_tool_step("wipe ")),
    ]
    assert [result["verdict"] for result in results] == ["block"] * 3


def test_without_a_policy_there_is_no_verdict_and_a_check_passes(guarded):
    assert guarded.evaluate_run(WIPE_STEP) is None
    assert (guarded.check_action("wipe")["verdict"], guarded.api.get(f"{guarded.path}/mode")) == (
        "pass",
        {"mode": "none"},
    )


@pytest.mark.parametrize(("mode", "verdict"), [("observe", "pass"), ("warn", "warn"), ("block", "block")])
def test_the_mode_sets_the_verdict_and_every_mode_records_the_incident(guarded, mode, verdict):
    guarded.put_policy(mode, blocked_actions=["wipe"])
    result = guarded.evaluate_run(make_tool_step("look"), WIPE_STEP)
    assert (result["verdict"], result["violations"][0]["step_id"]) == (verdict, "s2")
    (row,) = guarded.api.execute_sql(
        "select * from public.aether_incidents where tenant_id = %s", guarded.tenant
    )
    assert (row["verdict"], row["summary"]) == (verdict, "wipe is blocked")
    assert (
        guarded.list_incidents(verdict=verdict)
        == guarded.api.get("/incidents", tenant_id=guarded.tenant)["items"]
        != []
    )


def test_versions_are_immutable_and_each_incident_records_its_version(guarded):
    first = guarded.put_policy("warn", blocked_actions=["wipe"])
    guarded.evaluate_run(WIPE_STEP)
    assert guarded.api.put(f"{guarded.path}/policy", first) == first
    assert guarded.put_policy(blocked_actions=["wipe"])["version"] == 2
    guarded.evaluate_run(WIPE_STEP)
    assert [(incident["policy_version"], incident["verdict"]) for incident in guarded.list_incidents()] == [
        (2, "block"),
        (1, "warn"),
    ]
    page = guarded.api.get(f"{guarded.path}/versions", limit=1)
    assert guarded.api.get(f"{guarded.path}/versions", cursor=page["next"])["items"] == [first]
    assert guarded.api.get(f"{guarded.path}/policy", version=1) == first and first["created_by"] == "admin"
    assert [entry["action"] for entry in guarded.api.get("/audit", tenant_id=guarded.tenant)["items"]] == [
        "policy.put"
    ] * 2
    with pytest.raises(psycopg.Error, match="policy versions are immutable"):
        guarded.api.execute_sql("update aether.policies set created_by = 'someone' where version = 1")


def test_an_agent_key_can_neither_change_a_policy_nor_approve(guarded):
    guarded.put_policy(require_approval_actions=["pay"])
    request = guarded.check_action("pay")["approvals"][0]["id"]
    waiver = {"rule": "require_approval_actions", "reason": "r", "expires_at": make_future_timestamp(hours=1)}
    with (
        guarded.api.create_role_client("agent", guarded.tenant) as agent,
        guarded.api.create_role_client("operator", "another") as other_tenant_operator,
    ):
        assert agent.put(f"{guarded.path}/policy", json={}).status_code == 403
        assert agent.post(f"{guarded.path}/waivers", json=waiver).status_code == 403
        assert agent.post(f"/approvals/{request}/approve").status_code == 403
        assert other_tenant_operator.post(f"/approvals/{request}/approve").status_code == 404
        assert other_tenant_operator.get("/approvals").json()["items"] == []


def test_inline_and_stored_policies_are_evaluated_separately_and_the_worse_verdict_wins(guarded):
    guarded.put_policy("warn", allowed_actions=["look"])
    assert (
        guarded.evaluate_run(WIPE_STEP, guardrail_policy={"mode": "observe", "allowed_actions": ["wipe"]})[
            "verdict"
        ]
        == "warn"
    )
    result = guarded.evaluate_run(
        WIPE_STEP, guardrail_policy={"policy_id": "mine", "mode": "block", "blocked_tools": ["wipe"]}
    )
    assert (result["policy_id"], result["verdict"]) == ("mine", "block")
    assert [(violation["source"], violation["verdict"]) for violation in result["violations"]] == [
        ("inline", "block"),
        ("stored", "warn"),
    ]


def test_an_invalid_inline_condition_does_not_bypass_the_stored_policy(guarded):
    guarded.put_policy(blocked_actions=["wipe"])
    inline = {"argument_conditions": [{"action": "wipe", "path": "$$"}]}
    assert get_violation_kinds(guarded.evaluate_run(WIPE_STEP, guardrail_policy=inline)) == [
        "blocked_action",
        "argument_condition_violation",
    ]


def test_the_violation_cap_keeps_the_most_severe_violation(guarded):
    guarded.put_policy("warn", allowed_actions=[], allowed_tools=[])
    steps = [make_tool_step(f"tool-{n}") for n in range(150)]
    result = guarded.evaluate_run(*steps, guardrail_policy={"mode": "block", "max_step_count": 1})
    assert (result["verdict"], len(result["violations"])) == ("block", 100)


def test_a_dry_run_creates_no_incident(guarded):
    guarded.put_policy(blocked_actions=["wipe"])
    assert (
        guarded.api.observe_run(guarded.make_run(WIPE_STEP), dry_run=True)["guardrail_result"]["verdict"]
        == "block"
    )
    assert guarded.list_incidents() == []


def test_a_waiver_suspends_one_rule_until_revoked_and_its_violations_are_recorded(guarded):
    guarded.put_policy(blocked_actions=["wipe"], max_step_count=1)
    body = {"rule": "blocked_actions", "reason": "migration", "expires_at": make_future_timestamp(hours=1)}
    waiver = guarded.api.post(f"{guarded.path}/waivers", body)
    assert guarded.check_action("wipe")["verdict"] == "pass"
    result = guarded.evaluate_run(WIPE_STEP)
    assert (result["verdict"], result["violations"][0]["waiver"]["reason"]) == ("pass", "migration")
    assert all(incident["violations"][0]["waived"] for incident in guarded.list_incidents())
    assert guarded.evaluate_run(WIPE_STEP, WIPE_STEP)["verdict"] == "block"
    assert not guarded.api.admin.delete(f"{guarded.path}/waivers/{waiver['id']}").json()["active"]
    assert guarded.check_action("wipe")["verdict"] == "block"
    for invalid_fields in (
        {"rule": "blocked_action"},
        {"reason": " "},
        {"expires_at": make_future_timestamp(hours=-1)},
    ):
        response = guarded.api.admin.post(f"{guarded.path}/waivers", json=body | invalid_fields)
        assert response.status_code == 422 and response.json()["detail"].startswith(*invalid_fields)


def test_an_incident_triggers_one_webhook_event_and_an_imported_run_triggers_none(guarded):
    guarded.put_policy(blocked_actions=["wipe"])
    webhook = guarded.api.post(
        "/webhooks",
        {"tenant_id": guarded.tenant, "url": f"{guarded.api.url}/no-such-hook", "events": ["incident"]},
    )
    guarded.evaluate_run(WIPE_STEP)
    for _ in range(3):
        guarded.check_action("wipe")
    (delivery,) = guarded.api.execute_sql(
        "select events from aether.deliveries where webhook = %s", webhook["id"]
    )
    assert [event["summary"] for event in delivery["events"]] == ["Stopped: wipe is blocked"]
    assert guarded.list_incidents(run_id="open")[0]["stopped_calls"] == 3
    guarded.api.execute_sql("delete from aether.webhooks where tenant_id = %s", guarded.tenant)


def test_a_late_record_is_added_to_the_incident_once_and_does_not_change_the_verdict(guarded):
    guarded.put_policy(blocked_actions=["wipe"], dynamic_baseline={"tools_from_history": True})
    for _ in range(3):
        guarded.evaluate_run(make_tool_step("look"))
    query = "select aether.evaluate_late_calls(id, 'run-0', %s, null, null)"
    query += " from aether.workflows where tenant_id = %s"
    for _ in range(2):
        guarded.api.execute_sql(query, ["action\t\twipe", "tool\t\tnew"], guarded.tenant)
    assert [get_violation_kinds(incident) for incident in guarded.list_incidents()] == [["blocked_action"]]
    run = guarded.api.get(f"/workflows/{guarded.tenant}/support/runs/run-0")
    assert run["assessment"]["guardrail_result"]["verdict"] == "pass"


def test_a_run_extended_by_late_spans_is_evaluated_against_limits_and_budgets(guarded):
    guarded.evaluate_run(WIPE_STEP, WIPE_STEP)
    guarded.put_policy(limits=[{"action": "wipe", "max_calls": 1}], max_step_count=1)
    stored = "aether.runs join aether.workflows on id = workflow where tenant_id = %s"
    guarded.api.execute_sql(
        f"select aether.evaluate_late_calls(workflow, run_id, facts, fact_steps, calls) from {stored}",
        guarded.tenant,
    )
    assert get_violation_kinds(guarded.list_incidents()[0]) == [
        "step_count_guardrail_violation",
        "call_limit_violation",
    ]
