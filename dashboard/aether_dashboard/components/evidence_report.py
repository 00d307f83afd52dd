"""The report that compares an agent's observations with a witness's records."""

from datetime import datetime, timedelta
from typing import NamedTuple

from markupsafe import Markup

from aether.evidence import Report
from aether_dashboard.components.formatting import format_duration, format_number
from aether_dashboard.components.markup import (
    STATUS_TONES,
    Stat,
    build_badge,
    build_heading,
    build_notice,
    build_stats,
    build_table,
    build_tag,
    build_track_segment,
    build_two_line_cell,
    render_html,
)
from aether_dashboard.components.payloads import format_value, render_download_button

_SIDE_LABELS = {"observations": "agent", "witnesses": "witness"}
_SIDE_TONES = {"observations": "accent", "witnesses": "tool"}


class PositionedEvent(NamedTuple):
    """The times of a timeline entry, as offsets from the start of the timeline."""

    entry_index: int
    """The index in `Report.timeline`."""
    offset_ms: float
    interval_ms: tuple[float, float] | None
    """The earliest and latest possible offsets, or None if the source's clock is uncalibrated."""


def position_events(report: Report) -> tuple[list[PositionedEvent], float]:
    """Return the events in chronological order, and the length of the timeline in milliseconds."""
    if not (timeline := report.timeline):
        return [], 0
    origin = min(entry.earliest or entry.corrected_at or entry.timestamp for entry in timeline)

    def get_offset_ms(timestamp: datetime) -> float:
        return (timestamp - origin) / timedelta(milliseconds=1)

    events = []
    for entry_index, entry in enumerate(timeline):
        interval_ms = None
        if entry.earliest and entry.latest:
            interval_ms = get_offset_ms(entry.earliest), get_offset_ms(entry.latest)
        events.append(
            PositionedEvent(entry_index, get_offset_ms(entry.corrected_at or entry.timestamp), interval_ms)
        )
    events.sort(key=lambda event: event.offset_ms)
    return events, max(event.interval_ms[1] if event.interval_ms else event.offset_ms for event in events)


def _build_event_row(
    report: Report, event: PositionedEvent, axis_length_ms: float, conflict_kinds: set[str]
) -> tuple[object, ...]:
    entry = report.timeline[event.entry_index]
    tone = "danger" if conflict_kinds.intersection(entry.findings) else _SIDE_TONES[entry.side]
    interval_segment, uncertainty = None, "uncalibrated"
    if event.interval_ms:
        start, end = (offset_ms / axis_length_ms for offset_ms in event.interval_ms)
        interval_segment = build_track_segment(start, end - start, tone)
        uncertainty = f"± {format_duration(entry.uncertainty_ms)}"
    point_segment = build_track_segment(event.offset_ms / axis_length_ms, 0, f"{tone}.point")
    name = build_two_line_cell(entry.signal, f"{str(entry.event_id)[:8]} · {entry.outcome}")
    badges = [
        build_badge(kind.replace("_", " "), "danger" if kind in conflict_kinds else "warning")
        for kind in entry.findings
    ]
    return (
        build_badge(_SIDE_LABELS[entry.side], _SIDE_TONES[entry.side]),
        build_tag("div.name", name, title=entry.event_id),
        build_tag("div.track.interval", interval_segment, point_segment),
        build_two_line_cell(format_duration(event.offset_ms), uncertainty),
        [build_tag("div", badge) for badge in badges],
    )


def _build_timeline(report: Report) -> list[Markup]:
    events, length_ms = position_events(report)
    if not events:
        return []
    conflict_kinds: set[str] = {finding.kind for finding in report.findings if finding.conflict}
    rows = [_build_event_row(report, event, length_ms or 1, conflict_kinds) for event in events]
    columns = {
        "Source": "",
        "Event": "",
        f"Corrected time, over {format_duration(length_ms)}": "main",
        "At": "number",
        "Findings": "",
    }
    return [build_heading("Timeline", "A bar is the clock's uncertainty"), build_table(columns, rows)]


def render_evidence_report(report: Report) -> None:
    counts = {
        "Matched": report.matched,
        "Missing": report.missing,
        "Order conflicts": report.order_conflicts,
        "Observations": report.observations,
        "Witnesses": report.witnesses,
    }
    findings = [
        build_tag(
            "div.list-item.flex-row",
            build_badge("conflict", "danger") if finding.conflict else build_badge("uncertain", "warning"),
            build_tag("span.grow", finding.summary),
        )
        for finding in report.findings
    ]
    render_html(
        build_notice(build_tag("b", report.summary), STATUS_TONES[report.status]),
        build_stats(*(Stat(label, format_number(count)) for label, count in counts.items())),
        findings and build_tag("div.list-group", findings),
        _build_timeline(report),
        build_tag("p.muted.small", f"Run {report.run_id} · SHA-256 of the input: {report.input_sha256}"),
    )
    report_json = format_value(report.model_dump(mode="json"), indent=2)
    render_download_button("Download the report", report_json, "aether-observability-report.json")
