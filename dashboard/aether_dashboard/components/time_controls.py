"""The time range control that pages share, and the sidebar's time zone control."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import streamlit as st

from aether_dashboard.components.controls import update_query
from aether_dashboard.components.formatting import format_time_range
from aether_dashboard.components.markup import build_tag
from aether_dashboard.page_context import PageContext
from aether_dashboard.time_range import (
    CUSTOM,
    MAX_YEAR,
    MIN_YEAR,
    PERIOD_LABELS,
    InvalidTimeRangeError,
    TimeRange,
    format_time_param,
    parse_time_param,
)
from aether_dashboard.time_zone import (
    DEFAULT_ZONE_NAME,
    TIME_ZONE_COOKIE,
    get_browser_zone_name,
    get_chosen_zone_name,
    get_time_zone,
    list_zone_names,
)

TIME_ZONE_COOKIE_MAX_AGE_SECONDS = 365 * 86_400
COMPARED_PERIOD_PARAMS = ("period_a", "period_b")
"""The periods of the Compare page, whose defaults derive from the time range."""
_PERIOD_KEY, _ZONE_KEY = "param-period", "time-zone"


def render_datetime_input(
    name: str, label: str, value: datetime | None, convert: Callable[[str], str] = str
) -> None:
    """Edit `value` in the user's time zone, and write `convert(new_value)` to the query parameter `name`."""
    zone, key = get_time_zone(), f"param-{name}-{label}"

    def write_param() -> None:
        local_time = st.session_state[key]
        text = format_time_param(local_time.replace(tzinfo=zone)) if local_time else ""
        update_query(**{name: convert(text)})

    st.session_state[key] = value and value.astimezone(zone).replace(tzinfo=None)
    st.datetime_input(
        label,
        None,
        # One day of margin, because the zone's offset can move a valid time into the adjacent year.
        date(MIN_YEAR - 1, 12, 31),
        date(MAX_YEAR + 1, 1, 2),
        key=key,
        on_change=write_param,
        format="YYYY-MM-DD",
        width=210,
    )


def _get_displayed_range(context: PageContext) -> TimeRange:
    """Return the page's range or, if that is invalid, its valid bounds, so that the user can correct it."""
    with suppress(InvalidTimeRangeError):
        return context.time_range
    bounds = {}
    for name in ("since", "until"):
        with suppress(InvalidTimeRangeError):
            bounds[name] = parse_time_param(context.get_param(name))
    return TimeRange(CUSTOM, **bounds)


def _write_period(previous_range: TimeRange) -> None:
    """A preset replaces the bounds. A custom range starts as the previous range, or the last 24 hours."""
    period, since, until = st.session_state[_PERIOD_KEY], None, None
    if period == CUSTOM:
        next_minute = datetime.now(UTC) + timedelta(minutes=1)
        since, until = (
            format_time_param(bound.replace(second=0, microsecond=0))
            for bound in (
                previous_range.since or next_minute - timedelta(days=1),
                previous_range.until or next_minute,
            )
        )
    update_query(period=period, since=since, until=until, **dict.fromkeys(COMPARED_PERIOD_PARAMS))


def render_time_range(context: PageContext) -> TimeRange:
    """Render the control with its range as clock times, and return `context.time_range`.

    An invalid range raises after the inputs are rendered, and the layout shows the message below them.
    """
    displayed_range = _get_displayed_range(context)
    with st.container(horizontal=True, vertical_alignment="bottom", width="content"):
        st.session_state[_PERIOD_KEY] = displayed_range.period
        st.selectbox(
            "Time",
            list(PERIOD_LABELS),
            format_func=PERIOD_LABELS.__getitem__,
            key=_PERIOD_KEY,
            on_change=_write_period,
            args=(displayed_range,),
            width=160,
        )
        if displayed_range.period == CUSTOM:
            render_datetime_input("since", "From", displayed_range.since)
            render_datetime_input("until", "To", displayed_range.until)
        caption = build_tag(
            "div.ae",
            build_tag(
                "div.small",
                build_tag("div", format_time_range(context.time_range)),
                build_tag("div.muted", f"Times in {get_time_zone().key}"),
            ),
        )
        st.html(str(caption), width="content")
    return context.time_range


def render_time_zone_select() -> None:
    """Render the choice of time zone, which a cookie keeps for this browser."""

    def store_choice() -> None:
        st.session_state[TIME_ZONE_COOKIE] = st.session_state[_ZONE_KEY]

    chosen_name = st.session_state[_ZONE_KEY] = get_chosen_zone_name() or ""
    browser_label = f"{get_browser_zone_name()} (browser)"
    st.selectbox(
        "Time zone",
        ["", DEFAULT_ZONE_NAME, *sorted(list_zone_names() - {DEFAULT_ZONE_NAME})],
        format_func=lambda name: name or browser_label,
        key=_ZONE_KEY,
        on_change=store_choice,
    )
    if TIME_ZONE_COOKIE in st.session_state:
        max_age = TIME_ZONE_COOKIE_MAX_AGE_SECONDS if chosen_name else 0
        cookie = f"{TIME_ZONE_COOKIE}={chosen_name}; Max-Age={max_age}; Path=/; SameSite=Lax"
        st.html(f"<script>document.cookie = {json.dumps(cookie)}</script>", unsafe_allow_javascript=True)
