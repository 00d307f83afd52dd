"""A run as bounded JSON data for a model to read."""

from typing import Any

from pydantic_core import to_json

from aether.normalization.messages import Message, build_transcript
from aether.normalization.messages.model import format_value
from aether.normalization.sharing.expansion import expand_run
from aether.wire.history import parse_stored_run
from aether.wire.run import Run
from aether_ingest.archive.reading import resolve_body
from aether_ingest.database import Database, Operation
from aether_ingest.operations import RunKey, WorkflowKey

_MIN_TEXT_LENGTH = 200
_MAX_CALLS_PER_MESSAGE = 10
_MAX_ERROR_LENGTH = 500


GET_ATTEMPT_CONTENT = Operation[RunKey, dict[str, Any] | None]("attempt_content")


def fetch_run(db: Database, workflow: WorkflowKey, attempt_id: str) -> Run | None:
    content = resolve_body(db, db.execute(GET_ATTEMPT_CONTENT, {**workflow, "run_id": attempt_id}))
    return None if content is None else parse_stored_run(expand_run(content))


def shorten_text(text: str, max_length: int) -> str:
    """Keep the start and the end, and say how much was omitted."""
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters omitted] {text[-half:]}"


def _serialize_message(message: Message, max_length: int) -> dict[str, Any]:
    calls = [
        {
            "name": call.name[:_MIN_TEXT_LENGTH],
            "arguments": shorten_text(format_value(call.arguments), max_length),
        }
        for call in message.tool_calls[:_MAX_CALLS_PER_MESSAGE]
    ]
    fields = {
        "role": message.role,
        "tool": (message.tool_name or "")[:_MIN_TEXT_LENGTH],
        "content": shorten_text(message.content, max_length),
        "tool_calls": calls,
        "omitted_tool_calls": len(message.tool_calls) - len(calls),
        "is_error": message.is_error,
    }
    return {name: value for name, value in fields.items() if value}


def summarize_run(run: Run, max_bytes: int) -> dict[str, Any]:
    """To fit `max_bytes`, shorten the longest texts first, and then omit messages from the middle."""
    transcript = build_transcript(run)
    max_length = max_bytes
    while True:
        messages = [_serialize_message(message, max_length) for message in transcript]
        if len(to_json(messages)) <= max_bytes or max_length <= _MIN_TEXT_LENGTH:
            break
        max_length = max(_MIN_TEXT_LENGTH, min(max_length * 2 // 3, 4 * max_bytes // len(messages) + 2_000))
    all_messages, kept_count = messages, len(messages) // 2
    while len(to_json(messages)) > max_bytes:
        kept_count = kept_count * 3 // 4
        marker = {"omitted_messages": len(all_messages) - 2 * kept_count}
        messages = [*all_messages[:kept_count], marker, *all_messages[len(all_messages) - kept_count :]]
    error = {"error": shorten_text(run.error, _MAX_ERROR_LENGTH)} if run.error else {}
    return {"status": run.status, **error, "transcript": messages}
