"""The time range of a page, parsed from the query parameters `period`, `since` and `until`."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import TypedDict

from pydantic import TypeAdapter, ValidationError

TIME_RANGE_PARAMS = ("period", "since", "until")
ALL_TIME, CUSTOM = "", "custom"
PERIOD_LABELS = {
    ALL_TIME: "All time",
    "1h": "Last hour",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
    "today": "Today",
    "yesterday": "Yesterday",
    "this_week": "This week",
    "last_week": "Last week",
    "this_month": "This month",
    "last_month": "Last month",
    CUSTOM: "Custom range",
}
MIN_YEAR, MAX_YEAR = 1970, 2999
_ROLLING_PERIOD_HOURS = {"1h": 1, "24h": 24, "7d": 7 * 24, "30d": 30 * 24}
_DATETIME_ADAPTER = TypeAdapter(datetime)


class InvalidTimeRangeError(ValueError):
    """The message is written for the page's reader."""


class TimeBounds(TypedDict):
    since: datetime | None
    until: datetime | None


@dataclass(frozen=True)
class TimeRange:
    """The half-open interval [`since`, `until`), in UTC. None is unbounded."""

    period: str = ALL_TIME
    """A key of PERIOD_LABELS."""
    since: datetime | None = None
    until: datetime | None = None

    @property
    def bounds(self) -> TimeBounds:
        """Keyword arguments for an API call."""
        return {"since": self.since, "until": self.until}

    @property
    def is_bounded(self) -> bool:
        return bool(self.since or self.until)

    def to_params(self) -> dict[str, str | None]:
        """Return query parameters that select the same instants at any time and in any time zone."""
        return {
            "since": format_time_param(self.since) if self.since else None,
            "until": format_time_param(self.until) if self.until else None,
        }

    def __contains__(self, timestamp: datetime) -> bool:
        return (self.since is None or self.since <= timestamp) and (
            self.until is None or timestamp < self.until
        )


def format_time_param(timestamp: datetime) -> str:
    """Format in UTC, so that a shared URL selects the same instant in every time zone."""
    return timestamp.astimezone(UTC).isoformat().replace("+00:00", "Z")


def parse_time_param(text: str | None) -> datetime | None:
    """Parse as the API does: a time without an offset is in UTC."""
    if not text:
        return None
    try:
        timestamp = _DATETIME_ADAPTER.validate_python(text.strip())
    except ValidationError:
        raise InvalidTimeRangeError(f"“{text[:40]}” is not a date and time.") from None
    if not MIN_YEAR <= timestamp.year <= MAX_YEAR:
        raise InvalidTimeRangeError(f"The year must be between {MIN_YEAR} and {MAX_YEAR}.")
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def get_day_start(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time.min, zone).astimezone(UTC)


def _resolve_period(period: str, zone: tzinfo, now: datetime) -> TimeRange:
    if hours := _ROLLING_PERIOD_HOURS.get(period):
        return TimeRange(period, now.astimezone(UTC).replace(microsecond=0) - timedelta(hours=hours))
    if period in (ALL_TIME, CUSTOM):
        return TimeRange(period)
    today = now.astimezone(zone).date()
    monday, first_of_month = today - timedelta(days=today.weekday()), today.replace(day=1)
    days_by_period = {
        "today": (today, None),
        "yesterday": (today - timedelta(days=1), today),
        "this_week": (monday, None),
        "last_week": (monday - timedelta(weeks=1), monday),
        "this_month": (first_of_month, None),
        "last_month": ((first_of_month - timedelta(days=1)).replace(day=1), first_of_month),
    }
    if period not in days_by_period:
        raise InvalidTimeRangeError(f"“{period[:40]}” is not one of the periods in the list.")
    first_day, end_day = days_by_period[period]
    return TimeRange(
        period, get_day_start(first_day, zone), get_day_start(end_day, zone) if end_day else None
    )


def parse_time_range(query: Mapping[str, list[str]], zone: tzinfo, now: datetime | None = None) -> TimeRange:
    """Return the range in `query`, or raise InvalidTimeRangeError.

    Calendar periods follow `zone`. With `since` or `until` the range is custom, whatever `period` is.
    """
    period, since_text, until_text = (query.get(name, [""])[-1] for name in TIME_RANGE_PARAMS)
    since, until = parse_time_param(since_text), parse_time_param(until_text)
    if since is None:
        preset = _resolve_period(period, zone, now or datetime.now(UTC))
        if until is None:
            return preset
        since = preset.since
    if since and until and since >= until:
        raise InvalidTimeRangeError("The range must end after it starts.")
    return TimeRange(CUSTOM, since, until)
