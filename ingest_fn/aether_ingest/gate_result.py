"""Combines the rows of a comparison into the gate's verdict, with a summary in English."""

from aether.gate_report import format_metric_label
from aether.wire.comparison import GateOptions, GateResult, MetricComparison

_PHRASE_BY_VERDICT = {"worse": "is worse on", "better": "is better on", "changed": "behaves differently in"}
_MAX_METRICS_PER_CLAUSE = 3


def _list_metric_names(metrics: list[MetricComparison]) -> str:
    labels = [format_metric_label(row.metric) for row in metrics[:_MAX_METRICS_PER_CLAUSE]]
    omitted_count = len(metrics) - len(labels)
    return ", ".join(labels) + (f" and {omitted_count} more" if omitted_count else "")


def _describe_differences(a: str | None, b: str, metrics: list[MetricComparison]) -> str:
    if a is None:
        return f"{b} has no baseline, so only failed cases and minimum scores gate."
    if all(row.verdict == "too_few_runs" for row in metrics):
        if any(row.threshold is not None for row in metrics):
            return "Too few runs to test for a difference, so only the minimums gate."
        return "Too few runs to tell: each variant needs at least 10, of different cases."
    clauses = [
        f"{phrase} {_list_metric_names(rows)}"
        for verdict, phrase in _PHRASE_BY_VERDICT.items()
        if (rows := [row for row in metrics if row.verdict == verdict])
    ]
    if not clauses and any(row.gate == "missing" for row in metrics):
        return f"{a} and {b} cannot be compared on every score."
    if not clauses:
        return f"These runs show no real difference between {a} and {b}."
    return f"Against {a}, {b} {'; '.join(clauses)}."


def build_gate_result(
    a: str | None, b: str, options: GateOptions, metrics: list[MetricComparison], pending_count: int = 0
) -> GateResult:
    """`pending_count` is the number of an experiment's trials that have no result."""
    sentences = [_describe_differences(a, b, metrics)]
    for status, phrase in (
        ("below_minimum", "Short of the minimum:"),
        ("missing", "Missing from too many runs:"),
    ):
        if rows := [row for row in metrics if row.gate == status]:
            sentences.append(f"{phrase} {_list_metric_names(rows)}.")
    if pending_count > 0:
        sentences.append(f"Trials that have not run: {pending_count:,}.")
    statuses = {row.gate for row in metrics}
    runs_a, runs_b = (metrics[0].runs_a, metrics[0].runs_b) if metrics else (0, 0)
    return GateResult(
        **options.model_dump(include=set(GateOptions.model_fields)),
        a=a,
        b=b,
        runs_a=runs_a,
        runs_b=runs_b,
        regression=not statuses.isdisjoint(("regressed", "below_minimum")),
        conclusive=pending_count <= 0 < runs_b and statuses.isdisjoint(("missing", "too_few_runs")),
        summary=" ".join(sentences),
        metrics=metrics,
    )
