from datetime import UTC, datetime

from aether_dashboard.components.filters import parse_run_filters
from aether_dashboard.time_range import parse_time_range


def test_only_non_empty_filters_are_parsed_and_since_overrides_period():
    query = {
        "view": ["runs"],
        "tool": ["a", "", "b"],
        "search": [""],
        "period": ["1h"],
        "since": ["2026-01-01"],
    }
    filters = parse_run_filters(query, parse_time_range(query, UTC))
    assert filters == {"tool": ["a", "b"], "since": datetime(2026, 1, 1, tzinfo=UTC)}
