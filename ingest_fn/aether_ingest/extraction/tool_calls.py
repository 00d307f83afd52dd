"""Extract the calls that guardrail rules evaluate, in step order."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Required, TypedDict

from pydantic_core import to_json

from aether.normalization.arguments import normalize_argument_keys
from aether.normalization.calls import SUCCESSFUL_STATUSES, get_executed_tool, is_tool_wrapper
from aether.wire.fields import normalize_id
from aether.wire.run import Run, Step, StepKind

MAX_INLINE_VALUE_LENGTH = 48


class Call(TypedDict, total=False):
    """An item of the column `aether.runs.calls`."""

    names: Required[list[str]]
    """The function name, followed by the tool name and the action if they differ from it."""
    step: str | None
    status: str
    """Omitted if the call succeeded."""
    args: dict[str, Any]
    """The arguments, with `{}` in place of each value longer than MAX_INLINE_VALUE_LENGTH."""
    at: str
    """The path of the complete arguments in the run's body. Present only if `args` contains `{}`."""
    sources: dict[str, list[list[str]]]
    """Where the arguments came from; see guardrails/sources.sql. Present if there are arguments."""
    resumes: str
    """Only in the first item of a resumed run: the paused run, whose calls count for order and limits."""


@dataclass
class _CallState:
    """An extracted call that an earlier model step or guardrail step can still be merged into."""

    call: Call
    has_arguments: bool
    is_checked: bool


def extract_calls(run: Run) -> list[Call]:
    """A model's request, its guardrail check and the tool step that executes it are merged into one call."""
    child_tools = {
        (step.parent_step_id, get_executed_tool(step.kind, step.name, step.tool_name))
        for step in run.steps
        if step.parent_step_id
    }
    calls: list[Call] = []
    awaiting_request: defaultdict[str, list[_CallState]] = defaultdict(list)
    next_call_by_name: dict[str, _CallState] = {}
    # Iterate in reverse, so that each request is matched with the nearest later call.
    for step_index in range(len(run.steps) - 1, -1, -1):
        step = run.steps[step_index]
        tool, action = get_executed_tool(step.kind, step.name, step.tool_name), step.selected_action
        if not (tool or action or step.function_calls) or (
            tool and is_tool_wrapper(step.step_id, tool, child_tools)
        ):
            continue
        is_check = step.kind is StepKind.GUARDRAIL
        execution = None if tool else next_call_by_name.get(action or "")
        if execution and is_check and execution.is_checked:
            execution = None
        step_calls: list[Call] = []
        for call_index, function_call in enumerate(step.function_calls):
            name, path = function_call.function_name, f"{step_index},function_calls,{call_index},arguments"
            if is_check:
                state = execution
            else:
                state = awaiting_request[name].pop() if awaiting_request[name] and not tool else None
            if state is None:
                call = _create_call(step, name, tool, None if execution else action)
                step_calls.append(_set_arguments(call, function_call.arguments, path))
                continue
            if not state.has_arguments:
                state.call.pop("at", None)
                _set_arguments(state.call, function_call.arguments, path)
            state.has_arguments, state.is_checked = True, state.is_checked or is_check
        if not step_calls and (tool or (action and not execution)):
            payload = step.input_payload if tool and isinstance(step.input_payload, dict) else {}
            call = _create_call(step, tool, action)
            step_calls.append(_set_arguments(call, payload, f"{step_index},input_payload"))
        for call in reversed(step_calls):
            calls.append(call)
            state = _CallState(call, bool(step.function_calls), is_checked=not tool)
            next_call_by_name.update(dict.fromkeys(call["names"], state))
            if tool or is_check:
                # A model requests a renamed MCP tool by its action, and the function is the server's name.
                for name in {call["names"][0], action or call["names"][0]}:
                    awaiting_request[name].append(state)
    for call in calls:  # Policies normalize their names in the same way.
        call["names"] = list(dict.fromkeys(map(normalize_id, call["names"])))
    if run.resumes_run_id:
        calls.append({"names": [], "resumes": run.resumes_run_id})
    return calls[::-1]


def _create_call(step: Step, *names: str | None) -> Call:
    call: Call = {"names": [name for name in dict.fromkeys(names) if name], "step": step.step_id}
    if step.status not in SUCCESSFUL_STATUSES:
        call["status"] = step.status.value
    return call


def _set_arguments(call: Call, arguments: dict[str, Any], path: str) -> Call:
    if _has_unnormalized_key(arguments):
        # Stored in full, because the run's body keeps the original keys.
        call["args"] = normalize_argument_keys(arguments)
        return call
    call["args"] = {name: {} if _is_too_long(value) else value for name, value in arguments.items()}
    if {} in call["args"].values():
        call["at"] = path
    return call


def _has_unnormalized_key(value: dict[str, Any] | list[Any]) -> bool:
    if isinstance(value, dict) and not unicodedata.is_normalized("NFKC", " ".join(value)):
        return True
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list)) and _has_unnormalized_key(item):
            return True
    return False


def _is_too_long(value: Any) -> bool:
    if isinstance(value, (dict, list)):
        return len(value) > MAX_INLINE_VALUE_LENGTH or len(to_json(value)) > MAX_INLINE_VALUE_LENGTH
    return isinstance(value, str) and len(value) > MAX_INLINE_VALUE_LENGTH
