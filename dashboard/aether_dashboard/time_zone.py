"""The time zone in which the current browser session reads and enters times."""

from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

TIME_ZONE_COOKIE = "aether_time_zone"
"""The name of both the cookie and the session state key that hold the user's choice."""
DEFAULT_ZONE_NAME = "UTC"


@cache
def list_zone_names() -> frozenset[str]:
    return frozenset(available_timezones() - {"localtime", "Factory"})


def get_browser_zone_name() -> str:
    name = st.context.timezone
    return name if name and name in list_zone_names() else DEFAULT_ZONE_NAME


def get_chosen_zone_name() -> str | None:
    """Return the zone that overrides the browser's, if any."""
    # Session state comes first, because Streamlit reads cookies only when the page loads.
    name = st.session_state.get(TIME_ZONE_COOKIE, st.context.cookies.get(TIME_ZONE_COOKIE))
    return name if name in list_zone_names() else None


def get_time_zone() -> ZoneInfo:
    """Return the chosen zone, else the browser's. Outside a page render, return UTC."""
    if get_script_run_ctx(suppress_warning=True) is None:
        return ZoneInfo(DEFAULT_ZONE_NAME)
    return ZoneInfo(get_chosen_zone_name() or get_browser_zone_name())
