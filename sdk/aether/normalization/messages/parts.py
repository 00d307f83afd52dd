"""Reads the parts of a message's content: text, media, reasoning, tool calls and tool results."""

from typing import Any

from aether.normalization.messages.model import Message, Role, ToolCall, format_value
from aether.normalization.model_apis import openai_responses
from aether.normalization.model_apis.base import JsonObject, create_tool_result, list_objects
from aether.normalization.spans.attributes import parse_json_string

_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"})
_REASONING_TYPES = frozenset({"thinking", "reasoning", "redacted_thinking"})
_CALL_TYPES = frozenset(
    {"tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "tool-call", "builtin-tool-call"}
)
_RESULT_TYPES = frozenset(
    {"tool_call_response", "tool-result", "tool-return", "builtin-tool-return", "function_call_result"}
)
_RESULT_SUFFIXES = ("tool_result", "_call_output")
_CALL_KEYS = ("function_call", "functionCall", "toolUse")
_RESULT_KEYS = ("function_response", "functionResponse", "toolResult")
_MEDIA_KEYS = ("inline_data", "inlineData", "file_data", "fileData")
_MEDIA_KINDS = ("image", "audio", "video", "document", "file")
_MEDIA_TYPES = ("blob", "uri", "binary", "media")


def get_first_value(item: JsonObject, *keys: str) -> Any:
    """Return the value of the first of `keys` that is not None."""
    for key in keys:
        if (value := item.get(key)) is not None:
            return value
    return None


def get_first_string(item: JsonObject, *keys: str) -> str | None:
    for key in keys:
        if key in item and isinstance(value := item[key], (str, int)) and value != "":
            return str(value)
    return None


def is_tool_part(part_type: str) -> bool:
    return (
        part_type in _CALL_TYPES
        or part_type in _RESULT_TYPES
        or part_type.endswith(("_call", *_RESULT_SUFFIXES))
    )


def read_tool_call(call: JsonObject) -> ToolCall:
    if isinstance(nested := call.get("tool_call"), dict):  # OpenInference
        call = nested
    function = call.get("function") or call.get("custom")
    fields = function if isinstance(function, dict) else call
    arguments = parse_json_string(get_first_value(fields, "arguments", "args", "input"))
    return ToolCall(
        get_first_string(fields, "name", "toolName", "tool_name") or "",
        {} if arguments in (None, "") else arguments,
        get_first_string(call, "call_id", "callId", "tool_call_id", "toolCallId", "toolUseId", "id"),
    )


def read_tool_result(result: JsonObject) -> Message:
    output = get_first_value(result, "content", "output", "response", "result")
    is_flagged = result.get("is_error") is True or result.get("status") in ("error", "failed")
    if "toolCallId" in result and isinstance(output, dict) and "value" in output:  # Vercel's typed output
        is_flagged, output = str(output.get("type")).startswith("error"), output["value"]
    content = format_tool_output(output)
    id_keys = ("tool_call_id", "tool_use_id", "call_id", "callId", "toolCallId", "toolUseId", "id")
    return Message(
        "tool",
        content,
        tool_call_id=get_first_string(result, *id_keys),
        tool_name=get_first_string(result, "name", "tool_name", "toolName"),
        is_error=is_flagged or create_tool_result(None, content).error is not None,
    )


def format_tool_output(output: Any) -> str:
    """Return the text of a list of content parts, and any other output as JSON text."""
    if isinstance(output, list) and output and len(parts := list_objects(output)) == len(output):
        texts = [_read_output_part(part) for part in parts]
        if None not in texts:
            return "\n".join(filter(None, texts))
    return format_value(output)


def _read_output_part(part: JsonObject) -> str | None:
    """Return None for a record that is data, even if it has a `text` or a `type` field."""
    if part.keys() == {"text"} or (part.get("type") in ("text", "input_text") and "text" in part):
        return format_value(part["text"])
    has_media = not {"source", "data", "image_url", "file_data"}.isdisjoint(part)
    return _get_media_marker(part) if has_media else None


def read_parts(role: Role, content: Any) -> list[Message]:
    """Return the messages in `content`. Each tool result is its own message, whatever `role` is."""
    if isinstance(content, str) or content is None:
        return [Message(role, content or "")]
    messages = [Message(role)]
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and (result := _find_tool_result(part)) is not None:
            messages += (read_tool_result(result), Message("user" if role == "tool" else role))
        else:
            _add_part(messages[-1], part)
    return messages


def _find_tool_result(part: JsonObject) -> JsonObject | None:
    part_type = str(part.get("type"))
    if part_type in _RESULT_TYPES or part_type.endswith(_RESULT_SUFFIXES):
        return part
    result = get_first_value(part, *_RESULT_KEYS)
    return result if isinstance(result, dict) else None


def _add_part(message: Message, part: Any) -> None:
    if not isinstance(part, dict):
        return _append_text(message, format_value(part))
    part_type = str(part.get("type"))
    if part_type in _REASONING_TYPES or part.get("thought") is True:
        reasoning = get_first_value(part, "thinking", "reasoning", "text", "summary", "content") or ""
        text = "\n".join(item.content for item in read_parts("assistant", reasoning))
        message.reasoning = "\n".join(filter(None, (message.reasoning, text))) or None
    elif part_type in _TEXT_TYPES or ("type" not in part and isinstance(part.get("text"), str)):
        _append_text(message, format_value(get_first_value(part, "text", "content", "refusal")))
    elif part_type in _CALL_TYPES or part_type == "function_call":
        message.tool_calls += (read_tool_call(part),)
    elif part_type.endswith("_call"):
        call = openai_responses.read_tool_call(part)
        message.tool_calls += (ToolCall(call.name, call.arguments, call.call_id or None),)
    elif isinstance(function := get_first_value(part, *_CALL_KEYS), dict):
        message.tool_calls += (read_tool_call(function),)
    elif "cachePoint" not in part:
        _append_text(message, _get_media_marker(part) or format_value(part))
    return None


def _append_text(message: Message, text: str) -> None:
    if text:
        message.content = f"{message.content}\n{text}" if message.content else text


def _get_media_marker(part: JsonObject) -> str | None:
    media = get_first_value(part, *_MEDIA_KEYS)
    part_type = str(part.get("type") or part.get("kind") or next(iter(part), ""))
    if isinstance(media, dict) or part_type in _MEDIA_TYPES:
        fields = media if isinstance(media, dict) else part
        part_type = f"{get_first_value(fields, 'modality', 'mime_type', 'mimeType', 'media_type')} file"
    return next((f"[{kind}]" for kind in _MEDIA_KINDS if kind in part_type), None)
