"""Time series charts of a workflow, with markers for shifts and for new models, prompts and datasets."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from markupsafe import Markup

from aether.wire.alerts import Alert
from aether.wire.facts import Fact
from aether.wire.workflows import Timeline, TimelineGrain, TimelinePoint
from aether_dashboard.components import charts
from aether_dashboard.components.charts import VegaSpec
from aether_dashboard.components.formatting import (
    compute_ratio,
    format_bucket,
    format_duration,
    format_number,
    format_percent,
    format_relative_time,
    format_usd,
    format_versioned_name,
)
from aether_dashboard.components.markup import build_badge, build_link, build_tag
from aether_dashboard.time_range import TimeRange
from aether_dashboard.urls import WorkflowScoped, build_run_url, build_url

MIN_AXIS_BARS = 12
RUN_KIND_COLORS = {"Usual": charts.ACCENT, "Flagged": charts.WARNING}


class Measure(NamedTuple):
    label: str
    get_value: Callable[[TimelinePoint], float | None]
    axis_format: str
    format_tooltip: Callable[[float | None], str]


SUCCESS_RATE = Measure(
    "Success rate", lambda point: compute_ratio(point.successes, point.runs), ".0%", format_percent
)
OPTIONAL_MEASURES = (
    Measure(
        "Broke a rule",
        lambda point: compute_ratio(point.warned + point.blocked, point.runs),
        ".0%",
        format_percent,
    ),
    Measure(
        "Violated, not stopped",
        lambda point: compute_ratio(point.warned + point.blocked - point.stopped, point.runs),
        ".0%",
        format_percent,
    ),
    Measure("Steps a run", lambda point: point.mean_steps, "~r", format_number),
    Measure("Latency (ms)", lambda point: point.mean_latency_ms, ",~r", format_duration),
    Measure("Tokens a run", lambda point: point.mean_tokens, ",~r", format_number),
    Measure("Cost a run", lambda point: point.mean_cost_usd, "$~r", format_usd),
)


class Marker(NamedTuple):
    timestamp: datetime
    kind: str
    """`shift`, or the dimension of a fact."""
    text: str
    url: str | None
    number: int = 0


class Bucket(NamedTuple):
    """One hour or day of the timeline, with the coordinates of its bar."""

    point: TimelinePoint
    bar_start: datetime
    bar_center: datetime
    bar_end: datetime
    grain: TimelineGrain

    @property
    def label(self) -> str:
        return format_bucket(self.point.period, self.grain)


def _compute_fact_markers(workflow: WorkflowScoped, facts: list[Fact]) -> Iterator[Marker]:
    """Yield a marker for each value that appeared later than the first value of its subject."""
    facts_by_subject = defaultdict(list)
    for fact in sorted(facts, key=lambda fact: fact.first_seen):
        facts_by_subject[fact.environment, fact.dimension, fact.subject].append(fact)
    for first_fact, *later_facts in facts_by_subject.values():
        for fact in later_facts:
            if fact.first_seen != first_fact.first_seen:
                text = f"{format_versioned_name(fact.subject, fact.value)} first appeared"
                url = fact.first_run_id and build_run_url(workflow, fact.first_run_id, step=fact.step_id)
                yield Marker(fact.first_seen, fact.dimension, text, url)


def compute_markers(
    workflow: WorkflowScoped, shifts: list[Alert], facts: list[Fact], time_range: TimeRange
) -> list[Marker]:
    """Return the markers in `time_range`, oldest first and numbered from 1."""
    markers = [
        Marker(
            shift.onset_at,
            "shift",
            shift.summary.replace("`", ""),
            build_url("alerts", workflow, alert=shift.id),
        )
        for shift in shifts
    ]
    markers += _compute_fact_markers(workflow, facts)
    markers = [marker for marker in markers if marker.timestamp in time_range]
    markers.sort(key=lambda marker: (marker.timestamp, marker.kind == "shift"))
    return [marker._replace(number=number) for number, marker in enumerate(markers, 1)]


def get_grain_duration(grain: TimelineGrain) -> timedelta:
    return timedelta(hours=1) if grain == "hour" else timedelta(days=1)


def compute_buckets(timeline: Timeline) -> list[Bucket]:
    if not (points := timeline.items):
        return []
    duration = get_grain_duration(timeline.grain)
    # The lower bound keeps a bar wider than a pixel when hourly buckets are months apart.
    half_width = max(duration * 0.44, (points[-1].period - points[0].period) / 800)
    buckets = []
    for point in points:
        center = point.period + duration / 2
        buckets.append(Bucket(point, center - half_width, center, center + half_width, timeline.grain))
    return buckets


def compute_axis_start(buckets: list[Bucket]) -> datetime:
    """Extend the axis to MIN_AXIS_BARS bar widths, so that a single bar does not fill the chart."""
    bar_width = buckets[-1].bar_end - buckets[-1].bar_start
    return min(buckets[0].bar_start, buckets[-1].bar_end - MIN_AXIS_BARS * bar_width)


def select_measures(buckets: list[Bucket]) -> list[Measure]:
    """Return the success rate, and each other measure that is non-zero in some bucket."""
    return [SUCCESS_RATE] + [
        measure for measure in OPTIONAL_MEASURES if any(measure.get_value(bucket.point) for bucket in buckets)
    ]


def _build_marker_label_layer(markers: list[Marker], buckets: list[Bucket]) -> VegaSpec:
    """Markers whose numbers would overlap share one label."""
    min_distance = (buckets[-1].bar_end - compute_axis_start(buckets)) / 25
    groups: list[list[Marker]] = []
    for marker in markers:
        if groups and marker.timestamp - groups[-1][0].timestamp < min_distance:
            groups[-1].append(marker)
        else:
            groups.append([marker])
    rows = [
        {"time": group[0].timestamp.isoformat(), "label": ", ".join(str(marker.number) for marker in group)}
        for group in groups
    ]
    mark = {"type": "text", "y": -8, "color": charts.MUTED, "fontWeight": "bold", "fontSize": 12}
    return charts.build_layer(rows, mark, x=charts.build_time_encoding("time"), text={"field": "label"})


def _build_marker_line_layer(markers: list[Marker]) -> VegaSpec:
    rows = [
        {
            "time": marker.timestamp.isoformat(),
            "Change": marker.text,
            "color": charts.DANGER if marker.kind == "shift" else charts.MUTED,
        }
        for marker in markers
    ]
    return charts.build_layer(
        rows,
        {"type": "rule", "strokeDash": [4, 3], "strokeWidth": 1.5},
        x=charts.build_time_encoding("time"),
        stroke={"field": "color", "type": "nominal", "scale": None},
        tooltip=charts.build_tooltip_encoding("Change"),
    )


def _build_run_count_layer(buckets: list[Bucket]) -> VegaSpec:
    rows = []
    for bucket in buckets:
        run_count, flagged_count = bucket.point.runs, bucket.point.flagged
        usual_count = run_count - flagged_count
        extent = {"from": bucket.bar_start.isoformat(), "to": bucket.bar_end.isoformat()}
        tooltip = {"When": bucket.label, "Runs": run_count, "Flagged": flagged_count}
        for kind, low, high in (("Usual", 0, usual_count), ("Flagged", usual_count, run_count)):
            if high > low:
                rows.append({**extent, **tooltip, "kind": kind, "low": low, "high": high})
    return charts.build_layer(
        rows,
        {"type": "rect", "opacity": 0.85},
        x=charts.build_time_encoding("from"),
        x2={"field": "to"},
        y=charts.build_quantity_encoding("high", axis={"format": ",~r", "tickCount": 3, "tickMinStep": 1}),
        y2={"field": "low"},
        color=charts.build_color_encoding("kind", RUN_KIND_COLORS),
        tooltip=charts.build_tooltip_encoding("When", "Runs", "Flagged"),
    )


def render_run_count_chart(buckets: list[Bucket], markers: list[Marker]) -> None:
    # An invisible point extends the x axis, which all layers share.
    axis_padding_layer = charts.build_layer(
        [{"time": compute_axis_start(buckets).isoformat()}],
        {"type": "point", "size": 0, "tooltip": None},
        x=charts.build_time_encoding("time"),
    )
    layers = [_build_run_count_layer(buckets), axis_padding_layer]
    if markers:
        layers += [_build_marker_line_layer(markers), _build_marker_label_layer(markers, buckets)]
    charts.render_chart(layers, height=220)


def render_measure_chart(buckets: list[Bucket], markers: list[Marker], measure: Measure) -> None:
    rows = []
    for bucket in buckets:
        value = measure.get_value(bucket.point)
        tooltip = {"When": bucket.label, "Value": measure.format_tooltip(value)}
        rows.append({"time": bucket.bar_center.isoformat(), "y": value, **tooltip})
    point_style = {"color": charts.ACCENT, "size": 16 if len(buckets) <= 50 else 4}
    scale = {"domain": [0, 1]} if measure.axis_format.endswith("%") else {}
    line_layer = charts.build_layer(
        rows,
        {"type": "line", "strokeWidth": 1.5, "color": charts.ACCENT, "point": point_style},
        x=charts.build_time_encoding("time"),
        y=charts.build_quantity_encoding("y", measure.axis_format, scale=scale),
        tooltip=charts.build_tooltip_encoding("When", "Value"),
    )
    charts.render_chart(
        [line_layer, _build_marker_line_layer(markers)] if markers else [line_layer], height=130
    )


def build_marker_legend(markers: list[Marker]) -> Markup:
    if not markers:
        return build_tag("p.muted", "No shift, and no new model, prompt or dataset.")
    items = []
    for marker in markers:
        age = format_relative_time(marker.timestamp)
        items.append(
            build_tag(
                "div.list-item.flex-row",
                build_tag("b.muted", marker.number),
                build_badge(marker.kind, "danger" if marker.kind == "shift" else None),
                build_tag("span.grow", marker.text),
                build_link(age, marker.url) if marker.url else age,
            )
        )
    return build_tag("div.list-group", items)
