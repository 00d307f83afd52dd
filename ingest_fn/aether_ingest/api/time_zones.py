"""The `time_zone` query parameter, which sets where the days of a series start."""

import re
from functools import cache
from typing import Annotated
from zoneinfo import available_timezones

from fastapi import Query
from pydantic import AfterValidator

# A `+` that is not percent-encoded is decoded as a space.
_OFFSET = re.compile(r"(?P<sign>[-+ ])(?P<hours>0[0-9]|1[0-4])(?::?(?P<minutes>[0-5][0-9]))?")
# Postgres reads these names as abbreviations, which have no daylight saving time.
_REGIONS_BY_LEGACY_NAME = {
    "CET": "Europe/Brussels",
    "MET": "Europe/Brussels",
    "EET": "Europe/Athens",
    "WET": "Europe/Lisbon",
}


_list_zone_names = cache(available_timezones)


def to_postgres_zone(time_zone: str) -> str:
    """Postgres reads an offset as POSIX does, with the opposite sign of ISO 8601."""
    if match := _OFFSET.fullmatch(time_zone):
        posix_sign = "+" if match["sign"] == "-" else "-"
        return f"UTC{posix_sign}{match['hours']}:{match['minutes'] or '00'}"
    if time_zone == "UTC" or time_zone in _list_zone_names():
        return _REGIONS_BY_LEGACY_NAME.get(time_zone, time_zone)
    raise ValueError("must be UTC, an IANA name such as Asia/Kolkata, or an offset such as +05:30")


TimeZone = Annotated[
    str,
    Query(max_length=64, description="The zone of days: an IANA name, or an offset such as `+05:30`"),
    AfterValidator(to_postgres_zone),
]
