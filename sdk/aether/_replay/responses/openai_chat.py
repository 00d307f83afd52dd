"""A recorded answer as a response of OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator

from aether._replay.responses.answer import Answer, create_id
from aether.normalization.messages.model import format_value
from aether.normalization.model_apis.base import JsonObject, list_objects

_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")


def build_body(answer: Answer) -> JsonObject:
    finish_reason = answer.get_finish_reason(*_FINISH_REASONS) or ("tool_calls" if answer.calls else "stop")
    return {
        "id": create_id("chatcmpl"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": answer.model,
        "choices": [
            {"index": index, "message": message, "finish_reason": finish_reason}
            for index, message in enumerate(_build_messages(answer))
        ],
        "usage": answer.build_openai_usage("prompt", "completion"),
    }


def list_events(body: JsonObject, request: JsonObject) -> Iterator[JsonObject | str]:
    header = body | {"object": "chat.completion.chunk", "usage": None}
    for choice in body["choices"]:
        delta = dict(choice["message"])
        calls = delta.pop("tool_calls", None) or ()
        for part in (delta, *({"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls))):
            yield header | {"choices": [{"index": choice["index"], "delta": part, "finish_reason": None}]}
        yield header | {
            "choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]
        }
    if (request.get("stream_options") or {}).get("include_usage"):
        yield header | {"choices": [], "usage": body["usage"]}
    yield "[DONE]"


def _build_messages(answer: Answer) -> list[JsonObject]:
    messages = list_objects(answer.output if isinstance(answer.output, list) else [answer.output])
    if messages and all(map(_is_native_message, messages)):
        return messages
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": format_value(call.arguments)},
        }
        for call in answer.calls
    ]
    text = answer.text or (None if calls else "")
    return [{"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})]


def _is_native_message(message: JsonObject) -> bool:
    return (
        message.get("role") == "assistant"
        and message.keys().isdisjoint(("type", "parts"))
        and isinstance(message.get("content"), str | None)
        and all(
            "id" in call and ("custom" in call or isinstance(call.get("function", {}).get("arguments"), str))
            for call in list_objects(message.get("tool_calls"))
        )
    )
