"""Anthropic's Messages API."""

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
from aether.normalization.token_usage import read_anthropic_usage, read_service_tier

STEP_NAME = "messages"
_HOSTED_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
_TEXT_FIELDS = ("text", "thinking", "signature")


def read_response(body: JsonObject) -> ModelResponse:
    blocks, usage = list_objects(body.get("content")), body.get("usage") or {}
    step_fields = {
        "model": body.get("model"),
        "output_payload": {"role": "assistant", "content": blocks},
        "finish_reason": body.get("stop_reason"),
        "service_tier": read_service_tier(body),
        **read_anthropic_usage(usage),
    }
    results = {block["tool_use_id"]: _read_result_block(block) for block in blocks if "tool_use_id" in block}
    tool_calls = [read_tool_call(block) for block in blocks if block.get("type") == "tool_use"]
    hosted_calls = [
        (call, results.get(call.call_id) or ToolResult(call.call_id, None, None))
        for call in (read_tool_call(block) for block in blocks if block.get("type") in _HOSTED_CALL_TYPES)
    ]
    return ModelResponse(step_fields, tool_calls, hosted_calls, read_error(body))


def read_tool_call(block: JsonObject) -> ToolCall:
    arguments = parse_arguments(block.get("input"))
    return ToolCall(str(block.get("id") or ""), str(block.get("name") or ""), arguments)


def read_tool_results(request: JsonObject) -> Iterator[ToolResult]:
    return (
        _read_result_block(block)
        for message in reversed(list_objects(request.get("messages")))
        for block in reversed(list_objects(message.get("content")))
        if block.get("type") == "tool_result"
    )


def _read_result_block(block: JsonObject) -> ToolResult:
    content = block.get("content")
    if isinstance(content, dict) and (error_code := content.get("error_code")):  # a server tool's failure
        return ToolResult(str(block.get("tool_use_id")), content, str(error_code))
    return create_tool_result(block.get("tool_use_id"), content, block.get("is_error") is True)


def create_accumulator() -> _EventAccumulator:
    return _EventAccumulator()


class _EventAccumulator:
    def __init__(self) -> None:
        self._body: JsonObject = {}
        self._blocks: dict[Any, JsonObject] = {}
        self._input_texts: dict[Any, str] = {}
        """The JSON text of each tool block's input so far, by block index."""

    def add_event(self, event: JsonObject) -> EventKind:
        match event.get("type"):
            case "content_block_delta":
                self._add_delta(event.get("index"), event.get("delta") or {})
                return EventKind.CONTENT
            case "content_block_start":
                block = self._blocks[event.get("index")] = event.get("content_block") or {}
                if block.get("type") == "tool_use":
                    return EventKind.TOOL_CALL
            case "message_start":
                self._body = event.get("message") or {}
                self._blocks = dict(enumerate(list_objects(self._body.get("content"))))
                if any(block.get("type") == "tool_use" for block in self._blocks.values()):
                    return EventKind.TOOL_CALL
            case "message_delta":  # Its counts are cumulative, and null where they have not changed.
                counts = {name: count for name, count in (event.get("usage") or {}).items() if count}
                self._body |= event.get("delta") or {}
                self._body["usage"] = (self._body.get("usage") or {}) | counts
            case "message_stop":
                return EventKind.END
            case "error":
                self._body["error"] = event.get("error") or "the stream reported an error"
                return EventKind.ERROR
        return EventKind.METADATA

    def build_body(self) -> JsonObject:
        blocks = [
            block | {"input": parse_arguments(text)} if (text := self._input_texts.get(index)) else block
            for index, block in self._blocks.items()
        ]
        return self._body | {"content": blocks}

    def _add_delta(self, index: Any, delta: JsonObject) -> None:
        block = self._blocks.setdefault(index, {})
        if text := delta.get("partial_json"):
            self._input_texts[index] = self._input_texts.get(index, "") + text
        elif citation := delta.get("citation"):
            block["citations"] = [*(block.get("citations") or ()), citation]
        for name in _TEXT_FIELDS:
            if text := delta.get(name):
                block[name] = (block.get(name) or "") + text
