"""Two transcripts side by side, from their first difference."""

from collections.abc import Sequence
from dataclasses import asdict

from markupsafe import Markup

from aether.normalization.messages import TranscriptBuilder
from aether.wire.datasets import Recording
from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components.formatting import format_count
from aether_dashboard.components.markup import build_badge, build_collapsible, build_tag
from aether_dashboard.components.payloads import parse_container
from aether_dashboard.components.transcript import (
    Annotation,
    TurnKey,
    build_transcript_view,
    match_tool_results,
)

type Messages = Sequence[TranscriptMessage]


def list_recorded_messages(recording: Recording | None) -> list[TranscriptMessage]:
    builder = TranscriptBuilder()
    for run in recording.expand_runs() if recording else ():
        builder.add_run(run)
    return [TranscriptMessage.model_validate(asdict(message)) for message in builder.messages]


def _get_message_key(message: TranscriptMessage) -> object:
    """Ids differ between any two runs, and JSON may differ in its spacing."""
    calls = [(call.name, call.arguments or None) for call in message.tool_calls]
    return message.role, parse_container(message.content) or message.content.strip(), calls, message.is_error


def find_first_difference(left: Messages, right: Messages) -> int:
    """Return the length of the common prefix, which never separates a tool call from its result."""
    pairs = enumerate(zip(left, right, strict=False))
    length = next(
        (index for index, (a, b) in pairs if _get_message_key(a) != _get_message_key(b)),
        min(len(left), len(right)),
    )
    call_indexes = [
        key.message_index
        for messages in (left, right)
        for key, result_index in match_tool_results(messages).items()
        if result_index >= length
    ]
    return min([length, *call_indexes])


def _split_system_prompts(messages: Messages) -> tuple[Messages, Messages]:
    return (
        [message for message in messages if message.role == "system"],
        [message for message in messages if message.role != "system"],
    )


def _locate_difference(messages: Messages, others: Messages) -> TurnKey:
    """Return the first message's text if it differs, or else its first call that `others` lacks."""
    if not messages or not messages[0].tool_calls:
        return TurnKey(0)
    if messages[0].content and (not others or messages[0].content.strip() != others[0].content.strip()):
        return TurnKey(0)
    calls, other_calls = _list_call_keys(messages), _list_call_keys(others)
    return TurnKey(0, next((index for index, call in enumerate(calls) if call not in other_calls), 0))


def _list_call_keys(messages: Messages) -> list[object]:
    """Return each call of the first message, with its result."""
    results = {key: _get_message_key(messages[index]) for key, index in match_tool_results(messages).items()}
    calls = messages[0].tool_calls if messages else []
    return [(call.name, call.arguments, results.get(TurnKey(0, index))) for index, call in enumerate(calls)]


def _build_column(label: str, messages: Messages, others: Messages) -> Markup:
    mark = Annotation(badges=[build_badge("first difference", "warning")], tone="warning")
    view = build_transcript_view(messages, {_locate_difference(messages, others): mark})
    return build_tag(
        "div", build_tag("h3", label), view if messages else build_tag("p.muted", "No further messages.")
    )


def build_transcript_diff(labels: tuple[str, str], left: Messages, right: Messages) -> list[Markup]:
    """System prompts are compared apart: a changed prompt would otherwise always be the first difference."""
    (left_prompts, left), (right_prompts, right) = map(_split_system_prompts, (left, right))
    sections = []
    if [*map(_get_message_key, left_prompts)] != [*map(_get_message_key, right_prompts)]:
        columns = [
            build_tag("div", build_tag("h3", label), build_transcript_view(prompts))
            for label, prompts in zip(labels, (left_prompts, right_prompts), strict=True)
        ]
        sections.append(
            build_collapsible("The system prompts differ", build_tag("div.side-by-side", columns))
        )
    length = find_first_difference(left, right)
    if length == len(left) == len(right):
        return [*sections, build_tag("p.muted", "Both have the same messages."), build_transcript_view(right)]
    if length:
        summary = f"{format_count(length, 'identical message')} before the first difference"
        sections.append(build_collapsible(summary, build_transcript_view(left[:length])))
    left, right = left[length:], right[length:]
    columns = [_build_column(labels[0], left, right), _build_column(labels[1], right, left)]
    return [*sections, build_tag("div.side-by-side", columns)]
