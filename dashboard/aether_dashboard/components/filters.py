"""Conversion of the URL's query parameters to the API's run filters."""

from typing import cast

from aether.typed_client import HistoryFilters
from aether_dashboard.time_range import TimeRange
from aether_dashboard.urls import Query

LIST_FILTER_LABELS = {
    "score": "Score",
    "environment": "Environment",
    "tool": "Tool",
    "model": "Model",
    "prompt": "Prompt version",
    "version": "Workflow version",
    "tag": "Tag",
    "session_id": "Session",
    "user_id": "User",
    "metadata": "Metadata",
}
_LIST_FILTERS = (*LIST_FILTER_LABELS, "status", "severity", "verdict")


def get_filter_params(query: Query) -> Query:
    """Return the non-empty parameters that filter the list of runs, other than its time range."""
    names = (*_LIST_FILTERS, "search", "text")
    return {name: values for name in names if (values := list(filter(None, query.get(name, []))))}


def parse_run_filters(query: Query, time_range: TimeRange) -> HistoryFilters:
    """Return the non-empty filters in `query`, and the bounds of `time_range`."""
    params = get_filter_params(query)
    filters: dict[str, object] = {name: params[name] for name in _LIST_FILTERS if name in params}
    filters |= {name: bound for name, bound in time_range.bounds.items() if bound}
    if "search" in params:
        filters["search"] = params["search"][-1]
    if "text" in params:  # The search box finds ids as well as content.
        filters["q"] = params["text"][-1]
    return cast(HistoryFilters, filters)
