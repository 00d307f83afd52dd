"""Chat logs: each document has `messages` in the OpenAI or Anthropic format, and becomes one run.

The run is in the shared form, so its size is linear in the conversation although each model step has the
whole history as its input.
"""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from aether.normalization.messages import Message, ToolCall
from aether.normalization.messages.formats import read_message
from aether.normalization.model_apis.base import JsonObject
from aether.normalization.sharing.references import VALUES, format_ranges
from aether.normalization.spans.attributes import parse_json_string
from aether.normalization.token_usage import read_anthropic_usage, read_openai_usage
from aether.wire.run import Run

UNDATED_TAG = "undated-import"
"""Marks a run whose `started_at` is not from its log."""
_STRICT_FIELDS = ("tenant_id", "workflow_id", "run_id", "started_at")
"""An invalid value of one of these rejects the run. That of another run field becomes metadata."""
_DERIVED_FIELDS = ("steps", "input_payload", "output_payload")
_CONSUMED_KEYS = ("messages", "system", "tools", "usage", "model")
_FIELD_ALIASES = {
    "timestamp": "started_at",
    "created_at": "started_at",
    "created": "started_at",
    "conversation_id": "session_id",
    "thread_id": "session_id",
    "user": "user_id",
}
_VALID_RUN = {"tenant_id": "t", "workflow_id": "w", "run_id": "r", "started_at": "2000-01-01T00:00:00Z"}


def to_runs(documents: list[Any], tenant_id: str | None) -> list[Any]:
    return [convert_chat(document) for document in documents]


def convert_chat(document: Any) -> JsonObject:
    """Return the run of one conversation. Its default `run_id` is a hash of `document`. Raises ValueError."""
    items = _get_message_items(document)
    parsed_items = [_parse_item(item, index) for index, item in enumerate(items)]
    if system := document.get("system"):
        items, parsed_items = [{"role": "system", "content": system}, *items], [[], *parsed_items]
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    marker = f"@shared{digest[:12]}:"
    tools = document.get("tools")

    def refer_to_values(start: int, end: int) -> list[str]:
        return [marker + VALUES + format_ranges([(start, end - 1)])] if start < end else []

    steps: list[JsonObject] = []
    open_calls: list[tuple[ToolCall, JsonObject]] = []
    last_reply_index = 0
    for index, (item, messages) in enumerate(zip(items, parsed_items, strict=True)):
        if any(message.role == "assistant" for message in messages):
            last_reply_index = index
            request: JsonObject = {"messages": refer_to_values(0, index)}
            if tools:
                request["tools"] = refer_to_values(len(items), len(items) + 1)[0]
            payloads = {"input_payload": request, "output_payload": refer_to_values(index, index + 1)[0]}
            steps.append(_build_model_step(item, document) | payloads)
        for message in messages:
            _add_tool_steps(message, steps, open_calls)
    model_steps = [step for step in steps if step["kind"] == "llm"]
    if model_steps and not any("input_tokens" in step for step in model_steps):
        model_steps[-1] |= _read_usage(document.get("usage"))

    texts = [message for messages in parsed_items for message in messages if message.content]
    opening = next((message.content for message in texts if message.role == "user"), "")
    answer = next((message.content for message in reversed(texts) if message.role == "assistant"), "")
    run = {"run_id": f"chat-{digest[:20]}", **_read_run_fields(document)}
    if "started_at" not in run:
        run |= {"started_at": datetime.now(UTC).isoformat(), "tags": [*run.get("tags", ()), UNDATED_TAG]}
    return run | {
        "input_payload": {"text": opening},
        # No model step has the messages after the last reply.
        "output_payload": {"text": answer, "messages": refer_to_values(last_reply_index, len(items))},
        "steps": {"marker": marker, "values": [*items, tools] if tools else items, "items": steps},
    }


def _get_message_items(document: Any) -> list[Any]:
    if not isinstance(document, dict) or "messages" not in document:
        raise ValueError("messages: Field required; expected a list of OpenAI or Anthropic messages")
    items = parse_json_string(document["messages"])  # a database or spreadsheet export has JSON text
    if not isinstance(items, list) or not items:
        raise ValueError("messages: expected a list of at least one message")
    return items


def _parse_item(item: Any, index: int) -> list[Message]:
    if (messages := read_message(item)) is None:
        raise ValueError(
            f"messages[{index}]: expected an object with content and the role system, developer, user,"
            " assistant or tool"
        )
    return messages


def _build_model_step(item: Any, document: JsonObject) -> JsonObject:
    fields = item if isinstance(item, dict) else {}
    step = {
        "name": "chat",
        "kind": "llm",
        "model": fields.get("model") or document.get("model"),
        "finish_reason": fields.get("finish_reason") or fields.get("stop_reason"),
    }
    return {name: value for name, value in step.items() if value} | _read_usage(fields.get("usage"))


def _read_usage(usage: Any) -> dict[str, int]:
    is_anthropic = isinstance(usage, dict) and any(name.startswith("cache_") for name in usage)
    if is_anthropic and "prompt_tokens" not in usage:
        return read_anthropic_usage(usage)
    return read_openai_usage(usage)


def _add_tool_steps(
    message: Message, steps: list[JsonObject], open_calls: list[tuple[ToolCall, JsonObject]]
) -> None:
    """Add a step for each call in `message`, or complete the step of the call that it answers."""
    if message.role == "assistant" and message.content:
        open_calls.clear()
    for call in message.tool_calls:
        name = call.name or "tool"
        step = {
            "name": name,
            "kind": "tool",
            "status": "cancelled",  # until the log has its result
            "tool_name": name,
            "selected_action": name,
            "function_calls": [{"function_name": name, "arguments": call.arguments}],
        }
        steps.append(step)
        open_calls.append((call, step))
    if message.role != "tool":
        return
    matches = [entry for entry in open_calls if entry[0].id and entry[0].id == message.tool_call_id] or [
        entry for entry in open_calls if message.tool_name in (None, entry[0].name)
    ]
    if matches:
        open_calls.remove(matches[0])
        outcome = (
            {"status": "failed", "error": message.content} if message.is_error else {"status": "success"}
        )
        matches[0][1].update(outcome, output_payload=message.content)


def _read_run_fields(document: JsonObject) -> JsonObject:
    """Return the keys of `document` that are run fields, with the others in `metadata`."""
    fields: JsonObject = {}
    metadata: JsonObject = {}
    for key, value in document.items():
        if key in _CONSUMED_KEYS or value is None or value == "":
            continue
        name = _FIELD_ALIASES.get(key, key)
        is_available = name == key or (name not in fields and document.get(name) in (None, ""))
        if key in _STRICT_FIELDS or (is_available and _is_valid_field(name, value)):
            fields[name] = value
        else:
            metadata[key] = value
    duration = metadata.get("duration_seconds")
    if isinstance(duration, int | float) and _is_valid_field("latency_ms", duration * 1000):
        fields.setdefault("latency_ms", round(duration * 1000, 3))
    return fields | {"metadata": metadata | fields.get("metadata", {})}


def _is_valid_field(name: str, value: Any) -> bool:
    if name not in Run.model_fields or name in _DERIVED_FIELDS:
        return False
    try:
        Run.model_validate(_VALID_RUN | {name: value})
    except ValidationError:
        return False
    return True
