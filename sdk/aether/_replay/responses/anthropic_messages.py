"""A recorded answer as a response of Anthropic's Messages API."""

from collections.abc import Iterator

from aether._replay.responses.answer import Answer, create_id
from aether.normalization.messages.model import format_value
from aether.normalization.model_apis.base import JsonObject

_STOP_REASONS = ("end_turn", "max_tokens", "stop_sequence", "tool_use", "pause_turn", "refusal")


def build_body(answer: Answer) -> JsonObject:
    read_count, write_count = answer.get_token_count("cached_input"), answer.get_token_count("cache_write")
    return {
        "id": create_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": _build_blocks(answer),
        "stop_reason": answer.get_finish_reason(*_STOP_REASONS)
        or ("tool_use" if answer.calls else "end_turn"),
        "usage": {
            "input_tokens": max(answer.get_token_count("input") - read_count - write_count, 0),
            "output_tokens": answer.get_token_count("output"),
            "cache_read_input_tokens": read_count,
            "cache_creation_input_tokens": write_count,
        },
    }


def list_events(body: JsonObject, request: JsonObject) -> Iterator[JsonObject | str]:
    yield {"type": "message_start", "message": body | {"content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        empty_fields, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": body["usage"]}
    yield {"type": "message_stop"}


def _split_block(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    """Return the fields that are empty when `block` starts, and the deltas that fill them."""
    if block.get("type") == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": format_value(block["input"])}]
    names = [name for name in ("text", "thinking", "signature") if name in block]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


def _build_blocks(answer: Answer) -> list[JsonObject]:
    match answer.output:
        case {"role": "assistant", "content": list(blocks), **other_fields} if not other_fields:
            return blocks
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in answer.calls
    ]
    return [{"type": "text", "text": answer.text}, *calls] if answer.text else calls
