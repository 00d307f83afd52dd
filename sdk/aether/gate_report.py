"""The gate's verdict as text and Markdown, for commands, pytest, pull requests and the dashboard."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal

from aether.wire.comparison import GateResult, MetricComparison

MAX_QUOTED_CHARACTERS = 200
_METRIC_LABELS = {"cost_usd": "cost", "latency_ms": "latency", "tool_transition": "path"}
_GATE_LABELS = {
    "passed": "passed",
    "regressed": "FAILED",
    "below_minimum": "FAILED: short of minimum",
    "missing": "MISSING",
    "too_few_runs": "too few runs",
    None: "",
}


def format_metric_label(metric_name: str) -> str:
    """Return `metric_name` as words. What follows its prefix comes from the agent, and is unchanged."""
    prefix, suffix = re.split(r"(?=: | → |$)", metric_name, maxsplit=1)
    return _METRIC_LABELS.get(prefix, prefix.replace("_", " ")) + suffix


def format_metric_value(value: float | None, unit: str, sign: str = "") -> str:
    if value is None:
        return "unknown"
    if unit == "share":
        return format(value, sign + ".1%")
    if abs(value) >= 100:
        return format(value, sign + ",.0f")
    return format(Decimal(f"{round(value, 12):.3g}"), sign + "f")


def _format_interval(metric: MetricComparison) -> str:
    if metric.low is None or metric.high is None:
        return ""
    if metric.high - metric.low <= 1e-7 * abs(metric.value_a or 1):  # The values have no variance.
        return format_metric_value(metric.difference, metric.unit, "+")
    return " to ".join(format_metric_value(bound, metric.unit, "+") for bound in (metric.low, metric.high))


def _format_gate(metric: MetricComparison) -> str:
    if metric.gate == "below_minimum":
        threshold = 1 if metric.threshold is None else metric.threshold
        return f"{_GATE_LABELS[metric.gate]} {format_metric_value(threshold, metric.unit)}"
    return _GATE_LABELS[metric.gate]


METRIC_COLUMNS: Mapping[str, Callable[[MetricComparison], str]] = {
    "metric": lambda metric: metric.metric,
    "a": lambda metric: format_metric_value(metric.value_a, metric.unit),
    "b": lambda metric: format_metric_value(metric.value_b, metric.unit),
    "b minus a": _format_interval,
    "verdict": lambda metric: metric.verdict.replace("_", " "),
    "gate": _format_gate,
}


def select_reported_metrics(result: GateResult) -> list[MetricComparison]:
    return [metric for metric in result.metrics if metric.group == "outcome" or metric.verdict == "changed"]


def describe_verdict(result: GateResult) -> str:
    if result.regression:
        return "The gate failed"
    return "The gate passed" if result.conclusive else "The gate is inconclusive"


def describe_sample(result: GateResult) -> str:
    if result.a is None:
        return f"{result.runs_b:,} runs."
    case_count = result.metrics[0].paired_cases if result.metrics else None
    pairing = f"paired on {case_count:,} cases" if case_count else "unpaired"
    return f"{result.runs_a:,} against {result.runs_b:,} runs, {pairing}."


def describe_sensitivity(result: GateResult, quote_name: Callable[[str], str] = str) -> str:
    """Say how large a change in success or a score the gate would probably have found. Empty with no test."""
    sizes = [
        (
            f"{round(100 * size, 1 if size < 0.1 else None)} points"
            if metric.unit == "share"
            else format_metric_value(size, "mean")
        )
        + f" in {quote_name(format_metric_label(metric.metric))}"
        for metric in result.metrics
        if metric.gate
        and (size := metric.detectable_difference) is not None
        and size > 1e-6 * abs(metric.value_a or 1)
        and metric.metric.startswith(("success_rate", "score: "))
    ]
    if not sizes:
        return ""
    return f"This sample would show, 4 times in 5, a change of {', '.join(sizes)}. A smaller one may pass."


def quote_markdown(text: str) -> str:
    """Return `text` as a code span, in which a pull request renders no markup, link or mention."""
    if len(text) > MAX_QUOTED_CHARACTERS:
        text = text[: MAX_QUOTED_CHARACTERS - 1] + "…"
    text = "".join(character if character.isprintable() else " " for character in text).strip()
    # A table splits its cells before it parses code spans, and parsers disagree about `\\|`.
    text = text.replace("\\|", "\\ |").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def format_markdown(result: GateResult) -> str:
    subject = quote_markdown(result.b) + (f" against {quote_markdown(result.a)}" if result.a else "")
    columns: Mapping[str, Callable[[MetricComparison], str]] = {
        **METRIC_COLUMNS,
        "metric": lambda metric: quote_markdown(metric.metric),
    }
    table = format_markdown_table(
        ("Metric", "Baseline", "Candidate", "Difference", "Verdict", "Gate"),
        ([get_cell(metric) for get_cell in columns.values()] for metric in select_reported_metrics(result)),
    )
    method = f"One-sided at {100 * result.confidence:g}%; "
    method += f"cost, tokens and latency may rise by {result.allowance:.0%}."
    notes = filter(None, (describe_sample(result), method, describe_sensitivity(result, quote_markdown)))
    return f"### {describe_verdict(result)}: {subject}\n\n{table}\n\n{' '.join(notes)}\n"
