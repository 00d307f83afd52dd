"""Finds the calls that several spans record, such as a client's and a server's, and keeps one of each."""

from datetime import datetime
from itertools import pairwise

from aether.normalization.spans.model_calls import RESPONSE_ID
from aether.normalization.spans.span import StepFields
from aether.normalization.usage import TOKEN_FIELDS

DUPLICATE_OF = "aether.duplicate_of"
MAX_WRAPPER_DEPTH = 10
"""The number of spans, such as HTTP requests, that can be between two spans of one tool call."""
_USAGE_FIELDS = (*TOKEN_FIELDS, "cost_usd", "service_tier")


def remove_duplicate_calls(steps: list[StepFields]) -> None:
    """Change each duplicate in `steps`, which are sorted by start time, to a step of kind `other`."""
    for group in _group_steps(steps, "llm", RESPONSE_ID):
        call = group[0]
        for step in group[1:]:
            # A cache or a mock server can return one id for separate calls.
            output_counts = {call.get("output_tokens"), step.get("output_tokens")} - {None}
            if not _are_concurrent(call, step) or len(output_counts) > 1:
                call = step
                continue
            call = _merge_model_steps(call, step)

    steps_by_id = {step["step_id"]: step for step in steps}
    for step in steps:
        parent = steps_by_id.get(step.get("parent_step_id", ""))
        if parent and parent is not step and _have_same_usage(parent, step):
            _merge_model_steps(parent, step)
    nested_pairs = [
        (outer, step)
        for step in steps
        if step.get("kind") == "tool" and (outer := _find_enclosing_tool_step(step, steps_by_id))
    ]
    for outer, inner in nested_pairs:
        _merge_tool_steps(outer, inner)
    for group in _group_steps(steps, "tool", "gen_ai.tool.call.id"):
        for first, second in pairwise(group):
            if _are_concurrent(first, second):
                _merge_tool_steps(first, second)


def _group_steps(steps: list[StepFields], kind: str, id_attribute: str) -> list[list[StepFields]]:
    groups: dict[str, list[StepFields]] = {}
    for step in steps:
        if step.get("kind") == kind and (call_id := step.get("metadata", {}).get(id_attribute)):
            groups.setdefault(str(call_id), []).append(step)
    return [group for group in groups.values() if len(group) > 1]


def _are_concurrent(first: StepFields, second: StepFields) -> bool:
    first_end = first.get("finished_at") or first["started_at"]
    return datetime.fromisoformat(second["started_at"]) < datetime.fromisoformat(first_end)


def _count_usage_fields(step: StepFields) -> int:
    return sum(bool(step.get(name)) for name in _USAGE_FIELDS)


def _have_same_usage(first: StepFields, second: StepFields) -> bool:
    return bool(first.get("kind") == second.get("kind") == "llm" and first.get("input_tokens")) and all(
        first.get(name) == second.get(name) for name in ("input_tokens", "output_tokens")
    )


def _merge_model_steps(outer: StepFields, inner: StepFields) -> StepFields:
    """Keep and return the step with the more detailed usage, or `inner` if they are equal."""
    duplicate, call = sorted((outer, inner), key=_count_usage_fields)
    usage = {name: duplicate.pop(name) for name in _USAGE_FIELDS if name in duplicate}
    # A step with a `model` counts as a call. Rules and baselines also read `requested_model`.
    if model := duplicate.pop("model", None):
        duplicate.setdefault("requested_model", model)
        call.setdefault("model", model)
    duplicate["kind"] = "other"
    duplicate.setdefault("metadata", {}).update(usage | {DUPLICATE_OF: call["step_id"]})
    return call


def _find_enclosing_tool_step(step: StepFields, steps_by_id: dict[str, StepFields]) -> StepFields | None:
    ancestor: StepFields | None = step
    for _ in range(MAX_WRAPPER_DEPTH + 1):
        ancestor = ancestor and steps_by_id.get(ancestor.get("parent_step_id", ""))
        if ancestor is None or ancestor is step or ancestor.get("kind") == "llm":
            return None
        if ancestor.get("kind") == "tool":
            return ancestor
    return None


def _merge_tool_steps(outer: StepFields, inner: StepFields) -> None:
    """If both are one call, keep `inner`, which is nearer to the execution, and complete it from `outer`."""
    if not (outer.get("function_calls") and inner.get("function_calls")):
        return
    outer_arguments, inner_arguments = (step["function_calls"][0]["arguments"] for step in (outer, inner))
    # Different values are a recursive call. A server can add defaults, and either side can omit arguments.
    if outer.get("tool_name") != inner.get("tool_name") or any(
        str(inner_arguments.get(name, value)) != str(value) for name, value in outer_arguments.items()
    ):
        return
    inner["function_calls"][0]["arguments"] = outer_arguments | inner_arguments
    for name in ("output_payload", "status", "error"):
        if name in outer:
            inner.setdefault(name, outer[name])
    if outer.get("selected_action") != outer.get("tool_name"):
        inner["selected_action"] = outer.get("selected_action")
    for name in ("tool_name", "selected_action", "function_calls", "output_payload"):
        outer.pop(name, None)
    outer["kind"] = "other"
    outer.setdefault("metadata", {})[DUPLICATE_OF] = inner["step_id"]
