"""Workflows' counters and gauges in the Prometheus text format, version 0.0.4."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple, TypedDict, get_args

from aether.wire.alerts import AlertType
from aether.wire.monitors import MonitorSeverity

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LATENCY_BUCKET_PREFIX = "latency_le_"


# The type and the help text of each metric family.
FAMILIES = {
    "aether_runs_total": ("counter", "Assessed runs."),
    "aether_run_failures_total": ("counter", "Runs with the status failed."),
    "aether_tool_calls_total": ("counter", "Tool calls."),
    "aether_tool_errors_total": ("counter", "Tool calls that failed."),
    "aether_run_latency_seconds": ("histogram", "The latency of runs."),
    "aether_cost_usd_total": ("counter", "The cost of the model calls that have a price, in US dollars."),
    "aether_unpriced_calls_total": ("counter", "Model calls with no known price."),
    "aether_tokens_total": ("counter", "Tokens of model calls."),
    "aether_score_mean": ("gauge", "The mean of the numeric scores of the last hour."),
    "aether_recent_scores": ("gauge", "The number of scores in the last hour, by label."),
    "aether_open_alerts": ("gauge", "Alerts that are open, acknowledged or snoozed."),
    "aether_queued_runs": ("gauge", "Runs that wait for assessment, up to 100000."),
    "aether_queue_lag_seconds": ("gauge", "How long the oldest queued run has waited."),
}
FAMILIES_BY_TOTAL = {
    "runs": "aether_runs_total",
    "failures": "aether_run_failures_total",
    "cost_usd": "aether_cost_usd_total",
    "unpriced_calls": "aether_unpriced_calls_total",
}
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

type Labels = dict[str, str]


class Counters(TypedDict):
    environment: str
    totals: dict[str, float]
    calls_by_tool: dict[str, int]
    errors_by_tool: dict[str, int]


class RecentScores(TypedDict):
    name: str
    environment: str
    label: str | None
    count: int
    mean: float | None


class AlertCount(TypedDict):
    type: str
    severity: str
    count: int


class WorkflowMetrics(TypedDict):
    tenant_id: str
    workflow_id: str
    counters: list[Counters]
    scores: list[RecentScores]
    alerts: list[AlertCount]
    queued_runs: int
    queue_lag_seconds: float


class Sample(NamedTuple):
    family: str
    labels: Labels
    value: float
    suffix: str = ""


def _iterate_latency_samples(totals: dict[str, float], labels: Labels) -> Iterator[Sample]:
    family = "aether_run_latency_seconds"
    bucket_counts = {
        int(name.removeprefix(LATENCY_BUCKET_PREFIX)) / 1000: count
        for name, count in totals.items()
        if name.startswith(LATENCY_BUCKET_PREFIX)
    }
    for bound, count in sorted(bucket_counts.items()):
        yield Sample(family, labels | {"le": str(bound)}, count, "_bucket")
    yield Sample(family, labels | {"le": "+Inf"}, totals["latency_count"], "_bucket")
    yield Sample(family, labels, totals["latency_ms"] / 1000, "_sum")
    yield Sample(family, labels, totals["latency_count"], "_count")


def _iterate_counter_samples(counters: Counters, labels: Labels) -> Iterator[Sample]:
    totals = counters["totals"]
    for name, family in FAMILIES_BY_TOTAL.items():
        yield Sample(family, labels, totals[name])
    for direction in ("input", "output"):
        yield Sample("aether_tokens_total", labels | {"direction": direction}, totals[f"{direction}_tokens"])
    for tool, count in counters["calls_by_tool"].items():
        yield Sample("aether_tool_calls_total", labels | {"tool": tool}, count)
    for tool, count in counters["errors_by_tool"].items():
        yield Sample("aether_tool_errors_total", labels | {"tool": tool}, count)
    yield from _iterate_latency_samples(totals, labels)


def _iterate_workflow_samples(metrics: WorkflowMetrics) -> Iterator[Sample]:
    labels = {"tenant_id": metrics["tenant_id"], "workflow_id": metrics["workflow_id"]}
    for counters in metrics["counters"]:
        yield from _iterate_counter_samples(counters, labels | {"environment": counters["environment"]})
    for scores in metrics["scores"]:
        score_labels = labels | {"environment": scores["environment"], "score": scores["name"]}
        if scores["mean"] is not None:
            yield Sample("aether_score_mean", score_labels, scores["mean"])
        if scores["label"] != "":  # Prometheus treats an empty label as absent, which numbers use.
            yield Sample(
                "aether_recent_scores", score_labels | {"label": scores["label"] or ""}, scores["count"]
            )
    alert_counts = dict.fromkeys(product(get_args(AlertType), get_args(MonitorSeverity)), 0) | {
        (alerts["type"], alerts["severity"]): alerts["count"] for alerts in metrics["alerts"]
    }
    for (alert_type, severity), count in alert_counts.items():
        yield Sample("aether_open_alerts", labels | {"type": alert_type, "severity": severity}, count)
    yield Sample("aether_queued_runs", labels, metrics["queued_runs"])
    yield Sample("aether_queue_lag_seconds", labels, metrics["queue_lag_seconds"])


def format_metrics(workflows: list[WorkflowMetrics]) -> str:
    lines_by_family = {
        family: [f"# HELP {family} {help_text}\n# TYPE {family} {metric_type}\n"]
        for family, (metric_type, help_text) in FAMILIES.items()
    }
    for metrics in workflows:
        for family, labels, value, suffix in _iterate_workflow_samples(metrics):
            pairs = ",".join(f'{name}="{text.translate(_LABEL_ESCAPES)}"' for name, text in labels.items())
            lines_by_family[family].append(f"{family}{suffix}{{{pairs}}} {value}\n")
    return "".join(line for lines in lines_by_family.values() for line in lines)
