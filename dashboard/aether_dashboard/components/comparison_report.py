"""The result of comparing two variants: each metric with its confidence interval and verdict."""

from collections.abc import Callable

from markupsafe import Markup

from aether import gate_report
from aether.wire.comparison import GateResult, MetricComparison
from aether_dashboard.components.formatting import (
    UNKNOWN_VALUE,
    format_duration,
    format_number,
    format_percent,
    format_usd,
)
from aether_dashboard.components.markup import (
    build_badge,
    build_collapsible,
    build_heading,
    build_notice,
    build_table,
    build_tag,
    build_track_segment,
    build_two_line_cell,
)

VISIBLE_DIFFERENCE_COUNT = 6
MAX_BEHAVIOUR_SHARES = 200
"""The number that the API compares."""
SIGNIFICANT_VERDICTS = ("better", "worse", "changed")
# (label, tone) pairs.
_VERDICT_BADGES = {
    "better": ("better", "success"),
    "worse": ("worse", "danger"),
    "changed": ("changed", "accent"),
    "negligible": ("negligible", "neutral"),
    "no_difference": ("not significant", "neutral"),
    "too_few_runs": ("too few runs", "warning"),
}
_GATE_BADGES = {
    "below_minimum": ("short of minimum", "danger"),
    "missing": ("missing", "warning"),
}


def _get_formatter(metric: MetricComparison) -> Callable[[float | None], str]:
    if metric.unit == "share":
        return format_percent
    return {"latency_ms": format_duration, "cost_usd": format_usd}.get(metric.metric, format_number)


def _get_estimates(metric: MetricComparison) -> tuple[float, float, float] | None:
    """Return the lower bound, point estimate and upper bound of B minus A, or None without an interval."""
    if metric.low is None or metric.difference is None or metric.high is None:
        return None
    return metric.low, metric.difference, metric.high


def format_difference(metric: MetricComparison) -> tuple[str, str]:
    """Format B minus A and its interval: in percentage points for a share, else relative to a positive A."""
    if (estimates := _get_estimates(metric)) is None:
        return UNKNOWN_VALUE, ""
    if metric.unit == "mean" and metric.value_a == metric.value_b == 0:
        return "none", ""
    if metric.unit == "share":
        low, difference, high = (f"{100 * estimate:+.1f}" for estimate in estimates)
        difference += " points"
    elif metric.value_a is not None and metric.value_a > 0:
        low, difference, high = (f"{estimate / metric.value_a:+,.1%}" for estimate in estimates)
    else:
        low, difference, high = (f"{estimate:+.3g}" for estimate in estimates)
    return difference.replace("-", "−"), f"{low} to {high}".replace("-", "−")


def _format_metric_name(name: str) -> str:
    label = gate_report.format_metric_label(name)
    return label[:1].upper() + label[1:]


def compute_interval_positions(metric: MetricComparison) -> tuple[float, float, float] | None:
    """Map the lower bound, point estimate and upper bound to [0, 1], with a difference of zero at 0.5."""
    if (estimates := _get_estimates(metric)) is None:
        return None
    min_half_range = 0.5 if metric.unit == "share" else abs(metric.value_a or 0) / 2
    half_range = max(abs(estimates[0]), abs(estimates[2]), min_half_range, 1e-12)
    low, difference, high = (0.5 + estimate / half_range / 2 for estimate in estimates)
    return low, difference, high


def _describe_gate(metric: MetricComparison) -> str:
    if metric.threshold is not None:
        return f"must reach {_get_formatter(metric)(metric.threshold)}"
    return "does not gate" if metric.group == "outcome" and metric.gate is None else ""


def _build_metric_row(metric: MetricComparison) -> tuple[object, ...]:
    verdict_label, tone = _GATE_BADGES.get(metric.gate or "", _VERDICT_BADGES[metric.verdict])
    if metric.gate == "passed" and metric.verdict == "changed":
        verdict_label = "not past allowance"
    segments = [build_track_segment(0.5, 0, "zero")]
    if positions := compute_interval_positions(metric):
        low, difference, high = positions
        segments += [
            build_track_segment(low, high - low, tone),
            build_track_segment(difference, 0, f"{tone}.point"),
        ]
    formatter = _get_formatter(metric)
    return (
        build_two_line_cell(_format_metric_name(metric.metric), _describe_gate(metric)),
        formatter(metric.value_a),
        formatter(metric.value_b),
        build_tag("div.track.interval", segments),
        build_two_line_cell(*format_difference(metric)),
        build_badge(verdict_label, tone),
    )


def _build_metrics_table(metrics: list[MetricComparison]) -> Markup:
    columns = {
        "Measure": "main.wrap",
        "A": "number",
        "B": "number",
        "": "wide",
        "B against A": "number",
        "Verdict": "",
    }
    return build_table(columns, map(_build_metric_row, metrics))


def _build_behaviour_section(comparison: GateResult) -> list[Markup]:
    metrics = [metric for metric in comparison.metrics if metric.group == "behaviour"]
    significant = [metric for metric in metrics if metric.verdict in SIGNIFICANT_VERDICTS]
    significant.sort(
        key=lambda metric: metric.unit != "share"
    )  # Tool and action rates precede payload sizes.
    if not metrics:
        return []
    is_capped = sum(metric.unit == "share" for metric in metrics) >= MAX_BEHAVIOUR_SHARES
    note = f"Of tools, actions and paths, the {MAX_BEHAVIOUR_SHARES} most frequent are compared"
    section = [build_heading("Behaviour", note if is_capped else None)]
    if significant:
        section.append(_build_metrics_table(significant[:VISIBLE_DIFFERENCE_COUNT]))
    elif any(metric.verdict != "too_few_runs" for metric in metrics):
        section.append(build_tag("p.muted", "No behaviour differs significantly."))
    else:
        section.append(build_tag("p.muted", "Too few runs."))
    if hidden := significant[VISIBLE_DIFFERENCE_COUNT:]:
        section.append(
            build_collapsible(f"{len(hidden):,} more significant differences", _build_metrics_table(hidden))
        )
    if insignificant := [metric for metric in metrics if metric.verdict not in SIGNIFICANT_VERDICTS]:
        summary = f"{len(insignificant):,} more with no significant difference"
        section.append(build_collapsible(summary, _build_metrics_table(insignificant)))
    return section


def build_comparison_report(comparison: GateResult) -> list[Markup]:
    tone = "danger" if comparison.regression else "success" if comparison.conclusive else "warning"
    method = (
        f"The gate is one-sided at {format_percent(comparison.confidence)}, corrected over the gating "
        f"measures. Cost, tokens and latency may rise by {format_percent(comparison.allowance)}."
    )
    return [
        build_notice(f"{gate_report.describe_verdict(comparison)}. {comparison.summary}", tone),
        build_heading("Outcomes", gate_report.describe_sample(comparison).removesuffix(".")),
        _build_metrics_table([metric for metric in comparison.metrics if metric.group == "outcome"]),
        build_tag("p.muted.small", f"{gate_report.describe_sensitivity(comparison)} {method}"),
        *_build_behaviour_section(comparison),
    ]
