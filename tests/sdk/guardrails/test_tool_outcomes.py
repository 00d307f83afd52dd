"""A tool satisfies `required_order` only once it has succeeded, and budgets count every step."""

import asyncio
import inspect
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import aether
from aether.limits import MAX_STEPS
from support.guarded_runs import call_ignoring_stop, fetch_guardrail_result
from support.guardrails import get_violation_kinds

ORDER_POLICY = {"required_order": [{"action": "refund", "after": "verify_identity"}]}


def raise_mismatch():
    raise ValueError("identity mismatch")


async def call_async(function):
    return function()


async def stream_async(function):
    yield function()


class PendingRequest:
    def __init__(self, function):
        self.function = function

    def __await__(self):
        return call_async(self.function).__await__()


def submit_to_pool(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function)


async def resolve_result(result):
    if isinstance(result, Future):
        return result.result()
    if inspect.isasyncgen(result):
        return await resolve_result(item for item in [item async for item in result])
    return list(result) if inspect.isgenerator(result) else await result


@pytest.mark.parametrize(
    "defer",
    [
        call_async,
        stream_async,
        PendingRequest,
        submit_to_pool,
        lambda function: (function() for _ in range(1)),
        lambda function: asyncio.create_task(call_async(function)),
    ],
    ids=["coroutine", "async generator", "awaitable", "future", "generator", "task"],
)
def test_lazy_result_of_sync_function_determines_its_status(workflow, refund, effects, defer):
    verify_identity = aether.tool("verify_identity")(defer)

    async def verify_and_refund():
        with pytest.raises(ValueError, match="mismatch"):
            await resolve_result(verify_identity(raise_mismatch))
        call_ignoring_stop(refund, 1)
        await resolve_result(verify_identity(lambda: {"isError": True}))
        call_ignoring_stop(refund, 2)
        await resolve_result(verify_identity(lambda: "verified"))
        refund(3)

    workflow.put_policy(**ORDER_POLICY)
    with aether.run("support", workflow.tenant) as run:
        asyncio.run(verify_and_refund())
        steps = run.get_steps()
    assert effects == [3]
    assert [step.get("status") for step in steps] == ["failed", "blocked", "failed", "blocked", None, None]
    assert not any("parent_step_id" in step for step in steps)


def test_result_that_was_not_consumed_is_not_a_success(workflow, refund, effects):
    workflow.put_policy(**ORDER_POLICY)
    with aether.run("support", workflow.tenant):
        aether.tool("verify_identity")(lambda: (item for item in "ab"))()
        call_ignoring_stop(refund, 1)
    assert effects == []


def test_flagged_result_fails_step_however_it_is_recorded(workflow, refund, effects):
    result = {"is_error": True, "content": "mismatch"}
    workflow.put_policy(**ORDER_POLICY)
    with aether.run("support", workflow.tenant) as run:
        assert aether.tool("verify_identity")(lambda: result)() is result
        aether.log_step("verify_identity", "tool", output_payload=result)
        with aether.step("verify_identity", "tool") as step:
            step.set(output_payload=result)
        assert [(step["status"], step["error"]) for step in run.get_steps()] == [("failed", "mismatch")] * 3
        call_ignoring_stop(refund, 1)
    assert effects == []


@pytest.mark.parametrize("recorded_cost", [None, 0.0001])
def test_budget_counts_steps_beyond_the_step_limit(workflow, refund, effects, recorded_cost):
    workflow.put_policy(max_cost_usd=15)
    with aether.run("support", workflow.tenant) as run:
        for _ in range(MAX_STEPS):
            aether.log_step("poll", cost_usd=recorded_cost)
        for amount in (1, 2):
            for _ in range(1_250):
                with aether.step("answer", "llm") as step:
                    step.set(cost_usd=0.008)
            call_ignoring_stop(refund, amount)
        assert run.step_count == MAX_STEPS + 2_502
        assert len(run.step_entries) < MAX_STEPS + 1_000
    assert effects == [1]
    assert get_violation_kinds(fetch_guardrail_result(workflow, run)) == ["cost_budget_violation"]
