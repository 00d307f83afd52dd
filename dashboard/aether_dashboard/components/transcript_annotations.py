"""Annotates a transcript with what its runs recorded: links to steps, findings and stopped calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from aether.wire.history import RunDetail
from aether.wire.run import Status
from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components.findings import build_level_badge, collect_findings
from aether_dashboard.components.markup import build_badge, build_link, build_tag
from aether_dashboard.components.payloads import format_value
from aether_dashboard.components.transcript import Annotation, TurnKey, match_tool_results

type Annotations = defaultdict[TurnKey, Annotation]

_STATUS_TONES = {Status.BLOCKED: "danger", Status.FAILED: "danger", Status.PAUSED: "warning"}
_LEVEL_TONES = {"violation": "danger", "critical": "danger", "high": "danger", "medium": "warning"}


def link_steps(
    messages: Sequence[TranscriptMessage], build_step_url: Callable[[str, str], str]
) -> Annotations:
    """Link every turn that has a step. `build_step_url` takes a run id and a step id."""
    annotations: Annotations = defaultdict(Annotation)
    for index, message in enumerate(messages):
        step_ids = {TurnKey(index): message.step_id}
        for call_index, call in enumerate(message.tool_calls):
            step_ids[TurnKey(index, call_index)] = call.step_id or message.step_id
        for key, step_id in step_ids.items():
            if step_id:
                annotations[key].step_url = build_step_url(message.run_id, step_id)
    return annotations


def _locate_steps(messages: Sequence[TranscriptMessage], run_ids: set[str | None]) -> dict[str, TurnKey]:
    """Return the turn that shows each step: the call that it executed, or else its last message."""
    calls_by_result_index = {index: key for key, index in match_tool_results(messages).items()}
    message_keys, call_keys = {}, {}
    for index, message in enumerate(messages):
        if message.run_id not in run_ids:
            continue
        key = calls_by_result_index.get(index, TurnKey(index))
        if len(message.tool_calls) == 1 or (message.tool_calls and not message.content):
            key = TurnKey(index, 0)
        message_keys[message.step_id] = key
        for call_index, call in enumerate(message.tool_calls):
            call_keys[call.step_id] = TurnKey(index, call_index)
    return {step_id: key for step_id, key in (message_keys | call_keys).items() if step_id}


def mark_findings(annotations: Annotations, messages: Sequence[TranscriptMessage], detail: RunDetail) -> None:
    """Mark the findings and unsuccessful steps of one run at their turns.

    A step without a turn of its own, such as a check, is marked at the turn of the nearest earlier step.
    """
    own_keys = _locate_steps(messages, {detail.attempt_id, detail.run.run_id})
    nearest_keys: dict[str | None, TurnKey | None] = {}
    key = min(own_keys.values(), key=lambda key: key.message_index, default=None)
    for step in detail.run.steps:
        own_key = own_keys.get(step.step_id or "")
        key = nearest_keys[step.step_id] = own_key or key
        if key and (tone := _STATUS_TONES.get(step.status)):
            annotation = annotations[key]
            annotation.tone = tone
            if own_key:
                annotation.badges.append(build_badge(step.status, tone))
            else:
                text = format_value(": ".join(filter(None, (step.name, step.error))))
                annotation.notes.append(build_tag("div.turn-note", build_badge(step.status, tone), text))
    for finding in collect_findings(detail.assessment):
        if key := nearest_keys.get(finding.step_id):
            annotation = annotations[key]
            summary = format_value(finding.summary)
            source_key = own_keys.get(finding.source_step_id or "")
            source_url = source_key and annotations[source_key].step_url
            text = build_tag("span", summary, source_url and [" ", build_link("Go to source", source_url)])
            annotation.notes.append(build_tag("div.turn-note", build_level_badge(finding), text))
            annotation.tone = annotation.tone or _LEVEL_TONES.get(finding.level)
