"""A blocked call never executes. Tool bodies append to `effects`, which shows the calls that did."""

import asyncio
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace

import pytest

import aether
from aether import WorkflowGuardrailStop
from aether._runtime import runtime
from support.guarded_runs import (
    MAX_AMOUNT_POLICY,
    call_ignoring_stop,
    fetch_guardrail_result,
    fetch_run_detail,
)
from support.guardrails import get_violation_kinds


def test_blocked_call_does_not_execute_and_creates_incident_before_run_ends(workflow, refund, effects):
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run("support", workflow.tenant) as run:
        assert refund(Decimal("99.5")) == {"refunded": Decimal("99.5")}
        with pytest.raises(
            WorkflowGuardrailStop, match=r"refund did not run: amount of refund \(500\) is above 100"
        ) as stop:
            refund(500)
        (incident,) = workflow.list_incidents()
    assert effects == [Decimal("99.5")]
    assert [violation.rule for violation in stop.value.violations] == ["argument_conditions.refund.amount"]
    assert (incident["run_id"], incident["policy_version"], incident["stopped_calls"]) == (run.run_id, 1, 1)
    assert fetch_guardrail_result(workflow, run)["stopped"] is True
    run_detail = fetch_run_detail(workflow, run)
    executed_step, blocked_step = run_detail["run"]["steps"]
    assert executed_step["function_calls"][0]["arguments"] == {
        "amount": "99.5",
        "currency": "usd",
        "password": None,
    }
    assert executed_step["check_id"] and executed_step["tool_type"] == "side_effect"
    assert (blocked_step["status"], run_detail["run"]["status"]) == ("blocked", "blocked")
    assert get_violation_kinds(run_detail["assessment"]["guardrail_result"]) == [
        "argument_condition_violation"
    ]
    assert not incident["run_stored"]
    assert workflow.list_incidents() == [incident | {"run_stored": True}]


def test_incident_is_stored_when_process_dies_after_stop(workflow):
    workflow.put_policy(blocked_actions=["wipe"])
    script = f"""
import os, aether
aether.init("support", {workflow.tenant!r}, run_id="killed")
try:
    aether.tool("wipe")(lambda: print("ran"))()
finally:
    os._exit(9)
"""
    process_result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (process_result.returncode, process_result.stdout) == (9, b"")
    assert [(incident["run_id"], incident["verdict"]) for incident in workflow.list_incidents()] == [
        ("killed", "block")
    ]


def test_tool_body_gets_event_id_of_its_step(workflow):
    with aether.run("support", workflow.tenant) as run:
        event_id = aether.tool("ping")(lambda: aether.event_id())()
    assert fetch_run_detail(workflow, run)["run"]["steps"][0]["event_id"] == event_id


def test_coroutine_functions_and_generators_are_checked(workflow, effects):
    @aether.tool("refund")
    async def refund_coroutine(amount):
        effects.append(amount)

    @aether.tool("refund")
    def refund_generator(**details):
        effects.append(details["amount"])
        yield "done"

    class PaymentService:
        @aether.tool("refund")
        async def stream(self, amount):
            effects.append(amount)
            yield (yield "first")

    async def consume_stream(amount):
        stream = PaymentService().stream(amount)
        return [await anext(stream), await stream.asend("echo"), *[item async for item in stream]]

    calls = (
        lambda amount: asyncio.run(refund_coroutine(amount)),
        lambda amount: list(refund_generator(amount=amount)),
        lambda amount: asyncio.run(consume_stream(amount)),
    )
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run("support", workflow.tenant):
        assert [call(1) for call in calls] == [None, ["done"], ["first", "echo"]]
        for call in calls:
            with pytest.raises(WorkflowGuardrailStop):
                call(101)
    assert effects == [1, 1, 1]


def test_policy_applies_to_tool_called_outside_its_run(workflow, refund, effects):
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run("support", workflow.tenant):
        thread = threading.Thread(target=call_ignoring_stop, args=(refund, 500))
        thread.start()
        thread.join()
    call_ignoring_stop(refund, 500)
    call_ignoring_stop(refund, 5)
    assert effects == [5]
    assert [incident["run_id"] for incident in workflow.list_incidents()] == [None, None]


def test_only_queries_execute_without_workflow(workflow, refund, effects, monkeypatch):
    workflow.put_policy(blocked_actions=["refund"])
    with pytest.raises(WorkflowGuardrailStop, match="no run is open"):
        refund(1)
    aether.tool("lookup", query=True)(effects.append)("lookup")
    assert effects == ["lookup"]
    monkeypatch.setenv("AETHER_GUARDRAILS_ON_NO_ANSWER", "run")
    refund(2)
    assert effects == ["lookup", 2]


@pytest.mark.parametrize(
    "mask",
    [lambda value: value | {"currency": "***"}, lambda value: {"amount": value["amount"]}],
    ids=["replaced", "dropped"],
)
def test_value_changed_by_user_mask_fails_argument_condition(workflow, refund, effects, mask):
    aether.set_mask(lambda value: mask(value) if "amount" in value else value)
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run("support", workflow.tenant):
        refund(1, "btc")
        not_btc = {"action": "refund", "argument": "currency", "none_of": ["btc"], "optional": True}
        workflow.put_policy(argument_conditions=[not_btc])
        with pytest.raises(WorkflowGuardrailStop, match="masked"):
            refund(2, "btc")
    assert effects == [1]


def test_value_changed_by_user_mask_is_violation_in_run_assessment(workflow, refund):
    aether.set_mask(lambda value: value | {"currency": "***"} if "amount" in value else value)
    workflow.put_policy(
        "warn", argument_conditions=[{"action": "refund", "argument": "currency", "none_of": ["btc"]}]
    )
    with aether.run("support", workflow.tenant) as run:
        refund(1, "btc")
    assert fetch_guardrail_result(workflow, run)["verdict"] == "warn"


def test_hidden_dataclass_field_is_not_treated_as_absent(workflow, refund, effects):
    @dataclass
    class Money:
        cents: int = field(repr=False)

    workflow.put_policy(
        argument_conditions=[{"action": "refund", "argument": "amount.cents", "max": 9, "optional": True}]
    )
    with aether.run("support", workflow.tenant), pytest.raises(WorkflowGuardrailStop, match="masked"):
        refund(Money(500))
    assert effects == []


def test_inline_policy_applies_to_tool_called_after_run_ends(workflow, refund, effects):
    with aether.run("support", workflow.tenant, guardrail_policy={"mode": "block", **MAX_AMOUNT_POLICY}):
        pass
    with pytest.raises(WorkflowGuardrailStop):
        refund(500)
    assert effects == []


def test_inline_block_mode_overrides_stored_warn_mode(workflow, refund, effects):
    workflow.put_policy("warn")
    with (
        aether.run("support", workflow.tenant, guardrail_policy={"mode": "Block", **MAX_AMOUNT_POLICY}),
        pytest.raises(WorkflowGuardrailStop),
    ):
        refund(500)
    assert effects == []


def test_invalid_inline_policy_stops_call_and_names_valid_key(workflow, refund, effects):
    policy = {"mode": "block", "blocked_action": ["refund"]}
    with (
        aether.run("support", workflow.tenant, guardrail_policy=policy),
        pytest.raises(WorkflowGuardrailStop, match="blocked_actions"),
    ):
        refund(5)
    assert effects == []


def test_check_outside_run_requires_workflow_id(workflow):
    workflow.put_policy(blocked_actions=["wipe"])
    with pytest.raises(ValueError, match="workflow_id"):
        aether.check("wipe")
    with pytest.raises(WorkflowGuardrailStop, match="wipe is blocked"):
        aether.check("wipe", workflow_id="support", tenant_id=workflow.tenant)


def test_guardrail_raises_for_blocked_finished_run(workflow):
    workflow.put_policy(max_step_count=0)
    aether.init("support", workflow.tenant)
    aether.log_step("plan")
    with pytest.raises(WorkflowGuardrailStop, match="used 1 step; the budget is 0 steps") as stop:
        aether.guardrail()
    assert stop.value.assessment.guardrail_result.verdict == "block"


def test_simulated_tool_is_neither_checked_nor_executed(workflow, refund, effects, monkeypatch):
    workflow.put_policy(blocked_actions=["refund"])
    playback = SimpleNamespace(simulate_call=lambda _, *call: call)
    with aether.run("support", workflow.tenant), monkeypatch.context() as patch:
        patch.setattr(runtime.replay, "active_playback", playback)
        patch.setattr(runtime.replay, "is_contained", True)
        assert refund(5) == ("refund", "side_effect", {"amount": 5, "currency": "usd", "password": None})
    assert effects == workflow.list_incidents() == []
