"""The scope and expiry of approvals."""

import json
from datetime import datetime

import pytest

from support.deployment import serve_app, wait_until
from support.guardrails import GuardedWorkflow, get_violation_kinds
from support.runs import make_tool_step

PAY_ARGUMENTS = {"amount": 500}


@pytest.fixture
def guarded(api, tenant):
    workflow = GuardedWorkflow(api, tenant)
    workflow.put_policy(require_approval_actions=["pay"])
    return workflow


def expire_approvals(guarded):
    workflow = "(select id from aether.workflows where tenant_id = %s)"
    guarded.api.execute_sql(
        f"update aether.approvals set expires_at = now() where workflow = {workflow}", guarded.tenant
    )


def test_a_repeated_check_reuses_the_pending_request(guarded):
    first, second = (
        guarded.check_action("pay", PAY_ARGUMENTS),
        guarded.check_action("pay", PAY_ARGUMENTS, run_id="another"),
    )
    assert first["pending"] and first["verdict"] == "block" and first["approvals"] == second["approvals"]
    assert len(guarded.list_approvals()) == 1 and guarded.list_incidents() == []


def test_an_approval_is_consumed_by_one_call(guarded):
    guarded.check_action("pay", PAY_ARGUMENTS)
    assert guarded.decide_approval("approve", note="fine")["decided_by"] == "admin"
    assert [guarded.check_action("pay", PAY_ARGUMENTS)["verdict"] for _ in range(2)] == ["pass", "block"]
    assert guarded.api.get("/audit", tenant_id=guarded.tenant)["items"][0]["action"] == "approval.approve"


def test_an_approval_is_for_one_user_environment_and_set_of_arguments(guarded):
    def get_verdict(arguments, requested=None, **fields):
        call = {"action": "pay", "arguments": arguments, "digest": "d", "requested": requested}
        return guarded.check_action("pay", calls=[call], **{"user_id": "ann"} | fields)["verdict"]

    get_verdict(PAY_ARGUMENTS)
    guarded.decide_approval("approve")
    assert (
        get_verdict({"amount": 501})
        == get_verdict(PAY_ARGUMENTS, user_id="bob")
        == get_verdict(PAY_ARGUMENTS, environment="dev")
        == "block"
    )
    assert get_verdict({"amount": 501}, requested={"arguments": PAY_ARGUMENTS, "digest": "d"}) == "block"
    assert get_verdict(PAY_ARGUMENTS) == "pass"


def test_an_approval_expires(guarded):
    guarded.check_action("pay", PAY_ARGUMENTS)
    approval = guarded.decide_approval("approve")
    expire_approvals(guarded)
    assert guarded.check_action("pay", PAY_ARGUMENTS, waiting_for=[approval["id"]])["violations"][0][
        "summary"
    ].endswith("in time")
    assert guarded.check_action("pay", PAY_ARGUMENTS)["pending"]
    assert [request["id"] for request in guarded.list_approvals("expired")] == [approval["id"]]


def get_lifetime_seconds(request, start="requested_at"):
    return (datetime.fromisoformat(request["expires_at"]) - datetime.fromisoformat(request[start])).seconds


def test_a_request_expires_when_the_agent_stops_waiting_and_its_approval_lasts_longer(guarded):
    for amount, wait_seconds in enumerate((25, 7200, None)):
        guarded.check_action("pay", {"amount": amount}, wait_seconds=wait_seconds)
    guarded.check_action("pay", {"amount": 0}, wait_seconds=300)
    requests = guarded.list_approvals()[::-1]
    assert [get_lifetime_seconds(request) for request in requests] == [25, 3600, 3600]
    assert not requests[0]["run_stored"]
    approval = guarded.api.post(f"/approvals/{requests[0]['id']}/approve")
    assert get_lifetime_seconds(approval, "decided_at") == 3600
    assert guarded.api.get("/approvals", id=[approval["id"]])["items"] == [approval]
    assert guarded.api.get("/approvals", tenant_id=guarded.tenant, pending=False)["items"] == [approval]


def test_a_request_past_one_agents_deadline_stays_open_for_another_until_it_gives_up(guarded):
    waiting_for = [guarded.check_action("pay", PAY_ARGUMENTS, wait_seconds=25)["approvals"][0]["id"]]
    expire_approvals(guarded)
    assert guarded.check_action("pay", PAY_ARGUMENTS, waiting_for=waiting_for, wait_seconds=200)["pending"]
    assert [request["id"] for request in guarded.list_approvals()] == waiting_for
    expire_approvals(guarded)
    assert not guarded.check_action("pay", PAY_ARGUMENTS, waiting_for=waiting_for, give_up=True)["pending"]
    assert len(guarded.list_approvals("timed_out")) == 1


def test_an_unused_approval_can_be_denied_but_a_denial_is_final(guarded):
    guarded.check_action("pay", PAY_ARGUMENTS)
    path = f"/approvals/{guarded.decide_approval('approve')['id']}"
    guarded.api.post(f"{path}/deny")
    assert guarded.api.admin.post(f"{path}/approve").json()["detail"].endswith("already denied")
    for _ in range(2):
        assert get_violation_kinds(guarded.check_action("pay", PAY_ARGUMENTS)) == ["approval_required_action"]
    assert guarded.check_action("pay", PAY_ARGUMENTS, run_id="a later run")["pending"]


def test_an_approval_overrides_allowlists_and_the_run_is_excluded_from_training(guarded):
    dynamic_baseline = {"tools_from_history": True, "observations_before_guardrails": 0}
    guarded.put_policy(
        require_approval_actions=["pay"],
        allowed_actions=[],
        allowed_functions=[],
        dynamic_baseline=dynamic_baseline,
    )
    guarded.check_action("pay", PAY_ARGUMENTS)
    guarded.decide_approval("approve")
    assert guarded.check_action("pay", PAY_ARGUMENTS)["violations"] == []
    assert guarded.evaluate_run(make_tool_step("pay", **PAY_ARGUMENTS), run_id="open")["violations"] == []
    assert [
        rule["learned"] for rule in guarded.api.get(f"{guarded.path}/rules")["items"] if "learned" in rule
    ] == [[]]


@pytest.mark.parametrize(
    "rule",
    [
        {"blocked_functions": ["pay"]},
        {"function_contracts": {"pay": {"required_keys": ["reason"]}}},
        {"argument_conditions": [{"action": "pay", "argument": "amount", "max": 100}]},
        {"limits": [{"action": "pay", "max_calls": 0}]},
    ],
)
def test_an_approval_overrides_no_other_rule_and_is_not_requested_for_a_blocked_call(guarded, rule):
    guarded.check_action("pay", PAY_ARGUMENTS)
    guarded.decide_approval("approve")
    guarded.put_policy(require_approval_actions=["pay"], **rule)
    for arguments in (PAY_ARGUMENTS, {"amount": 600}):
        result = guarded.check_action("pay", arguments)
        assert (result["verdict"], result["pending"]) == ("block", False)
    assert guarded.list_approvals() == []


def test_an_inline_policy_cannot_make_a_stored_allowlist_overridable_by_approval(guarded):
    guarded.put_policy(allowed_actions=["look"])
    result = guarded.check_action(
        "pay", PAY_ARGUMENTS, guardrail_policy={"mode": "block", "require_approval_actions": ["pay"]}
    )
    assert get_violation_kinds(result) == ["action_guardrail_violation"] and guarded.list_approvals() == []


def test_two_equal_calls_of_one_turn_need_an_approval_each(guarded):
    calls = [{"action": "pay", "arguments": PAY_ARGUMENTS}] * 2
    first, second = guarded.check_action("pay", calls=calls)["approvals"]
    guarded.api.post(f"/approvals/{first['id']}/approve")
    assert guarded.check_action("pay", calls=calls)["pending"] and guarded.list_approvals("used") == []
    guarded.api.post(f"/approvals/{second['id']}/approve")
    assert (
        guarded.check_action("pay", calls=calls)["verdict"] == "pass"
        and len(guarded.list_approvals("used")) == 2
    )


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_approval_wait_time_is_excluded_from_latency(guarded, decision):
    guarded.put_policy(require_approval_actions=["pay"], max_latency_ms=30_000)
    guarded.api.ingest_runs([guarded.make_run() for _ in range(30)])
    for amount in (1, 2):
        guarded.check_action("pay", {"amount": amount})
    for request in guarded.list_approvals():
        guarded.api.post(f"/approvals/{request['id']}/{decision}")
    for amount in (1, 2):
        guarded.check_action("pay", {"amount": amount})
    guarded.api.execute_sql(
        "update aether.approvals set requested_at = now() - interval '599 s', used_at = now()"
        " where workflow = (select id from aether.workflows where tenant_id = %s)",
        guarded.tenant,
    )
    times = {"started_at": "2026-04-02T00:00:00Z", "finished_at": "2026-04-02T00:10:00Z"}
    assessment = guarded.api.observe_run(guarded.make_run(run_id="open", **times))
    assert "latency_regression" not in [signal["kind"] for signal in assessment["signals"]]
    assert "latency_guardrail_violation" not in get_violation_kinds(assessment["guardrail_result"])
    assert guarded.api.get(f"/workflows/{guarded.tenant}/support/history")["items"][0]["latency_ms"] == 1000


def test_warn_mode_creates_no_approval_request(guarded):
    guarded.put_policy("warn", require_approval_actions=["pay"])
    assert guarded.check_action("pay", PAY_ARGUMENTS)["verdict"] == "warn" and guarded.list_approvals() == []


def test_a_request_reaches_its_webhook_without_waiting_for_a_job(guarded):
    received = []

    async def receive_webhook(scope, receive, send):
        if scope["type"] == "http":
            received.append(json.loads((await receive())["body"]))
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    with serve_app(receive_webhook) as url:
        guarded.api.post(
            "/webhooks", {"tenant_id": guarded.tenant, "url": url, "events": ["approval_request"]}
        )
        request = guarded.check_action("pay", PAY_ARGUMENTS | {"password": "hunter2"})["approvals"][0]
        wait_until(lambda: received)
    (event,) = received[0]["events"]
    assert event["detail"]["approval_id"] == request["id"]
    assert "500" in event["summary"] and "hunter2" not in event["summary"]


def test_requests_beyond_the_pending_limit_are_rejected(create_api):
    guarded = GuardedWorkflow(create_api(), "acme")
    guarded.put_policy(require_approval_actions=["pay"])
    for first in (0, 500):
        assert guarded.check_action(
            "pay", calls=[{"action": "pay", "arguments": {"n": first + n}} for n in range(500)]
        )["pending"]
    result = guarded.check_action("pay", PAY_ARGUMENTS)
    assert (result["verdict"], result["pending"]) == ("block", False)
    assert "1,000 requests" in result["violations"][0]["summary"]
