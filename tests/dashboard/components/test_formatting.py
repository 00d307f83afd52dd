from datetime import datetime, timedelta

import pytest

from aether_dashboard.components.decision_graph import format_cost
from aether_dashboard.components.formatting import (
    format_datetime,
    format_duration,
    format_number,
    format_percent,
    format_relative_time,
    format_usd,
)
from support.dashboard_data import make_april_date

NOW = make_april_date(2)


@pytest.mark.parametrize(
    "formatter", [format_number, format_percent, format_duration, format_usd, format_datetime, format_cost]
)
def test_unknown_value_is_formatted_as_dash(formatter):
    assert formatter(None) == "–"


@pytest.mark.parametrize(
    ("formatted", "expected"),
    [
        (format_number(2**64 + 1), "18,446,744,073,709,551,617"),
        (format_percent(0.9999), ">99.9%"),
        (format_percent(0.0001), "<0.1%"),
        (format_percent(0), "0%"),
        (format_cost(0.1 + 0.2), "0.3"),
        (format_cost(10**300), "1e+300"),
        (format_duration(1500), "1.5 s"),
        (format_usd(0.0000123), "$0.000012"),
        (format_usd(1234.5), "$1,234.50"),
        (format_datetime(datetime.fromisoformat("2026-04-01T09:00:00+09:00")), "2026-04-01 00:00:00 UTC"),
        (format_relative_time(NOW - timedelta(hours=3), NOW), "3 h ago (Apr 1, 21:00 UTC)"),
        (format_relative_time(NOW + timedelta(minutes=10), NOW), "in 10 min (00:10 UTC)"),
    ],
)
def test_formatting_preserves_significant_digits(formatted, expected):
    assert formatted == expected
