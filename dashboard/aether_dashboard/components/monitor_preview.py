"""When a monitor would have fired in the time range, as a chart and a list."""

from datetime import UTC, datetime, timedelta

from markupsafe import Markup

from aether.wire.monitors import MonitorDefinition, MonitorFiring, MonitorPreview
from aether_dashboard.components import charts
from aether_dashboard.components.formatting import format_count, format_datetime, format_duration
from aether_dashboard.components.markup import (
    build_collapsible_list,
    build_empty_state,
    build_heading,
    build_notice,
    build_tag,
    render_html,
)
from aether_dashboard.components.monitor_units import get_unit
from aether_dashboard.time_range import TimeRange

VISIBLE_FIRING_COUNT = 5
MAX_PREVIEW_AGE = timedelta(weeks=2)


def _render_preview_chart(definition: MonitorDefinition, preview: MonitorPreview) -> None:
    unit = get_unit(definition.metric, definition.label)
    points = [
        {
            "time": point.at.isoformat(),
            "y": point.value / unit.size,
            "When": format_datetime(point.at),
            "Value": unit.format_value(point.value),
        }
        for point in preview.points
    ]
    firings = [
        {"time": firing.fired_at.isoformat(), "end": (firing.resolved_at or preview.until).isoformat()}
        for firing in preview.firings
    ]
    threshold = {
        "time": preview.since.isoformat(),
        "end": preview.until.isoformat(),
        "y": definition.threshold / unit.size,
    }
    x, x2 = charts.build_time_encoding("time"), {"field": "end"}
    y = charts.build_quantity_encoding("y", title=unit.name)
    # Not a line, which would imply values in the periods that have too few samples.
    dot = {"type": "circle", "size": 28, "opacity": 1, "color": charts.ACCENT}
    band = {"type": "rect", "color": charts.DANGER, "stroke": charts.DANGER, "opacity": 0.25}
    layers = [
        charts.build_layer(firings, band, x=x, x2=x2),
        charts.build_layer(
            [threshold], {"type": "rule", "color": charts.DANGER, "strokeDash": [4, 3]}, x=x, x2=x2, y=y
        ),
        charts.build_layer(
            points,
            dot,
            x=x,
            y=y,
            tooltip=charts.build_tooltip_encoding("When", "Value"),
        ),
    ]
    charts.render_chart(layers if firings else layers[1:], height=200)


def _build_firing_item(firing: MonitorFiring) -> Markup:
    outcome = "still firing at the end"
    if firing.resolved_at:
        outcome = f"for {format_duration((firing.resolved_at - firing.fired_at).total_seconds() * 1000)}"
    return build_tag(
        "div.list-item.flex-row",
        build_tag("span.grow", format_datetime(firing.fired_at)),
        build_tag("span.muted", outcome),
    )


def render_preview(definition: MonitorDefinition, preview: MonitorPreview, time_range: TimeRange) -> None:
    scope = "in this time" if time_range.is_bounded else "in the last two weeks"
    if time_range.is_bounded and (
        not time_range.since or time_range.since < datetime.now(UTC) - MAX_PREVIEW_AGE
    ):
        render_html(build_notice("A preview reaches back two weeks at most."))
    if not preview.points:
        description = "No window matches the filters and reaches the minimum count."
        render_html(build_empty_state(f"Nothing to preview {scope}", description))
        return
    count = len(preview.firings)
    verdict = f"Would have fired {format_count(count, 'time')}" if count else "Would not have fired"
    render_html(build_heading(f"{verdict} {scope}", "The worst window of each period"))
    _render_preview_chart(definition, preview)
    if preview.firings:
        items = [_build_firing_item(firing) for firing in preview.firings]
        render_html(build_collapsible_list(items, VISIBLE_FIRING_COUNT))
