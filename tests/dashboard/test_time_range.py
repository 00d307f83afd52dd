"""Parsing of time ranges, and formatting in time zones with daylight saving time."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from aether_dashboard.components import formatting
from aether_dashboard.components.time_axis import compute_ticks
from aether_dashboard.time_range import InvalidTimeRangeError, TimeRange, parse_time_range

NEW_YORK, KOLKATA = ZoneInfo("America/New_York"), ZoneInfo("Asia/Kolkata")


def parse_utc(text):
    return text and datetime.fromisoformat(text).replace(tzinfo=UTC)


def parse_params(zone=UTC, now="2026-03-09T12:20", **params):
    return parse_time_range({name: [value or ""] for name, value in params.items()}, zone, parse_utc(now))


# New York's clocks moved forward on Sunday 2026-03-08, and back on Sunday 2026-11-01.
@pytest.mark.parametrize(
    ("period", "zone", "now", "since", "until"),
    [
        ("", NEW_YORK, "2026-03-09T12:20", None, None),
        ("1h", KOLKATA, "2026-03-09T12:20", "2026-03-09T11:20", None),
        ("7d", NEW_YORK, "2026-03-09T12:20", "2026-03-02T12:20", None),
        ("today", NEW_YORK, "2026-03-10T02:00", "2026-03-09T04:00", None),
        ("today", KOLKATA, "2026-03-09T19:00", "2026-03-09T18:30", None),
        ("yesterday", NEW_YORK, "2026-03-09T12:20", "2026-03-08T05:00", "2026-03-09T04:00"),
        ("yesterday", NEW_YORK, "2026-11-02T12:20", "2026-11-01T04:00", "2026-11-02T05:00"),
        ("this_week", NEW_YORK, "2026-03-09T02:00", "2026-03-02T05:00", None),
        ("last_week", NEW_YORK, "2026-03-09T12:20", "2026-03-02T05:00", "2026-03-09T04:00"),
        ("last_month", KOLKATA, "2026-01-31T12:20", "2025-11-30T18:30", "2025-12-31T18:30"),
        # Santiago skips midnight, so that day begins at 01:00.
        ("today", ZoneInfo("America/Santiago"), "2026-09-06T12:00", "2026-09-06T04:00", None),
    ],
)
def test_period_follows_the_calendar_of_the_time_zone(period, zone, now, since, until):
    assert parse_params(zone, now, period=period) == TimeRange(period, parse_utc(since), parse_utc(until))


@pytest.mark.parametrize(
    ("params", "since", "until"),
    [
        ({"period": "1h", "since": "2026-01-01"}, "2026-01-01T00:00", None),
        (
            {"since": "2026-01-01 14:05", "until": "2026-01-02T00:00+05:30"},
            "2026-01-01T14:05",
            "2026-01-01T18:30",
        ),
        ({"period": "24h", "until": "2026-03-09T01:00Z"}, "2026-03-08T12:20", "2026-03-09T01:00"),
        ({"until": "2026-01-01T00:00:00.000001Z"}, None, "2026-01-01T00:00:00.000001"),
    ],
)
def test_bound_makes_the_range_custom_and_is_independent_of_the_time_zone(params, since, until):
    time_range = parse_params(NEW_YORK, **params)
    assert time_range == TimeRange("custom", parse_utc(since), parse_utc(until))
    assert parse_params(KOLKATA, **time_range.to_params()) == time_range


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"since": "soon"}, "“soon” is not a date and time"),
        ({"until": "2026-02-30"}, "is not a date and time"),
        ({"since": "0001-01-01T00:00+14:00"}, "The year must be between"),
        ({"period": "2h"}, "“2h” is not one of the periods"),
        ({"since": "2026-01-02", "until": "2026-01-01"}, "must end after it starts"),
        ({"since": "2026-01-01", "until": "2026-01-01"}, "must end after it starts"),
    ],
)
def test_invalid_range_is_rejected(params, message):
    with pytest.raises(InvalidTimeRangeError, match=message):
        parse_params(**params)


@pytest.mark.parametrize(
    ("zone", "timestamp", "expected"),
    [
        (NEW_YORK, "2026-11-01T05:30", "7 h ago (01:30 EDT)"),
        (NEW_YORK, "2026-11-01T06:30", "6 h ago (01:30 EST)"),
        (NEW_YORK, "2026-11-01T03:30", "9 h ago (Oct 31, 23:30 EDT)"),
        (KOLKATA, "2026-11-02T12:30", "in 1 d (Nov 2, 18:00 IST)"),
        (ZoneInfo("Asia/Dubai"), "2025-12-31T19:00", "Dec 31, 2025, 23:00 UTC+04"),
    ],
)
def test_relative_time_has_clock_time_in_the_time_zone(monkeypatch, zone, timestamp, expected):
    monkeypatch.setattr(formatting, "get_time_zone", lambda: zone)
    assert formatting.format_relative_time(parse_utc(timestamp), parse_utc("2026-11-01T12:30")) == expected


def test_hour_ticks_stay_at_round_clock_times_across_daylight_saving_time():
    assert compute_ticks(parse_utc("2026-03-08T00:00"), parse_utc("2026-03-09T03:00"), NEW_YORK) == {
        parse_utc("2026-03-08T05:00"): "Mar 8, 00:00",
        parse_utc("2026-03-08T10:00"): "Mar 8, 06:00",
        parse_utc("2026-03-08T16:00"): "Mar 8, 12:00",
        parse_utc("2026-03-08T22:00"): "Mar 8, 18:00",
    }


def test_day_ticks_are_at_local_midnight():
    ticks = compute_ticks(parse_utc("2026-03-06T12:00"), parse_utc("2026-03-11T00:00"), NEW_YORK)
    assert [(tick.day, tick.hour) for tick in ticks] == [(7, 5), (8, 5), (9, 4), (10, 4)]
