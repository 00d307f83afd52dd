from datetime import UTC, datetime

from aether.wire.alerts import Alert
from aether.wire.facts import Fact
from aether.wire.workflows import Timeline, TimelinePoint
from aether_dashboard.components.timeline import compute_axis_start, compute_buckets, compute_markers
from aether_dashboard.time_range import TimeRange
from support.dashboard_data import WORKFLOW, make_april_date


def make_prompt_fact(subject, value, day):
    fields = {"environment": "prod", "dimension": "prompt", "first_run_id": "r", "step_id": "s1"}
    return Fact.model_construct(**fields, subject=subject, value=value, first_seen=make_april_date(day))


def make_hourly_timeline(*periods):
    return Timeline(grain="hour", items=[TimelinePoint.model_construct(period=period) for period in periods])


def test_only_later_versions_of_prompt_get_marker():
    shift = Alert.model_construct(id=7, onset_at=make_april_date(4), summary="It shifted.")
    facts = [
        make_prompt_fact("plan", "v2", 3),
        make_prompt_fact("plan", "v1", 1),
        make_prompt_fact("sum", "v1", 2),
    ]
    markers = compute_markers(WORKFLOW, [shift], facts, TimeRange())
    assert [(marker.number, marker.text) for marker in markers] == [
        (1, "plan v2 first appeared"),
        (2, "It shifted."),
    ]


def test_hourly_bars_months_apart_have_minimum_width():
    first, last = compute_buckets(
        make_hourly_timeline(*(datetime(2026, month, 1, tzinfo=UTC) for month in (1, 12)))
    )
    assert (first.bar_end - first.bar_start) / (last.bar_end - first.bar_start) > 1 / 500


def test_single_bar_does_not_fill_axis():
    (bucket,) = buckets = compute_buckets(make_hourly_timeline(make_april_date(1)))
    assert (bucket.bar_end - bucket.bar_start) / (bucket.bar_end - compute_axis_start(buckets)) < 0.1
