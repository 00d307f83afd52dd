"""OpenAI's Chat Completions API, which most compatible servers implement."""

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

STEP_NAME = "chat"
_RESPONSE_FIELDS = ("model", "usage", "service_tier", "error")
_TEXT_FIELDS = frozenset(
    ("content", "refusal", "reasoning", "reasoning_content", "arguments", "input", "transcript")
)
"""Their deltas are concatenated. For another field, the latest delta is the value."""


def read_response(body: JsonObject) -> ModelResponse:
    choices = list_objects(body.get("choices"))
    messages = list_objects([choice.get("message") for choice in choices])
    step_fields = {
        "model": body.get("model"),
        "output_payload": messages[0] if len(messages) == 1 else messages or None,
        "finish_reason": choices[0].get("finish_reason") if choices else None,
        "service_tier": body.get("service_tier"),
        **read_openai_usage(body.get("usage")),
    }
    tool_calls, alternative_calls = _merge_choice_calls(messages)
    return ModelResponse(step_fields, tool_calls, error=read_error(body), alternative_calls=alternative_calls)


def _merge_choice_calls(messages: list[JsonObject]) -> tuple[list[ToolCall], list[ToolCall]]:
    """Return the calls of all choices, and separately those that repeat a call of an earlier choice."""
    tool_calls: list[ToolCall] = []
    alternative_calls = []
    for message in messages:
        # Compared as text, since 1, 1.0 and True are equal in Python and differ to a rule.
        earlier_keys = [repr((call.name, call.arguments)) for call in tool_calls]
        for call in read_tool_calls(message):
            if earlier_keys and (key := repr((call.name, call.arguments))) in earlier_keys:
                earlier_keys.remove(key)
                alternative_calls.append(call)
            else:
                tool_calls.append(call)
    return tool_calls, alternative_calls


def read_tool_calls(message: JsonObject) -> list[ToolCall]:
    """A deprecated `function_call` has no id, so its name identifies it."""
    calls = []
    for call in list_objects(message.get("tool_calls")):
        function = call.get("function") or call.get("custom") or {}
        arguments = parse_arguments(function.get("arguments", function.get("input")))
        calls.append(ToolCall(str(call.get("id") or ""), str(function.get("name") or ""), arguments))
    if function := message.get("function_call"):
        name = str(function.get("name") or "")
        calls.append(ToolCall(name, name, parse_arguments(function.get("arguments"))))
    return calls


def read_tool_results(request: JsonObject) -> Iterator[ToolResult]:
    return (
        create_tool_result(
            message.get("tool_call_id" if message["role"] == "tool" else "name"),
            message.get("content"),
            message.get("is_error") is True or message.get("status") == "error",
        )
        for message in reversed(list_objects(request.get("messages")))
        if message.get("role") in ("tool", "function")
    )


def create_accumulator() -> _ChunkAccumulator:
    return _ChunkAccumulator()


class _ChunkAccumulator:
    def __init__(self) -> None:
        self._body: JsonObject = {}
        self._choices: dict[Any, JsonObject] = {}
        self._tool_calls: dict[tuple[Any, Any], JsonObject] = {}
        """The latest call of each choice index and call index."""

    def add_event(self, event: JsonObject) -> EventKind:
        for name in _RESPONSE_FIELDS:
            if value := event.get(name):
                self._body[name] = value
        kind = EventKind.METADATA
        for chunk_choice in list_objects(event.get("choices")):
            choice_index = chunk_choice.get("index") or 0
            choice = self._choices.setdefault(
                choice_index, {"message": {"role": "assistant", "content": None}}
            )
            if finish_reason := chunk_choice.get("finish_reason"):
                choice["finish_reason"] = finish_reason
                if kind is EventKind.METADATA:
                    kind = EventKind.FINISH_REASON
            delta = chunk_choice.get("delta") or {}
            if _merge_delta(choice["message"], delta) and kind is not EventKind.TOOL_CALL:
                kind = EventKind.CONTENT
            if delta.get("tool_calls") or delta.get("function_call"):
                kind = EventKind.TOOL_CALL
                for call_delta in list_objects(delta.get("tool_calls")):
                    _merge_delta(self._select_call(choice_index, call_delta), call_delta)
        return EventKind.ERROR if event.get("error") else kind

    def build_body(self) -> JsonObject:
        return self._body | {"choices": list(self._choices.values())}

    def _select_call(self, choice_index: Any, call_delta: JsonObject) -> JsonObject:
        """Some servers give every call one index or none, so a new id with a name also starts a call."""
        key = (choice_index, call_delta.get("index"))
        call = self._tool_calls.get(key)
        has_name = bool((call_delta.get("function") or {}).get("name"))
        if call is None or (has_name and _starts_another_call(call, call_delta)):
            call = self._tool_calls[key] = {}
            self._choices[choice_index]["message"].setdefault("tool_calls", []).append(call)
        return call


def _starts_another_call(call: JsonObject, call_delta: JsonObject) -> bool:
    if call.get("id") and call_delta.get("id"):
        return bool(call["id"] != call_delta["id"])
    return not call.get("id") and bool(call.get("function", {}).get("arguments"))


def _merge_delta(target: JsonObject, delta: JsonObject) -> bool:
    """Merge `delta` into `target`, and return whether it had any text."""
    has_text = False
    for name, value in delta.items():
        if not value or name in ("tool_calls", "index"):
            continue
        if isinstance(value, dict):
            nested = target.get(name)
            target[name] = nested = nested if isinstance(nested, dict) else {}
            has_text |= _merge_delta(nested, value)
        elif name in _TEXT_FIELDS and isinstance(value, str):
            previous = target.get(name)
            target[name], has_text = previous + value if isinstance(previous, str) else value, True
        elif name == "name" and target.get(name, value) != value:  # a name in several parts
            target[name] += value
        else:
            target[name] = value
    return has_text
