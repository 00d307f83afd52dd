"""Converts one message in any supported format to canonical messages."""

from typing import Any

from aether.normalization.messages.model import Message, Role
from aether.normalization.messages.parts import (
    get_first_string,
    get_first_value,
    is_tool_part,
    read_parts,
    read_tool_call,
    read_tool_result,
)
from aether.normalization.model_apis.base import JsonObject, list_objects
from aether.normalization.spans.attributes import parse_json_string

_ROLE_ALIASES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer", "system-prompt"),
    "user": ("user", "human", "customer", "user-prompt", "retry-prompt"),
    "assistant": ("assistant", "ai", "model", "agent", "bot", "chatbot"),
    "tool": ("tool", "function", "ipython"),
}
_ROLES = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}
_BODY_KEYS = frozenset({"content", "parts", "contents", "tool_calls", "function_call", "refusal", "audio"})
_EXTRA_KEYS = frozenset(
    {"tool_calls", "function_call", "tool_call_id", "reasoning", "reasoning_content", "additional_kwargs"}
    | {"tool_calls.0.name", "tool_calls.0.function.name"}
)
_ENVELOPE_KEYS = frozenset({"lc", "data", "part_kind", "toolCallId"})
_FLATTENED_KEYS = frozenset({"message.role", "tool_calls.0.name", "tool_calls.0.function.name"})
_SCREENING_KEYS = _BODY_KEYS | _ENVELOPE_KEYS | _FLATTENED_KEYS | {"type", "message", "finish_reason"}
"""Every format has one of these, except a message that has only `role` and `text`."""
_CALL_ID_KEYS = frozenset({"call_id", "callId", "tool_call_id", "toolCallId", "id"})
_WRAPPER_KEYS = ("message", "message_content", "tool_call")
_TYPED_CONTENT_KEYS = frozenset({"type", "content"})


def read_message(item: Any) -> list[Message] | None:
    """Return the messages that `item` stands for, which may be none, or None if it is not a message."""
    if not isinstance(item, dict):
        match item:
            case [str(name), str(content)] if name in _ROLES:  # LangChain's (role, content) tuple
                return [Message(_ROLES[name], content)]
            case str() if isinstance(parsed := parse_json_string(item), dict):
                return read_message(parsed)
        return None
    if len(item) != 2 and _SCREENING_KEYS.isdisjoint(item):
        return None
    role_name, text = item.get("role"), item.get("content")
    if (
        role_name in ("user", "assistant", "system")
        and isinstance(text, str)
        and text[:1] not in "["
        and _EXTRA_KEYS.isdisjoint(item)
    ):  # the most common message
        return [Message(role_name, text)]
    if role_name is None and "finish_reason" in item:
        item = _convert_choice(item)
    elif len(item) == 2 and role_name and "text" in item:
        item = {"role": role_name, "content": item["text"]}
    item = _unwrap_message(item)
    messages: list[Message] | None = None
    role = _get_role(get_first_value(item, "role", "type"))
    if role and not _BODY_KEYS.isdisjoint(item):
        messages = _read_fields(role, item)
    elif "parts" in item and isinstance(item["parts"], list) and "role" not in item:
        messages = _read_untagged_parts(item["parts"])
    elif is_standalone_part(item):
        messages = read_parts("assistant", item)
    return messages and [message for message in messages if _has_content(message)]


def is_standalone_part(item: Any) -> bool:
    """Whether `item` is a part that OpenAI's Responses API, Pydantic AI or Vercel lists without a role."""
    if not isinstance(item, dict) or "role" in item or not isinstance(part_type := item.get("type"), str):
        return False
    if part_type in ("text", "thinking"):
        return item.keys() == _TYPED_CONTENT_KEYS
    if part_type == "reasoning":
        return "summary" in item
    return is_tool_part(part_type) and not _CALL_ID_KEYS.isdisjoint(item)


def _convert_choice(choice: JsonObject) -> JsonObject:
    """Give a role to a text completion, or to the message of a `gen_ai.choice` event, which may have none."""
    body = get_first_value(choice, "message", "delta", "text", "content")
    if isinstance(body, str) and isinstance(parsed := parse_json_string(body), dict) and "content" in parsed:
        body = parsed
    if isinstance(body, dict):
        return {"role": "assistant"} | body
    return choice | {"role": "assistant", "content": body} if body else choice


def _has_content(message: Message) -> bool:
    if message.role == "tool" and (message.tool_call_id or message.tool_name):
        return True
    return bool(message.content or message.tool_calls or message.reasoning)


def _get_role(name: Any) -> Role | None:
    if not isinstance(name, str):
        return None
    return _ROLES.get(name) or _ROLES.get(name.lower().removesuffix("chunk").removesuffix("message"))


def _unwrap_message(item: JsonObject) -> JsonObject:
    """Return the fields of a serialized LangChain message or of flattened span attributes."""
    if not _FLATTENED_KEYS.isdisjoint(item):
        return _unflatten_attributes(item)
    if len(item) == 1 and isinstance(fields := item.get("message"), dict) and "role" in fields:
        return _unflatten_attributes(fields)  # OpenInference's attributes, as Phoenix exports them
    if "role" in item or _ENVELOPE_KEYS.isdisjoint(item):
        return item
    match item:
        case {"lc": _, "id": [*_, str(class_name)], "kwargs": dict(fields)}:
            return fields | {"type": class_name}
        case {"type": str(name), "data": {"content": _} as fields}:
            return {**fields, "type": name}
        case {"part_kind": str(name)}:
            return {"type": name} | ({"content": item.get("content")} if name == "text" else item)
        case {"toolCallId": _, "toolName": _} if "type" not in item:
            return item | {"type": "tool-call"}
    return item


def _unflatten_attributes(attributes: JsonObject) -> JsonObject:
    """Convert `message.tool_calls.0.tool_call.id` and the like to nested objects and lists."""
    root: JsonObject = {}
    for path, value in attributes.items():
        if path in _WRAPPER_KEYS and isinstance(value, dict):
            root |= value
            continue
        *parents, name = path.split(".")
        node = root
        for key in parents:
            if key not in _WRAPPER_KEYS:
                if not isinstance(node.get(key), dict):
                    node[key] = {}
                node = node[key]
        node[name] = value
    for name in ("tool_calls", "contents"):
        if isinstance(items := root.get(name), dict):
            root[name] = [items[index] for index in sorted(items, key=lambda index: (len(index), index))]
        elif isinstance(items, list):
            root[name] = [_unflatten_attributes(item) for item in list_objects(items)]
    return root


def _read_fields(role: Role, item: JsonObject) -> list[Message]:
    content = item.get("content") or item.get("parts") or item.get("contents")
    if isinstance(content, str) and content.startswith('[{"'):
        content = _parse_serialized_parts(content)
    if role == "tool" or (role == "user" and item.get("tool_call_id")):
        nested = read_parts("tool", content) if isinstance(content, list) else []
        if "contents" in item:
            item = item | {"content": content}
        return nested if len(nested) > 1 or "parts" in item else [read_tool_result(item)]
    messages = read_parts(role, content)
    if role == "assistant":
        _add_assistant_fields(messages, item)
    return messages


def _parse_serialized_parts(content: str) -> Any:
    """Instrumentation libraries write a list of parts as JSON text. Any other JSON is the message's text."""
    parts = list_objects(parse_json_string(content))
    is_part_list = any(
        (part.get("type") == "text" and "text" in part)
        or str(part.get("type")) in ("tool_use", "tool_result")
        or part.keys() in ({"text"}, {"toolUse"}, {"toolResult"})
        for part in parts
    )
    return parts if is_part_list else content


def _add_assistant_fields(messages: list[Message], item: JsonObject) -> None:
    message = messages[-1]
    extra_fields = item.get("additional_kwargs")
    if isinstance(extra_fields, dict):
        item = extra_fields | {name: value for name, value in item.items() if value}
    calls = list_objects(parse_json_string(item.get("tool_calls")))
    if not calls and isinstance(function := item.get("function_call"), dict):
        calls = [function]
    if calls:  # LangChain also keeps a provider's call parts in `content`.
        message.tool_calls = tuple(map(read_tool_call, calls))
    if reasoning := get_first_string(item, "reasoning_content", "reasoning"):
        messages[0].reasoning = reasoning
    if not message.content:
        audio = item.get("audio")
        transcript = (get_first_string(audio, "transcript") or "[audio]") if isinstance(audio, dict) else ""
        message.content = get_first_string(item, "refusal") or transcript


def _read_untagged_parts(parts: list[Any]) -> list[Message] | None:
    """Read Pydantic AI's message, whose parts have the roles, or Gemini's, whose role defaults to user."""
    objects = list_objects(parts)
    if objects and all("part_kind" in part for part in objects):
        return [message for part in objects for message in read_message(part) or ()]
    return read_parts("user", parts) if any(isinstance(part.get("text"), str) for part in objects) else None
