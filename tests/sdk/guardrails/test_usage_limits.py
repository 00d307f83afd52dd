"""Limits, budgets and ordering rules, which depend on the run's earlier steps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import aether
from aether import WorkflowGuardrailStop
from aether._guardrails.check_flow import run_check_flow
from aether._guardrails.check_request import ActionCall
from aether._guardrails.enforcement import check_model_turn, get_latest_stop
from support.guarded_runs import (
    call_ignoring_stop,
    fetch_guardrail_result,
)


@pytest.mark.parametrize(
    ("limit", "allowed_count"),
    [
        ({"max_calls": 3}, 3),
        ({"argument": "amount", "max_sum": 500}, 5),
        ({"per": "user", "period_seconds": 3600, "argument": "amount", "max_sum": 500}, 5),
        ({"per": "session", "period_seconds": 3600, "max_calls": 4}, 4),
    ],
)
def test_limit_is_enforced_under_concurrent_calls(workflow, refund, effects, limit, allowed_count):
    def refund_in_new_run(amount):
        with aether.run("support", workflow.tenant, user_id="ann", session_id="chat"):
            call_ignoring_stop(refund, amount)

    workflow.put_policy(limits=[{"action": "refund", **limit}])
    with aether.run("support", workflow.tenant), ThreadPoolExecutor(12) as pool:
        list(
            pool.map(
                refund_in_new_run if "per" in limit else lambda amount: call_ignoring_stop(refund, amount),
                [99] * 24,
            )
        )
    assert len(effects) == allowed_count
    aether.flush()
    workflow.api.run_jobs()
    assert sum(incident["stopped_calls"] for incident in workflow.list_incidents()) == 24 - allowed_count
    assert all(incident["stopped_calls"] for incident in workflow.list_incidents())


def test_limits_and_required_order_count_logged_steps(workflow, refund, effects):
    limit = {"action": "refund", "argument": "amount", "max_sum": 0.6}
    workflow.put_policy(required_order=[{"action": "refund", "after": "verify"}], limits=[limit])
    with aether.run("support", workflow.tenant):
        aether.log_step("verify", "tool", error="no such customer")
        call_ignoring_stop(refund, 0.01)
        aether.log_step("verify", "tool")
        for amount in (0.1, 0.2):
            aether.log_step("refund", "tool", input_payload={"amount": amount})
        for amount in (0.31, 0.3, 0.01):
            call_ignoring_stop(refund, amount)
    assert effects == [0.3]


@pytest.mark.parametrize("budget", [{"max_tokens": 2500}, {"max_cost_usd": 0.008}, {"max_step_count": 7}])
def test_budget_exhaustion_blocks_further_calls(workflow, refund, effects, budget):
    workflow.put_policy(**budget)
    with aether.run("support", workflow.tenant):
        for turn in range(3):
            with aether.step("agent", input_tokens=1000, output_tokens=100):
                aether.log_step("plan", "llm", model="gpt-4o", input_tokens=1000, output_tokens=100)
            call_ignoring_stop(refund, turn)
    assert effects == [0, 1]


def test_disallowed_model_blocks_tool_call(workflow, refund, effects):
    workflow.put_policy(allowed_models=["gpt-4o"])
    with aether.run("support", workflow.tenant):
        aether.log_step("plan", "llm", model="home-made")
        call_ignoring_stop(refund, 1)
    assert effects == []


def test_usage_report_counts_each_step_once_and_has_constant_size(workflow):
    with aether.run("support", workflow.tenant) as run:
        sizes = []
        for _ in range(2):
            for _ in range(200):
                aether.log_step("lookup", "tool", input_payload={"page": 1, "password": 4711})
            sizes.append(len(repr(run.build_usage_report()["done"])))
        assert run.build_usage_report()["done"]["lookup"] == {
            "calls": 400,
            "succeeded": True,
            "sums": {"page": 400},
        }
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("is_logged", [False, True])
def test_explicit_check_counts_once_whether_or_not_action_is_logged(workflow, is_logged):
    workflow.put_policy("warn", limits=[{"action": "refund", "max_calls": 2}])
    for call_count, expected in ((2, "pass"), (3, "warn")):
        with aether.run("support", workflow.tenant) as run:
            for _ in range(call_count):
                aether.log_step("plan", "llm", function_calls=[{"function_name": "refund"}])
                result = asyncio.run(aether.acheck("refund", {"amount": 5}))
                if is_logged:
                    aether.log_step("refund", "tool")
        assert (
            result.allowed and result.verdict == fetch_guardrail_result(workflow, run)["verdict"] == expected
        )


def test_model_turn_is_checked_as_whole_and_consumes_no_limit(workflow, refund, effects):
    workflow.put_policy(
        limits=[{"action": "refund", "max_calls": 2}],
        argument_conditions=[{"action": "refund", "argument": "currency", "one_of": ["usd"]}],
    )
    call = ActionCall("refund", {"amount": "5"})
    with aether.run("support", workflow.tenant) as run:
        with pytest.raises(WorkflowGuardrailStop, match="would reach 3") as stop:
            run_check_flow(check_model_turn(run, [call] * 3))
        assert get_latest_stop(run) is stop.value
        assert run_check_flow(check_model_turn(run, [call] * 2)).allowed
        for _ in range(3):
            call_ignoring_stop(refund, 5)
    assert effects == [5, 5]
