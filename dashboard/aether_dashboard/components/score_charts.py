"""A chart of each score over time: the mean of its numbers, or the share of each of its labels."""

from collections import Counter
from itertools import batched

import streamlit as st

from aether.wire.monitors import ScoreTimeline
from aether.wire.workflows import TimelineGrain
from aether_dashboard.components import charts
from aether_dashboard.components.formatting import (
    format_bucket,
    format_count,
    format_number,
    format_percent,
    truncate_text,
)
from aether_dashboard.components.markup import build_heading, render_html

CHARTS_PER_ROW = 3
LABEL_COLORS = (charts.ACCENT, charts.WARNING, charts.SUCCESS, charts.DANGER, charts.MUTED)
OTHER_LABELS = "(other labels)"


def compute_mean_rows(timeline: ScoreTimeline, grain: TimelineGrain) -> list[dict[str, object]]:
    return [
        {
            "time": point.period.isoformat(),
            "y": point.mean,
            "When": format_bucket(point.period, grain),
            "Value": format_number(point.mean),
            "Scores": point.count,
        }
        for point in timeline.points
        if point.label is None
    ]


def compute_share_rows(timeline: ScoreTimeline, grain: TimelineGrain) -> list[dict[str, object]]:
    """Each label's share in every period, zeros included. The rarest labels share the last color."""
    points = [
        (point.period, point.label, point.count) for point in timeline.points if point.label is not None
    ]
    label_counts: Counter[str] = Counter()
    for _, label, count in points:
        label_counts[label] += count
    labels = [label for label, _ in label_counts.most_common()]
    if len(labels) > len(LABEL_COLORS):
        labels[len(LABEL_COLORS) - 1 :] = [OTHER_LABELS]
    counts_by_period = {period: Counter[str]() for period, _, _ in points}
    for period, label, count in points:
        counts_by_period[period][label if label in labels else OTHER_LABELS] += count
    return [
        {
            "time": period.isoformat(),
            "y": counts[label] / counts.total(),
            "Label": label,
            "When": format_bucket(period, grain),
            "Value": format_percent(counts[label] / counts.total()),
            "Scores": counts[label],
        }
        for period, counts in counts_by_period.items()
        for label in labels
    ]


def _render_score_chart(name: str, rows: list[dict[str, object]]) -> None:
    labels = list(dict.fromkeys(str(row["Label"]) for row in rows if "Label" in row))
    score_count = format_count(sum(int(str(row["Scores"])) for row in rows), "score")
    render_html(build_heading(truncate_text(name, 40), f"{'shares' if labels else 'mean'} of {score_count}"))
    encoding: dict[str, object] = {
        "x": charts.build_time_encoding("time"),
        "y": charts.build_quantity_encoding("y", ".0%" if labels else ",~r"),
        "color": {"value": charts.ACCENT},
        "tooltip": charts.build_tooltip_encoding("When", *["Label"][: len(labels)], "Value", "Scores"),
    }
    if labels:
        encoding["color"] = charts.build_color_encoding(
            "Label", dict(zip(labels, LABEL_COLORS, strict=False))
        )
    mark = {"type": "line", "strokeWidth": 1.5, "point": {"size": 16 if len(rows) <= 50 else 4}}
    charts.render_chart([charts.build_layer(rows, mark, **encoding)], height=160 if labels else 130)


def render_score_charts(timelines: list[ScoreTimeline], grain: TimelineGrain) -> None:
    series = [
        (timeline.name, rows)
        for timeline in timelines
        for rows in (compute_mean_rows(timeline, grain), compute_share_rows(timeline, grain))
        if rows
    ]
    for row_series in batched(series, CHARTS_PER_ROW, strict=False):
        for column, (name, rows) in zip(st.columns(CHARTS_PER_ROW), row_series, strict=False):
            with column:
                _render_score_chart(name, rows)
