"""Encodes a recorded answer as JSON or as server-sent events."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from aether._replay.responses import anthropic_messages, openai_chat, openai_responses
from aether._replay.responses.answer import Answer
from aether.normalization.model_apis.base import JsonObject

API_BY_STEP_NAME: dict[str, Any] = {
    "chat": openai_chat,
    "responses": openai_responses,
    "messages": anthropic_messages,
}


def encode_response(api_name: str, request: JsonObject, step: Mapping[str, Any]) -> tuple[str, bytes]:
    """Return the content type and the body of the response to `request`."""
    api = API_BY_STEP_NAME[api_name]
    body = api.build_body(Answer.from_step(step, str(request.get("model"))))
    if not request.get("stream"):
        return "application/json", to_json(body)
    return "text/event-stream", b"".join(map(_encode_event, api.list_events(body, request)))


def _encode_event(event: JsonObject | str) -> bytes:
    if isinstance(event, str):
        return b"data: %b\n\n" % event.encode()
    name_line = f"event: {event['type']}\n" if "type" in event else ""
    return b"%bdata: %b\n\n" % (name_line.encode(), to_json(event))
