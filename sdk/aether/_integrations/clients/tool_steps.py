"""Derives tool steps from the calls that a model requested and the results in a later request."""

from collections.abc import Iterable
from contextlib import suppress
from time import time
from typing import Any

from pydantic_core import from_json, to_json

from aether._guardrails.check_request import ActionCall
from aether._guardrails.enforcement import build_step_fields
from aether._guardrails.requested_calls import RequestedCall, get_requested_calls
from aether._tracing.run import Run
from aether.normalization.arguments import matches_requested_arguments
from aether.normalization.model_apis.base import ToolCall, ToolResult


def add_requested_calls(run: Run, calls: list[RequestedCall]) -> None:
    """Keep `calls` until their results arrive. Some servers reuse ids, so they replace calls with theirs."""
    requested_calls = get_requested_calls(run)
    call_ids = {requested.call.call_id for requested in calls}
    for earlier_call in [entry for entry in requested_calls if entry.call.call_id in call_ids]:
        _remove_call(requested_calls, earlier_call)
    requested_calls += calls


def record_tool_results(run: Run, results: Iterable[ToolResult]) -> None:
    """Record a step for each result of a call that was requested in `run`, unless the tool recorded one."""
    requested_calls = get_requested_calls(run)
    unmatched_calls, matches = requested_calls[::-1], {}
    # `results` are newest first, like these calls, because earlier turns may have used the same ids.
    for result in results:
        if requested := next(
            (entry for entry in unmatched_calls if entry.call.call_id == result.call_id), None
        ):
            unmatched_calls.remove(requested)
            matches[requested] = result
        if not unmatched_calls:
            break
    completed_calls = [
        (requested, matches[requested])
        for requested in requested_calls.copy()
        if requested in matches and _remove_call(requested_calls, requested)
    ]
    if not completed_calls:
        return
    recorded_steps = _match_recorded_steps(run, [requested for requested, _ in completed_calls])
    for requested, result in completed_calls:
        if (step := recorded_steps.get(requested)) is None:
            log_tool_step(
                run,
                requested.call,
                result,
                parent_step_id=requested.parent_step_id,
                started_at=requested.received_at,
                finished_at=time(),
                measure_status={"latency": "estimated"},
                check_id=requested.check and requested.check.check_id,
                unchecked=requested.is_unchecked or None,
            )
        elif result.error and step.get("status", "success") == "success":
            amend_step(run, step["step_id"], status="failed", error=result.error)


def log_tool_step(run: Run, call: ToolCall, result: ToolResult, **fields: Any) -> None:
    call_fields = build_step_fields(ActionCall(call.name, call.arguments))
    run.log_step(call.name, "tool", **call_fields, output_payload=result.output, error=result.error, **fields)


def amend_step(run: Run, step_id: str | None, **fields: Any) -> None:
    """Set `fields` on a step, even if it has ended."""
    entry = run.step_entries.get(step_id or "")
    if step_id and isinstance(entry, bytes):
        run.store_step(step_id, to_json(from_json(entry) | from_json(run.encode_fields(fields))))
    elif entry is not None and not isinstance(entry, bytes):
        entry.set(**fields)


def _remove_call(requested_calls: list[RequestedCall], requested: RequestedCall) -> bool:
    """Return False if another thread has removed it."""
    with suppress(ValueError):
        requested_calls.remove(requested)
        return True
    return False


def _match_recorded_steps(run: Run, calls: list[RequestedCall]) -> dict[RequestedCall, dict[str, Any]]:
    """Find the steps that executed `calls`: those of `aether.tool`, another integration or `log_step`."""
    start_index = min(requested.step_index for requested in calls)
    if start_index >= run.step_count:
        return {}
    steps = [
        step
        for step in run.get_steps(start_index)
        if str(step.get("kind")).lower() == "tool" and not _is_derived(step)
    ]
    matches: dict[RequestedCall, dict[str, Any]] = {}
    # Recorded arguments can be masked or converted, so the name alone matches what the first pass leaves.
    for should_compare_arguments in (True, False):
        for requested in calls:
            for step in () if requested in matches else steps:
                if requested.call.name == (step.get("tool_name") or step.get("name")) and (
                    not should_compare_arguments or _has_arguments(step, requested.call)
                ):
                    matches[requested] = step
                    steps.remove(step)
                    break
    return matches


def _is_derived(step: dict[str, Any]) -> bool:
    """A concurrent conversation in the same run can have derived a step for another call of the tool."""
    return step.get("measure_status") == {"latency": "estimated"}


def _has_arguments(step: dict[str, Any], call: ToolCall) -> bool:
    match step:
        case {"function_calls": [{"arguments": arguments}]} | {"input_payload": arguments}:
            return matches_requested_arguments(arguments, call.arguments)
    return False
