import pytest

from aether.gate_report import format_metric_label
from aether.wire.comparison import MetricComparison
from aether_dashboard.components.comparison_report import compute_interval_positions, format_difference


def test_interval_that_contains_zero_crosses_center_of_track():
    metric = MetricComparison.model_construct(
        unit="mean", value_a=200, value_b=220, difference=20, low=-10, high=50
    )
    assert compute_interval_positions(metric) == (0.45, 0.6, 0.75)
    assert format_difference(metric) == ("+10.0%", "−5.0% to +25.0%")
    assert compute_interval_positions(metric.model_copy(update={"low": None})) is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("failed_steps", "failed steps"),
        ("latency_ms", "latency"),
        ("tool_failure: get_order", "tool failure: get_order"),
    ],
)
def test_metric_label_keeps_only_the_agents_underscores(name, expected):
    assert format_metric_label(name) == expected
