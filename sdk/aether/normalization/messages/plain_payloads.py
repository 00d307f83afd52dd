"""Reads a payload that holds no messages as one turn."""

from typing import Any

from aether.normalization.messages.model import Role, format_value
from aether.normalization.messages.parsing import SYSTEM_PROMPT_KEYS
from aether.normalization.messages.parts import format_tool_output

_ENVELOPE_KEYS = frozenset({"role", "message.role", "index", "finish_reason", "gen_ai.system"})
_SYSTEM_PROMPT_KEYS = frozenset(SYSTEM_PROMPT_KEYS)
_SHARED_KEYS = ("text", "content", "message")
_TEXT_KEYS: dict[Role, tuple[str, ...]] = {
    "user": ("question", "query", "user_message", "user_input", *_SHARED_KEYS, "prompt", "input", "task"),
    "assistant": (
        "answer",
        "reply",
        "response",
        "completion",
        "output_text",
        *_SHARED_KEYS,
        "output",
        "result",
        "raw",
    ),
}


def split_text(payload: Any, role: Role) -> tuple[str, Any]:
    """Return what `role` said in `payload`, if a field has it, and the rest of `payload`."""
    if isinstance(payload, str):
        return payload, None
    if isinstance(payload, list) and all(map(_is_uncaptured_message, payload)):
        return "", None
    if isinstance(payload, dict):
        if not _SYSTEM_PROMPT_KEYS.isdisjoint(payload):
            payload = {name: value for name, value in payload.items() if name not in _SYSTEM_PROMPT_KEYS}
        for key in _TEXT_KEYS[role]:
            if key in payload and isinstance(text := payload[key], str) and text:
                rest = payload.copy()
                del rest[key]
                return text, rest or None
    return "", None if payload == {} else payload


def _is_uncaptured_message(item: Any) -> bool:
    """Instrumentation that does not capture content still records each message's role."""
    return isinstance(item, dict) and _ENVELOPE_KEYS.issuperset(key for key in item if item[key])


def format_turn(payload: Any, role: Role) -> str:
    """Return the text of `payload`, or all of it as JSON if no field has the text."""
    text, rest = split_text(payload, role)
    return text or format_value(rest)


def format_step_result(output: Any) -> str:
    match output:
        case {"text": str(text)} if len(output) == 1:
            return text
        case {"content": content, "tool_call_id": _} | {"content": [{"type": "text"}, *_] as content}:
            return format_tool_output(content)  # a tool message, or an MCP result
    return format_tool_output(output)
