"""A monitor's metric and condition in plain words and units."""

from collections.abc import Callable
from typing import NamedTuple

from aether.wire.monitors import SCORE_PREFIX, Monitor, MonitorDefinition, is_rate_metric
from aether_dashboard.components.formatting import UNKNOWN_VALUE, format_count, format_usd

METRIC_LABELS = {
    "error_rate": "Error rate",
    "tool_error_rate": "Tool error rate",
    "latency_p95_ms": "p95 latency",
    "cost_usd": "Spend",
    "run_count": "Number of runs",
}
OPERATOR_LABELS = {">": "above", "<": "below"}


def _format_decimal(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


class Unit(NamedTuple):
    name: str
    size: float
    """One unit in the API's values: a second is 1000."""
    format_quantity: Callable[[float], str]

    def format_value(self, value: float | None) -> str:
        return UNKNOWN_VALUE if value is None else self.format_quantity(value / self.size)


def get_unit(metric: str, label: str | None) -> Unit:
    if is_rate_metric(metric, label):
        return Unit("%", 0.01, lambda percent: f"{_format_decimal(percent)}%")
    if metric == "latency_p95_ms":
        return Unit("seconds", 1000, lambda seconds: f"{_format_decimal(seconds)} s")
    if metric == "cost_usd":
        return Unit("$", 1, format_usd)
    return Unit("runs" if metric == "run_count" else "mean", 1, _format_decimal)


def get_sample_noun(metric: str) -> str:
    return "score" if metric.startswith(SCORE_PREFIX) else "call" if metric == "tool_error_rate" else "run"


def format_window(seconds: int) -> str:
    return format_count(seconds // 60, "minute") if seconds % 3600 else format_count(seconds // 3600, "hour")


def describe_condition(monitor: Monitor | MonitorDefinition) -> str:
    """Such as "Error rate above 5% over 15 minutes · version 2 · at least 10 runs"."""
    score_name = monitor.metric.removeprefix(SCORE_PREFIX)
    subject = METRIC_LABELS.get(monitor.metric) or (
        f'Share of "{monitor.label}" in {score_name}' if monitor.label else f"Mean {score_name}"
    )
    threshold = get_unit(monitor.metric, monitor.label).format_value(monitor.threshold)
    window = format_window(monitor.window_seconds)
    parts = [f"{subject} {OPERATOR_LABELS[monitor.operator]} {threshold} over {window}"]
    filter_names = ("tool", "environment", "version", "model")
    parts += [f"{name} {value}" for name in filter_names if (value := getattr(monitor, name))]
    if monitor.min_count:
        parts.append(f"at least {format_count(monitor.min_count, get_sample_noun(monitor.metric))}")
    return " · ".join(parts)
