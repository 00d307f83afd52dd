"""Formatting of numbers and timestamps. An unknown value is formatted as a dash, never as zero."""

from datetime import UTC, date, datetime
from math import floor, log10

from aether.wire.workflows import TimelineGrain
from aether_dashboard.time_range import TimeRange
from aether_dashboard.time_zone import get_time_zone

UNKNOWN_VALUE = "–"


def format_number(value: float | None) -> str:
    if value is None:
        return UNKNOWN_VALUE
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_count(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def format_percent(fraction: float | None) -> str:
    """Never round to 0% or 100%: those are reserved for exactly 0 and 1."""
    if fraction is None:
        return UNKNOWN_VALUE
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.01 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def format_duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return UNKNOWN_VALUE
    for unit, unit_size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1_000)):
        if abs(milliseconds) >= unit_size:
            return f"{format_number(milliseconds / unit_size)} {unit}"
    return f"{format_number(float(milliseconds))} ms"


def format_usd(usd: float | None) -> str:
    if usd is None:
        return UNKNOWN_VALUE
    sign, magnitude = "−" if usd < 0 else "", abs(usd)
    decimal_places = min(9, 1 - floor(log10(magnitude))) if 0 < magnitude < 0.1 else 2
    return f"{sign}${magnitude:,.{decimal_places}f}"


def _format_zone_abbreviation(local_time: datetime) -> str:
    """Return "CET", or "UTC+04" for a zone whose abbreviation is only its offset."""
    name = f"{local_time:%Z}"
    return name if name.isalpha() else f"UTC{name}"


def format_datetime(timestamp: datetime | None) -> str:
    """Format as "2026-04-01 14:05:09 CEST", in the user's time zone."""
    if timestamp is None:
        return UNKNOWN_VALUE
    local_time = timestamp.astimezone(get_time_zone())
    return f"{local_time:%Y-%m-%d %H:%M:%S} {_format_zone_abbreviation(local_time)}"


def format_date(day: date, today: date | None = None) -> str:
    """Format as "Apr 1", with the year unless it is the current one."""
    today = today or datetime.now(get_time_zone()).date()
    return f"{day:%b} {day.day}" + ("" if day.year == today.year else f", {day.year}")


def format_clock_time(timestamp: datetime, now: datetime | None = None, *, omit_today: bool = False) -> str:
    """Format as "Apr 1, 14:05 CEST", in the user's time zone."""
    zone = get_time_zone()
    local_time, today = timestamp.astimezone(zone), (now or datetime.now(UTC)).astimezone(zone).date()
    text = f"{local_time:%H:%M} {_format_zone_abbreviation(local_time)}"
    day = local_time.date()
    return text if omit_today and day == today else f"{format_date(day, today)}, {text}"


def format_bucket(start: datetime, grain: TimelineGrain) -> str:
    """Name the day or the hour of a timeline that begins at `start`."""
    return (
        format_date(start.astimezone(get_time_zone()).date()) if grain == "day" else format_clock_time(start)
    )


def _format_age(age_seconds: float) -> str:
    for unit, unit_seconds in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if abs(age_seconds) >= unit_seconds:
            duration = f"{abs(age_seconds) / unit_seconds:.0f} {unit}"
            return f"{duration} ago" if age_seconds > 0 else f"in {duration}"
    return "just now" if age_seconds > -5 else "in under a minute"


def format_relative_time(timestamp: datetime | None, now: datetime | None = None) -> str:
    """Format as "3 h ago (14:05 CEST)" or "in 2 d (Apr 3, 14:05 CEST)". Beyond 30 days, omit the age."""
    if timestamp is None:
        return "never"
    age_seconds = ((now or datetime.now(UTC)) - timestamp).total_seconds()
    clock_time = format_clock_time(timestamp, now, omit_today=True)
    return clock_time if abs(age_seconds) > 30 * 86_400 else f"{_format_age(age_seconds)} ({clock_time})"


def format_time_range(time_range: TimeRange) -> str:
    since, until = time_range.since, time_range.until
    end = format_clock_time(until) if until else "now"
    return f"{format_clock_time(since)} to {end}" if since else f"Everything up to {end}"


def format_label(identifier: str) -> str:
    """Convert one of Aether's snake_case identifiers, such as `tool_transition`, to a label."""
    return identifier.replace("_", " ").capitalize()


def format_versioned_name(name: str | None, version: str | None) -> str:
    """Join `name` and `version`, unless `version` already starts with `name`."""
    return version if version and version.startswith(name or "") else " ".join(filter(None, (name, version)))


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
