"""Fast tests for the values that a conversation repeats. A wrong result affects only size and speed."""

import re
from collections.abc import Iterator
from typing import Any

MIN_TEXT_CHARS = 64
"""A shorter string is not much longer than a reference to it."""
MIN_SHARED_LENGTH = 48
"""The same for a stored run, whose references are shorter."""
PROMPT_KEYS = frozenset(
    ("prompt_text", "system", "system_prompt", "instructions", "system_instruction", "systemInstruction")
)
WORKFLOW_KEYS = PROMPT_KEYS | {
    *("system_instructions", "tools", "functions", "tool_definitions", "toolConfig"),
    *("gen_ai.tool.definitions", "ai.prompt.tools"),
}
"""Keys of system prompts and tool definitions."""
# A message, content block or tool definition has one key of each set.
_TAG_KEYS = frozenset(("role", "type", "name", "kind", "part_kind", "message.role"))
_BODY_KEY_NAMES = """
    content parts tool_calls function_call call_id summary kwargs text message.content
    function parameters input_schema
"""
_BODY_KEYS = frozenset(_BODY_KEY_NAMES.split())
_UNTAGGED_KEYS = frozenset(("parts", "function_declarations", "functionDeclarations", "toolSpec"))
SCREENING_KEYS = _TAG_KEYS | _UNTAGGED_KEYS
"""An object without any of these is not a message."""
_PAIR_ROLES = ("system", "user", "human", "assistant", "ai", "tool")
_JSON_TEXT_KEY = re.compile(
    r'"(?:role|messages|contents?|parts|input|instructions|system|tools|function|input_schema|kwargs)"'
)
_MAX_SCANNED_CHARS = 200
_MESSAGE_KEYS = frozenset(("role", "parts", "lc", "call_id", "message.role", "encrypted_content"))
_TYPED_MESSAGE_KEYS = frozenset(("content", "data", "summary"))
_CONTENT_KEYS = ("content", "output", "text", "parts", "kwargs", "data", "response", "result")
_MAX_CONTENT_DEPTH = 4
_MAX_CONTENT_BLOCKS = 20
_SYSTEM_ROLES = ("system", "developer")


def has_message_keys(keys: Any) -> bool:
    if _TAG_KEYS.isdisjoint(keys):
        return not _UNTAGGED_KEYS.isdisjoint(keys)
    return not _BODY_KEYS.isdisjoint(keys)


def is_message(item: Any) -> bool:
    """Whether a list that starts with `item` is a list of messages or tool definitions."""
    if isinstance(item, dict):
        return has_message_keys(item)
    if isinstance(item, (tuple, list)):
        return len(item) == 2 and type(item[0]) is str and item[0] in _PAIR_ROLES
    item_type = type(item)
    fields = getattr(item_type, "__pydantic_fields__", None) or getattr(item_type, "__dataclass_fields__", ())
    return has_message_keys(fields)


def is_message_json(text: str) -> bool:
    """Whether `text` is probably JSON that contains messages or tool definitions."""
    return text[0] in "[{" and _JSON_TEXT_KEY.search(text, 0, _MAX_SCANNED_CHARS) is not None


def is_message_object(value: Any) -> bool:
    """Whether a parsed JSON value is a message. Unlike `is_message`, it rejects a tool definition."""
    return type(value) is dict and (
        not _MESSAGE_KEYS.isdisjoint(value) or ("type" in value and not _TYPED_MESSAGE_KEYS.isdisjoint(value))
    )


def is_system_message(value: dict[str, Any]) -> bool:
    if "lc" in value and type(value.get("kwargs")) is dict:
        return type(class_path := value.get("id")) is list and class_path[-1:] == ["SystemMessage"]
    return (value.get("role") or value.get("message.role") or value.get("type")) in _SYSTEM_ROLES


def iterate_contents(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path and text of each string in a message that a step's output is likely to repeat."""
    if type(value) is str:
        if len(value) >= MIN_SHARED_LENGTH:
            yield path, value
    elif path.count("/") < _MAX_CONTENT_DEPTH:
        if type(value) is dict:
            for key in _CONTENT_KEYS:
                if key in value:
                    yield from iterate_contents(value[key], f"{path}/{key}")
        elif type(value) is list:
            for index, block in enumerate(value[:_MAX_CONTENT_BLOCKS]):
                yield from iterate_contents(block, f"{path}/{index}")
