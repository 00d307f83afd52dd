"""A conversation as one block of HTML. Callers add links, findings and other marks as annotations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from markupsafe import Markup

from aether.wire.transcript import TranscriptMessage, TranscriptToolCall
from aether_dashboard.components.formatting import truncate_text
from aether_dashboard.components.highlighting import Highlighter, get_search_query, render_match_bar
from aether_dashboard.components.markup import build_badge, build_empty_state, build_tag, render_html
from aether_dashboard.components.payloads import MAX_CHARACTERS, format_preview, format_value, parse_container
from aether_dashboard.page_context import PageContext

SPEAKER_LABELS = {"user": "User", "assistant": "Agent"}


class TurnKey(NamedTuple):
    """Identifies a message of a transcript or, with `call_index`, one of its tool calls."""

    message_index: int
    call_index: int | None = None


@dataclass
class Annotation:
    step_url: str | None = None
    badges: list[Markup | None] = field(default_factory=list)
    """Shown beside the speaker or the tool's name."""
    notes: list[Markup] = field(default_factory=list)
    """Shown below the turn, also when it is collapsed."""
    tone: str | None = None
    """The color of the turn's border."""
    headings: list[Markup] = field(default_factory=list)
    """Shown above a message. Those of the index after the last message end the transcript."""


_NO_ANNOTATION = Annotation()


def match_tool_results(messages: Sequence[TranscriptMessage]) -> dict[TurnKey, int]:
    """Return the index of each call's result, by call id or else by name.

    A result answers the latest message with such a call, because some models reuse ids.
    """
    result_indexes = {}
    pending_calls: dict[TurnKey, TranscriptToolCall] = {}
    for index, message in enumerate(messages):
        if message.role == "tool":
            if key := next((key for key, call in pending_calls.items() if _is_result(message, call)), None):
                result_indexes[key] = index
                del pending_calls[key]
        elif message.tool_calls:
            calls = {TurnKey(index, call_index): call for call_index, call in enumerate(message.tool_calls)}
            pending_calls = calls | pending_calls
        elif message.role == "user":
            pending_calls = {}
    return result_indexes


def _is_result(message: TranscriptMessage, call: TranscriptToolCall) -> bool:
    if message.tool_call_id and call.id:
        return message.tool_call_id == call.id
    return message.tool_name in (None, call.name)


def _build_text(value: object, highlighter: Highlighter) -> Markup:
    """Show prose as it is, and JSON indented, also when a string holds it."""
    if isinstance(value, str):
        value = parse_container(value) or value
    text = format_value(value, indent=2)
    omitted_count = len(text) - MAX_CHARACTERS
    return build_tag(
        "div.text" if isinstance(value, str) else "div.text.mono",
        highlighter.mark_matches(text[:MAX_CHARACTERS]),
        omitted_count > 0 and build_tag("div.muted.small", f"… and {omitted_count:,} more characters"),
        dir="auto" if isinstance(value, str) else None,
    )


def _build_step_link(annotation: Annotation) -> Markup | None:
    return build_tag("a.step-link", "Step", href=annotation.step_url) if annotation.step_url else None


def _build_collapsed_turn(
    label: object, preview: str, body: object, annotation: Annotation, *, is_open: bool = False
) -> Markup:
    summary = build_tag(
        "summary",
        build_tag("b", label),
        annotation.badges,
        build_tag("span.truncate.grow.muted", preview),
        _build_step_link(annotation),
    )
    details = build_tag("details", summary, build_tag("div.turn-body", body), open="" if is_open else None)
    return build_tag(f"div.turn.collapsed.{annotation.tone or ''}", details, annotation.notes)


def _build_tool_turn(
    call: TranscriptToolCall | None,
    result: TranscriptMessage | None,
    annotation: Annotation,
    highlighter: Highlighter,
) -> Markup:
    """A call with its result. Either may be missing."""
    initial_match_count = highlighter.match_count
    name = call.name if call else result and result.tool_name
    label = highlighter.mark_matches(format_value(name)) if name else "Tool result"
    sections: list[tuple[str, object]] = []
    if call and call.arguments not in (None, {}, ""):
        sections.append(("Arguments", call.arguments))
    if result:
        sections.append(("Error" if result.is_error else "Result", result.content or "(empty)"))
    body = [
        build_tag("div", build_tag("h3", title), _build_text(value, highlighter)) for title, value in sections
    ]
    if not result:
        body.append(build_tag("div.muted.small", "No result was recorded."))
    if result and result.is_error and not annotation.badges:
        annotation = replace(annotation, badges=[build_badge("failed")])
    preview = format_preview(sections[0][1]) if sections else ""
    is_open = highlighter.match_count > initial_match_count
    return _build_collapsed_turn(label, preview, body, annotation, is_open=is_open)


def _build_unsearched_turn(label: str, text: str, annotation: Annotation) -> Markup:
    """Search does not cover system prompts and reasoning, so they are never highlighted."""
    preview = format_value(truncate_text(text, 200))
    return _build_collapsed_turn(label, preview, _build_text(text, Highlighter()), annotation)


def _build_spoken_turn(
    message: TranscriptMessage, annotation: Annotation, highlighter: Highlighter
) -> Markup:
    speaker = build_tag("b", SPEAKER_LABELS[message.role])
    text = _build_text(message.content, highlighter) if message.content else build_tag("i.muted", "No text")
    return build_tag(
        f"div.turn.from-{message.role}.{annotation.tone or ''}",
        build_tag("div.speaker", speaker, annotation.badges, _build_step_link(annotation)),
        text,
        annotation.notes,
    )


def _build_message_turn(
    message: TranscriptMessage, annotation: Annotation, highlighter: Highlighter
) -> Markup | None:
    if message.role == "system":
        return _build_unsearched_turn("System prompt", message.content, annotation)
    if message.role == "tool":
        return _build_tool_turn(None, message, annotation, highlighter)
    if message.content or annotation.notes or not message.tool_calls:
        return _build_spoken_turn(message, annotation, highlighter)
    return None


def build_transcript_view(
    messages: Sequence[TranscriptMessage],
    annotations: Mapping[TurnKey, Annotation] | None = None,
    highlighter: Highlighter | None = None,
) -> Markup:
    """A result is shown inside its call, with the call's annotation. The view fits any column's width."""
    annotations = defaultdict(lambda: _NO_ANNOTATION, annotations or {})
    highlighter = highlighter or Highlighter()
    result_indexes = match_tool_results(messages)
    inlined_indexes = set(result_indexes.values())
    elements: list[Markup | None] = []
    for index, message in enumerate(messages):
        annotation = annotations[TurnKey(index)]
        elements += annotation.headings
        if message.reasoning:
            elements.append(_build_unsearched_turn("Reasoning", message.reasoning, _NO_ANNOTATION))
        if index not in inlined_indexes:
            elements.append(_build_message_turn(message, annotation, highlighter))
        for call_index, call in enumerate(message.tool_calls):
            key = TurnKey(index, call_index)
            result = messages[result_indexes[key]] if key in result_indexes else None
            elements.append(_build_tool_turn(call, result, annotations[key], highlighter))
    return build_tag("div.transcript", elements, annotations[TurnKey(len(messages))].headings)


def render_transcript(
    context: PageContext, messages: Sequence[TranscriptMessage], annotations: Mapping[TurnKey, Annotation]
) -> None:
    """Render a page's only transcript, with the matches of the search query in the URL."""
    highlighter = Highlighter(get_search_query(context))
    view = build_transcript_view(messages, annotations, highlighter)
    render_match_bar(context, highlighter)
    render_html(view, not messages and build_empty_state("No messages were recorded"))
