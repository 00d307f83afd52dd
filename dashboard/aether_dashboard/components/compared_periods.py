"""The two periods of a comparison over time. Each is `start/end` in the URL and in the API."""

from datetime import UTC, datetime, timedelta
from itertools import accumulate

from aether.wire.workflows import Timeline
from aether_dashboard.components import controls
from aether_dashboard.components.time_controls import (
    COMPARED_PERIOD_PARAMS,
    render_datetime_input,
    render_time_range,
)
from aether_dashboard.components.timeline import get_grain_duration
from aether_dashboard.page_context import PageContext
from aether_dashboard.time_range import CUSTOM, TimeRange, parse_time_param, parse_time_range


def format_period_param(period: TimeRange) -> str:
    return "/".join(bound or "" for bound in period.to_params().values())


def parse_period_param(text: str) -> TimeRange:
    since, _, until = text.partition("/")
    return parse_time_range({"since": [since], "until": [until]}, UTC)


def split_timeline(timeline: Timeline, until: datetime | None = None) -> tuple[TimeRange, TimeRange] | None:
    """Return two periods that split the runs as evenly as the timeline's grain allows, if it allows any."""
    points = timeline.items
    if len(points) < 2:
        return None
    cumulative_runs = list(accumulate(point.runs for point in points))
    split_index = min(
        range(1, len(points)), key=lambda index: abs(cumulative_runs[index - 1] - cumulative_runs[-1] / 2)
    )
    split, end = points[split_index].period, until or points[-1].period + get_grain_duration(timeline.grain)
    return TimeRange(CUSTOM, points[0].period, split), TimeRange(CUSTOM, split, end)


def _fetch_default_periods(context: PageContext) -> tuple[TimeRange, TimeRange]:
    """Return the time range and as much time before it or, if it has no start, its two halves."""
    since, until = context.time_range.since, context.time_range.until
    if since is None:
        timeline = context.workflow_api.get_timeline(until=until)
        return split_timeline(timeline, until) or (TimeRange(), TimeRange())
    duration = max((until or datetime.now(UTC)) - since, timedelta(minutes=1))
    return TimeRange(CUSTOM, since - duration, since), context.time_range


def _render_period_inputs(name: str, label: str, text: str) -> None:
    since_text, _, until_text = text.partition("/")
    since, until = parse_time_param(since_text), parse_time_param(until_text)
    render_datetime_input(name, f"{label} from", since, lambda bound: f"{bound}/{until_text}")
    render_datetime_input(name, f"{label} to", until, lambda bound: f"{since_text}/{bound}")


def render_compared_periods(context: PageContext) -> tuple[TimeRange, TimeRange]:
    """Render the inputs of A and B, and return both. A time range that has a start is B itself."""
    with controls.create_row():
        time_range = render_time_range(context)
    name_a, name_b = COMPARED_PERIOD_PARAMS
    default_a, default_b = map(format_period_param, _fetch_default_periods(context))
    text_a, text_b = context.get_param(name_a) or default_a, default_b
    with controls.create_row():
        _render_period_inputs(name_a, "A" if time_range.since is None else "Earlier period (A)", text_a)
        if time_range.since is None:
            text_b = context.get_param(name_b) or default_b
            _render_period_inputs(name_b, "B", text_b)
    return parse_period_param(text_a), parse_period_param(text_b)
