"""A recorded answer as a response of OpenAI's Responses API."""

import time
from collections.abc import Iterator

from aether._replay.responses.answer import Answer, create_id
from aether.normalization.messages.model import format_value
from aether.normalization.model_apis.base import JsonObject, list_objects

_ITEM_TYPES = ("message", "function_call", "custom_tool_call")


def build_body(answer: Answer) -> JsonObject:
    incomplete_reason = answer.get_finish_reason("max_output_tokens", "content_filter")
    return {
        "id": create_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": answer.model,
        "status": "incomplete" if incomplete_reason else "completed",
        "incomplete_details": incomplete_reason and {"reason": incomplete_reason},
        "output": _build_items(answer),
        "usage": answer.build_openai_usage("input", "output"),
    }


def list_events(body: JsonObject, request: JsonObject) -> Iterator[JsonObject | str]:
    events: list[tuple[str, JsonObject]] = [
        ("created", {"response": body | {"status": "in_progress", "output": [], "usage": None}})
    ]
    for index, item in enumerate(body["output"]):
        ids = {"output_index": index, "item_id": item.get("id")}
        events += [(name, ids | fields) for name, fields in _list_item_events(item)]
    events.append((body["status"], {"response": body}))
    for number, (name, fields) in enumerate(events):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def _list_item_events(item: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    if item["type"] == "message":
        yield "output_item.added", {"item": item | {"content": []}}
        for index, part in enumerate(list_objects(item.get("content"))):
            position, text = {"content_index": index}, part.get("text")
            yield "content_part.added", position | {"part": part if text is None else part | {"text": ""}}
            if text is not None:
                yield "output_text.delta", position | {"delta": text, "logprobs": []}
                yield "output_text.done", position | {"text": text, "logprobs": []}
            yield "content_part.done", position | {"part": part}
    elif item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
    else:
        yield "output_item.added", {"item": item}
    yield "output_item.done", {"item": item}


def _build_items(answer: Answer) -> list[JsonObject]:
    items = list_objects(answer.output)
    if any(item.get("type") in _ITEM_TYPES or str(item.get("type")).endswith("_call") for item in items):
        return items
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    message = {"type": "message", "id": create_id("msg"), "role": "assistant", "status": "completed"}
    calls: list[JsonObject] = [
        {"type": "function_call", "id": create_id("fc"), "call_id": call.id}
        | {"name": call.name, "arguments": format_value(call.arguments)}
        for call in answer.calls
    ]
    return [{**message, "content": content}, *calls] if answer.text or not calls else calls
