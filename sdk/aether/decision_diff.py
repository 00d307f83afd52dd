"""Compares a decision's chosen option with a discarded alternative, using only recorded data."""

from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

from pydantic_core import to_json

from aether.masking import MASKED, TRUNCATED, UNCAPTURED
from aether.wire.decision import (
    DecisionRecord,
    FieldDiff,
    RecordedCall,
    ReplayDiff,
    ToolReplay,
    get_option_cost,
    parse_recorded_calls,
)

_SERIALIZED_SECRET_STR = '"**********"'  # pydantic's JSON for a SecretStr
_CAPTURE_GAP_BY_MARKER = {
    MASKED: "masked",
    _SERIALIZED_SECRET_STR: "masked",
    TRUNCATED: "truncated",
    UNCAPTURED: "not captured",
}


class AlternativeNotFoundError(ValueError):
    """`action` and `index` do not select exactly one of the decision's alternatives."""


def diff_decision(
    decision: DecisionRecord, action: str | None = None, index: int | None = None
) -> ReplayDiff:
    """Diff the chosen option and the alternative that `action` or `index` selects. Executes nothing."""
    index = _find_alternative_index(decision, action, index)
    alternative = decision.alternatives[index]
    return ReplayDiff(
        decision_id=decision.decision_id,
        action=alternative["action"],
        index=index,
        chosen=decision.chosen,
        alternative=alternative,
        opportunity_cost=decision.opportunity_costs()[index]["opportunity_cost"],
        fields=compare_fields(decision.chosen, alternative, decision.masked_fields),
        tools=[replay_call(call) for call in parse_recorded_calls(decision.replay_payload)],
    )


def _find_alternative_index(decision: DecisionRecord, action: str | None, index: int | None) -> int:
    actions = [alternative["action"] for alternative in decision.alternatives]
    matching_indexes = [
        candidate_index
        for candidate_index, candidate in enumerate(actions)
        if action in (None, candidate) and index in (None, candidate_index)
    ]
    if len(matching_indexes) == 1:
        return matching_indexes[0]
    if matching_indexes and action is not None:
        raise AlternativeNotFoundError(
            f"action: {action!r} matches the indexes {matching_indexes}; select one with index"
        )
    available_actions = ", ".join(map(repr, actions[:20])) or "none"
    raise AlternativeNotFoundError(
        f"action: must be one of this decision's discarded alternatives ({available_actions})"
    )


def get_capture_gap(value: Any) -> str | None:
    """Return why a recorded value is incomplete, or None if it is complete."""
    text = to_json(value).decode()
    return next((reason for marker, reason in _CAPTURE_GAP_BY_MARKER.items() if marker in text), None)


def compare_fields(
    chosen: Mapping[str, Any], alternative: Mapping[str, Any], unknown_fields: Container[str]
) -> list[FieldDiff]:
    fields = []
    for name in dict.fromkeys(["action", "cost", *chosen, *alternative]):
        field = FieldDiff(
            name=name, chosen=chosen.get(name), alternative=alternative.get(name), status="SAME"
        )
        values = (
            [get_option_cost(chosen), get_option_cost(alternative)]
            if name == "cost"
            else [field.chosen, field.alternative]
        )
        is_missing = None in values if name == "cost" else name not in chosen or name not in alternative
        if is_missing or name in unknown_fields or get_capture_gap(values):
            field.status = "UNKNOWN"
        elif not are_equal(*values):
            field.status = "CHANGED"
        fields.append(field)
    return fields


def are_equal(left: Any, right: Any) -> bool:
    return to_comparable(left) == to_comparable(right)


def to_comparable(value: Any) -> Hashable:
    """Return a hashable key for JSON equality: key order is ignored, and true differs from 1."""
    if isinstance(value, dict):
        return frozenset((key, to_comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(to_comparable, value))
    return (bool, value) if isinstance(value, bool) else value


def replay_call(call: RecordedCall) -> ToolReplay:
    if not call.is_query:
        return ToolReplay(name=call.name, type="side_effect", status="SIMULATED", inputs=call.inputs)
    replay = ToolReplay(name=call.name, type="query", status="UNKNOWN", inputs=call.inputs)
    if "outputs" not in call.model_fields_set:
        replay.reason = "no output was recorded"
    elif call.user_masked:
        replay.reason = "the recorded call was masked"
    elif reason := get_capture_gap(call.outputs):
        replay.reason = f"the recorded output was {reason}"
    elif reason := get_capture_gap(call.inputs):
        replay.reason = f"the recorded inputs were {reason}"
    else:
        replay.status, replay.outputs = "RECORDED", call.outputs
    return replay


def attach_tool_calls(decision: DecisionRecord, steps: Iterable[Mapping[str, Any]]) -> DecisionRecord:
    """Add the tool calls in `steps` to a decision that has no recorded calls of its own."""
    if parse_recorded_calls(decision.replay_payload):
        return decision
    tools: list[dict[str, Any]] = []
    earlier_call_count = 0  # calls up to the latest side effect or other decision
    for step in steps:
        if decision.step_id and step.get("step_id") == decision.step_id:
            tools[:earlier_call_count] = [tool | {"earlier": True} for tool in tools[:earlier_call_count]]
        elif step.get("tool_name") or step.get("kind") == "tool":
            tools.append(_build_recorded_call(step))
            earlier_call_count = earlier_call_count if tools[-1]["type"] == "query" else len(tools)
        elif step.get("decision_name"):
            earlier_call_count = len(tools)
    return decision.model_copy(update={"replay_payload": {**decision.replay_payload, "tools": tools}})


def _build_recorded_call(step: Mapping[str, Any]) -> dict[str, Any]:
    calls = step.get("function_calls")
    call = {
        "name": step.get("tool_name") or step["name"],
        "type": step.get("tool_type") or "side_effect",
        "inputs": calls[0].get("arguments", {}) if calls else step.get("input_payload"),
        "user_masked": bool(step.get("user_masked")),
    }
    has_output = step.get("output_payload") is not None or step.get("returned_none")
    if has_output and step.get("status", "success") in ("success", "warning"):
        call["outputs"] = step.get("output_payload")
    return call
