"""The ticks of a time axis, computed here because Vega knows only UTC and the zone of the browser."""

from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta, tzinfo
from itertools import count, takewhile
from math import ceil

from aether_dashboard.components.formatting import format_date
from aether_dashboard.time_range import get_day_start

MAX_TICKS = 8
MAX_SPARKLINE_DAYS = 14
_STEP_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)
_DAY = timedelta(days=1)


def _list_days(first_day: date, last_day: date, step_days: int) -> list[date]:
    days = (first_day + index * step_days * _DAY for index in count())
    return list(takewhile(lambda day: day <= last_day, days))


def list_sparkline_days(days: Collection[date]) -> list[date]:
    """Return the consecutive days that span `days`, or the last MAX_SPARKLINE_DAYS of them."""
    if not days:
        return []
    last_day = max(days)
    return _list_days(max(min(days), last_day - (MAX_SPARKLINE_DAYS - 1) * _DAY), last_day, 1)


def compute_ticks(start: datetime, end: datetime, zone: tzinfo) -> dict[datetime, str]:
    """Return the label of each tick from `start` to `end`. Ticks are at round clock times in `zone`."""
    first_day, last_day = start.astimezone(zone).date(), end.astimezone(zone).date()
    min_step = (end - start) / MAX_TICKS
    step_minutes = next(
        (minutes for minutes in _STEP_MINUTES if timedelta(minutes=minutes) >= min_step), None
    )
    if step_minutes is None:
        days = _list_days(first_day, last_day, ceil(min_step / _DAY))
        labels = {get_day_start(day, zone): format_date(day) for day in days}
    else:
        # The conversion to UTC maps a clock time that daylight saving time skips to one that exists.
        ticks = [
            (datetime(day.year, day.month, day.day, tzinfo=zone) + timedelta(minutes=minute)).astimezone(UTC)
            for day in _list_days(first_day, last_day, 1)
            for minute in range(0, 24 * 60, step_minutes)
        ]
        local_times = {tick: tick.astimezone(zone) for tick in ticks}
        labels = {tick: f"{time:%b} {time.day}, {time:%H:%M}" for tick, time in local_times.items()}
    return {tick: label for tick, label in sorted(labels.items()) if start <= tick <= end}
