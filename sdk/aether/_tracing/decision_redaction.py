"""Applies the user's mask function, shapes-only mode and the size limit to a decision."""

from typing import Any

from pydantic_core import to_json

from aether._serialization import redaction
from aether._serialization.serializer import MAX_VALUE_CHARS
from aether.settings import load_settings
from aether.wire.decision import MAX_DECISION_BYTES, DecisionRecord, HandlerReplay, parse_recorded_calls

_TOOL_CALL_KEYS = ("tools", "tool", "type", "inputs", "outputs")
"""The keys of `replay_payload` that describe tool calls. The others are the application's own state."""


def redact_decision(record: DecisionRecord) -> dict[str, Any]:
    """Return the fields to send, with the longest values truncated until they are within the size limit."""
    for max_characters in (MAX_VALUE_CHARS, 8_000, 0):
        redacted = _redact_record(record, max_characters)
        if len(to_json(redacted)) < MAX_DECISION_BYTES * 0.9:
            break
    return redacted


def redact_replay(diff: HandlerReplay) -> HandlerReplay:
    """Return a copy of `diff` after the user's mask function and shapes-only mode."""
    redacted = diff.model_copy(deep=True)
    redacted.chosen, redacted.alternative = map(redact_option_fields, (redacted.chosen, redacted.alternative))
    redacted.result = redact_optional_value(redacted.result)
    redacted.error = redacted.error and str(redact_optional_value(redacted.error))
    for call in (*redacted.tools, *redacted.chosen_tools):
        call.inputs, call.outputs = redact_optional_value(call.inputs), redact_optional_value(call.outputs)
    for field in redacted.fields:
        for side in ("chosen", "alternative"):
            setattr(field, side, redact_option_fields({field.name: getattr(field, side)}).get(field.name))
    return redacted


def redact_optional_value(value: Any, max_characters: int = MAX_VALUE_CHARS) -> Any:
    return (
        None if value is None else redaction.redact_value(value, load_settings().shapes_only, max_characters)
    )


def redact_option_fields(fields: dict[str, Any], max_characters: int = MAX_VALUE_CHARS) -> dict[str, Any]:
    """Keep `action` and `cost`. The other fields go to the mask function as one object, with their keys."""
    preserved = {key: fields[key] for key in ("action", "cost") if key in fields}
    content = {key: value for key, value in fields.items() if key not in preserved}
    redacted = redact_optional_value(content, max_characters) if content else {}
    return (
        preserved | (redacted if isinstance(redacted, dict) else dict.fromkeys(content, redacted)) | preserved
    )


def _redact_record(record: DecisionRecord, max_characters: int) -> dict[str, Any]:
    tools = _redact_tool_calls(record, max_characters)
    options = [record.chosen, *record.alternatives]
    redacted_options = [redact_option_fields(option, max_characters) for option in options]
    masked_fields = {
        key
        for option, redacted in zip(options, redacted_options, strict=True)
        for key in option
        if option[key] != redacted.get(key)
    }
    state = {
        key: value for key, value in record.replay_payload.items() if key not in _TOOL_CALL_KEYS or not tools
    }
    return {
        **record.model_dump(exclude={"context", "refused_fields"}, exclude_none=True),
        **redact_option_fields(record.model_extra or {}, max_characters),
        "context": redact_optional_value(record.context, max_characters),
        "chosen": redacted_options[0],
        "alternatives": redacted_options[1:],
        "masked_fields": sorted(masked_fields),
        "replay_payload": redact_option_fields(state, max_characters) | ({"tools": tools} if tools else {}),
    }


def _redact_tool_calls(record: DecisionRecord, max_characters: int) -> list[dict[str, Any]]:
    tools = []
    for call in parse_recorded_calls(record.replay_payload):
        tool = call.model_dump(include={"name", "type"})
        for field_name in call.model_fields_set & {"inputs", "outputs"}:
            tool[field_name] = redact_optional_value(getattr(call, field_name), max_characters)
        is_changed = (tool.get("inputs"), tool.get("outputs")) != (call.inputs, call.outputs)
        tools.append(tool | {"user_masked": True} if is_changed else tool)
    return tools
