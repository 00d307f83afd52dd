"""Marks the tool calls of a transcript whose arguments came from the prose of a tool's result."""

from collections.abc import Sequence

from markupsafe import escape

from aether.normalization.messages import Message, ToolCall
from aether.normalization.provenance import trace_transcript
from aether.normalization.provenance.tracing import describe_argument_source
from aether.wire.history import RunDetail
from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components.markup import build_link, build_tag
from aether_dashboard.components.payloads import format_value
from aether_dashboard.components.transcript import TurnKey
from aether_dashboard.components.transcript_annotations import Annotations

_MIN_VALUE_LENGTH = 3


def _convert_message(message: TranscriptMessage) -> Message:
    calls = tuple(ToolCall(call.name, call.arguments, call.id, call.step_id) for call in message.tool_calls)
    fields = message.model_dump(include={"role", "content", "tool_call_id", "tool_name", "step_id", "run_id"})
    return Message(**fields, tool_calls=calls)


def mark_argument_sources(
    annotations: Annotations, messages: Sequence[TranscriptMessage], details: Sequence[RunDetail]
) -> None:
    """`annotations` must have the links and findings. A step of a run in `details` is named by its number."""
    step_numbers = {
        (detail.attempt_id or detail.run.run_id, step.step_id): number
        for detail in details
        for number, step in enumerate(detail.run.steps, 1)
    }
    step_urls = {
        (message.run_id, message.step_id): annotations[TurnKey(index)].step_url
        for index, message in enumerate(messages)
        if message.role == "tool"
    }
    for traced in trace_transcript(list(map(_convert_message, messages))):
        source = traced.source
        if not source or source.kind != "text" or len(str(traced.value)) < _MIN_VALUE_LENGTH:
            continue
        step_key = (source.run_id or "", source.step_id)
        text = describe_argument_source(traced.path, traced.value, source.tool, step_numbers.get(step_key))
        notes = annotations[TurnKey(traced.message_index, traced.call_index)].notes
        if any(escape(format_value(text)) in note for note in notes):
            continue  # A finding already has this sentence.
        url = step_urls.get(step_key)
        content = build_tag("span", format_value(f"{text}. "), url and build_link("Go to source", url))
        notes.append(build_tag("div.turn-note.muted", content))
