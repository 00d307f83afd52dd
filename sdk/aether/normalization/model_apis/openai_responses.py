"""OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from aether.normalization.model_apis.base import (
    EventKind,
    JsonObject,
    ModelResponse,
    ToolCall,
    ToolResult,
    create_tool_result,
    list_objects,
    parse_arguments,
    read_error,
)
from aether.normalization.token_usage import read_openai_usage

STEP_NAME = "responses"
_CLIENT_CALL_TYPES = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
    "mcp_approval_request",
)
_HOSTED_CALL_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
_ARGUMENT_FIELDS = ("actions", "queries", "code")
_END_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


def read_response(body: JsonObject) -> ModelResponse:
    items = list_objects(body.get("output"))
    status = body.get("status")
    is_pending = status in ("queued", "in_progress")
    step_fields = {
        "model": body.get("model"),
        "output_payload": items or None,
        "finish_reason": (body.get("incomplete_details") or {}).get("reason")
        or (None if is_pending else status),
        "service_tier": body.get("service_tier"),
        **read_openai_usage(body.get("usage")),
    }
    # A hosted shell's call is followed by its output in the same response.
    results = {result.call_id: result for result in _read_result_items(items)}
    tool_calls, hosted_calls = [], []
    for item in items:
        if item.get("type") in _HOSTED_CALL_TYPES:
            call = read_tool_call(item)
            output = item.get("error") or item.get("output") or item.get("outputs") or item.get("results")
            has_failed = bool(item.get("error")) or item.get("status") == "failed"
            hosted_calls.append((call, create_tool_result(call.call_id, output, has_failed)))
        elif item.get("type") in _CLIENT_CALL_TYPES:
            call = read_tool_call(item)
            if call.call_id in results:
                hosted_calls.append((call, results[call.call_id]))
            else:
                tool_calls.append(call)
    pending_id = str(body.get("id")) if is_pending and body.get("background") else None
    return ModelResponse(step_fields, tool_calls, hosted_calls, read_error(body), pending_id=pending_id)


def read_tool_call(item: JsonObject) -> ToolCall:
    """A built-in tool has no `name`, and is named after its item type: `shell`, `web_search`."""
    arguments = (
        item.get("arguments")
        or item.get("input")
        or item.get("action")
        or item.get("operation")
        or {name: item[name] for name in _ARGUMENT_FIELDS if item.get(name)}
    )
    name = item.get("name") or item["type"].removesuffix("_call")
    return ToolCall(str(item.get("call_id") or item.get("id") or ""), str(name), parse_arguments(arguments))


def read_tool_results(request: JsonObject) -> Iterator[ToolResult]:
    return _read_result_items(list_objects(request.get("input"))[::-1])


def _read_result_items(items: list[JsonObject]) -> Iterator[ToolResult]:
    return (
        create_tool_result(
            item.get("call_id") or item.get("id"), item.get("output"), item.get("status") == "failed"
        )
        for item in items
        if str(item.get("type")).endswith("_call_output")
    )


def create_accumulator() -> _EventAccumulator:
    return _EventAccumulator()


class _EventAccumulator:
    """The last event repeats the whole response. The others are read for a stream that ends early."""

    def __init__(self) -> None:
        self._body: JsonObject = {}
        self._items: dict[Any, JsonObject] = {}

    def add_event(self, event: JsonObject) -> EventKind:
        event_type, index = str(event.get("type")), event.get("output_index")
        if event_type == "error" or event.get("error"):
            self._body["error"] = event.get("error") or event
            return EventKind.ERROR
        if isinstance(response := event.get("response"), dict):
            self._body = response
            return EventKind.END if event_type in _END_EVENT_TYPES else EventKind.METADATA
        if isinstance(item := event.get("item"), dict):
            self._items[index] = item
            return EventKind.TOOL_CALL if item.get("type") in _CLIENT_CALL_TYPES else EventKind.METADATA
        if not isinstance(delta := event.get("delta"), str):
            return EventKind.METADATA
        if event_type == "response.output_text.delta":
            item = self._items.setdefault(index, {"type": "message", "role": "assistant"})
            parts = item["content"] = item.get("content") or [{"type": "output_text"}]
            parts[-1]["text"] = parts[-1].get("text", "") + delta
        elif event_type == "response.function_call_arguments.delta" and index in self._items:
            self._items[index]["arguments"] = (self._items[index].get("arguments") or "") + delta
        return EventKind.CONTENT

    def build_body(self) -> JsonObject:
        return self._body | {"output": self._body.get("output") or list(self._items.values())}
