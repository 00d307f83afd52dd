"""A call that needs approval executes only after it is approved, and only once."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

import aether
from aether import WorkflowGuardrailStop
from aether._guardrails.check_flow import run_check_flow
from aether._guardrails.check_request import ActionCall
from aether._guardrails.enforcement import check_model_turn
from aether.exceptions import ApprovalPending
from support.deployment import wait_until
from support.guarded_runs import APPROVAL_POLICY, call_ignoring_stop, fetch_guardrail_result


def test_approved_call_executes_and_run_passes(workflow, refund, effects):
    workflow.put_policy(**APPROVAL_POLICY)
    with aether.run("support", workflow.tenant) as run, ThreadPoolExecutor() as pool:
        future = pool.submit(refund, 500)
        assert wait_until(workflow.list_approvals)[0]["arguments"]["amount"] == 500
        assert effects == []
        (request,) = workflow.list_approvals()
        requested_at, expires_at = map(
            datetime.fromisoformat, (request["requested_at"], request["expires_at"])
        )
        assert (expires_at - requested_at).seconds == 15  # the `wait` of the fixture
        workflow.decide_approval("approve")
        future.result()
    assert effects == [500]
    assert (fetch_guardrail_result(workflow, run)["verdict"], workflow.list_incidents()) == ("pass", [])


def test_approval_denial_stops_every_waiting_call(workflow, refund, effects):
    workflow.put_policy(**APPROVAL_POLICY)
    with aether.run("support", workflow.tenant), ThreadPoolExecutor() as pool:
        futures = [pool.submit(refund, 500) for _ in range(4)]
        wait_until(workflow.list_approvals)
        workflow.decide_approval("deny", note="too much")
        assert all("denied by admin: too much" in str(future.exception()) for future in futures)
    assert effects == workflow.list_approvals() == []


def test_approval_timeout_stops_call_and_prevents_later_approval(workflow, refund_factory, effects):
    workflow.put_policy(**APPROVAL_POLICY)
    with (
        aether.run("support", workflow.tenant),
        pytest.raises(WorkflowGuardrailStop, match="not approved in time"),
    ):
        refund_factory(wait=0.2)(500)
    (request,) = workflow.list_approvals("timed_out")
    assert workflow.api.admin.post(f"/approvals/{request['id']}/approve").status_code == 409
    assert effects == []


def test_approval_is_consumed_once_under_concurrent_calls(workflow, refund_factory, effects):
    workflow.put_policy(**APPROVAL_POLICY)
    refund = refund_factory(wait=False)
    with aether.run("support", workflow.tenant) as requesting_run, pytest.raises(ApprovalPending):
        refund(500)
    workflow.decide_approval("approve")
    with aether.run("support", workflow.tenant) as concurrent_run, ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda amount: call_ignoring_stop(refund, amount), [500] * 24))
    assert effects == [500]
    assert len(workflow.list_approvals()) == len(workflow.list_approvals("used")) == 1
    assert (
        fetch_guardrail_result(workflow, requesting_run)["verdict"]
        == fetch_guardrail_result(workflow, concurrent_run)["verdict"]
        == "pass"
    )


def test_approval_covers_arguments_before_masking(workflow, refund_factory, effects):
    workflow.put_policy(**APPROVAL_POLICY)
    refund = refund_factory(wait=False)
    with aether.run("support", workflow.tenant):
        call_ignoring_stop(refund, 500, "usd", "first secret")
        assert "first secret" not in repr(workflow.decide_approval("approve"))
        call_ignoring_stop(refund, 500, "usd", "other secret")
        call_ignoring_stop(refund, 501, "usd", "first secret")
        assert effects == []
        refund(500, password="first secret")
    assert effects == [500]


def test_approval_does_not_cover_mutated_argument(workflow, refund_factory, effects):
    class Payment:
        pass

    workflow.put_policy(**APPROVAL_POLICY)
    refund, payment = refund_factory(wait=False), Payment()
    with aether.run("support", workflow.tenant):
        payment.amount = 5
        with pytest.raises(ApprovalPending):
            refund(payment)
        workflow.decide_approval("approve")
        payment.amount = 5000
        with pytest.raises(ApprovalPending):
            refund(payment)
        assert effects == []
        payment.amount = 5
        refund(payment)
    assert effects == [payment]


def test_approval_bypass_is_violation_in_run_assessment(workflow):
    workflow.put_policy(**APPROVAL_POLICY)
    for amounts, expected in (([500], "pass"), ([900], "block"), ([500, 500], "block")):
        with aether.run("support", workflow.tenant) as run:
            pending = aether.check("refund", {"amount": 500}, wait=False)
            assert pending.pending and not pending
            workflow.decide_approval("approve")
            assert aether.check("refund", {"amount": 500}, wait=False)
            for amount in amounts:
                aether.log_step(
                    "refund",
                    "tool",
                    function_calls=[{"function_name": "refund", "arguments": {"amount": amount}}],
                )
        assert fetch_guardrail_result(workflow, run)["verdict"] == expected


def test_approval_of_model_turn_covers_converted_tool_arguments_once(workflow, refund_factory, effects):
    workflow.put_policy(**APPROVAL_POLICY)
    turn = [ActionCall("lookup", {}), ActionCall("refund", {"amount": "500"})]
    with aether.run("support", workflow.tenant) as paused_run:
        assert run_check_flow(check_model_turn(paused_run, turn, wait=False)).pending
    workflow.decide_approval("approve")
    with aether.run("support", workflow.tenant, resumes_run_id=paused_run.run_id) as resumed_run:
        assert run_check_flow(check_model_turn(resumed_run, turn, wait=False)).allowed
        for amount in (501, 500, 500):
            call_ignoring_stop(refund_factory(wait=False), amount)
    assert effects == [500]
    assert (
        fetch_guardrail_result(workflow, paused_run)["verdict"]
        == fetch_guardrail_result(workflow, resumed_run)["verdict"]
        == "pass"
    )
