"""A table of runs."""

from markupsafe import Markup

from aether.wire.assessment import Severity
from aether.wire.history import RunMeasures, RunSummary
from aether_dashboard.components.formatting import (
    format_datetime,
    format_duration,
    format_label,
    format_number,
    format_usd,
)
from aether_dashboard.components.highlighting import mark_spans
from aether_dashboard.components.markup import build_badge, build_row_link, build_table, build_tag
from aether_dashboard.components.scores import build_score_chips
from aether_dashboard.components.verdicts import build_verdict_badge
from aether_dashboard.urls import WorkflowScoped, build_run_url


def get_total_tokens(usage: RunSummary | RunMeasures) -> int | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return usage.input_tokens + usage.output_tokens


def build_assessment_badges(run: RunSummary) -> list[Markup | None]:
    """An unassessed run gets its own badge, to distinguish it from a run without findings."""
    if not run.assessed:
        return [build_badge("not assessed")]
    return [
        build_badge(run.severity) if run.severity != Severity.INFO else None,
        build_verdict_badge(run.guardrail_verdict, run.guardrail_stopped),
    ]


def _build_text_line(label: str, content: object) -> Markup:
    return build_tag("div.run-text", build_tag("span.muted.small", label), build_tag("span", content))


def _build_run_cell(run: RunSummary, url: str) -> list[object]:
    details = " · ".join([format_datetime(run.started_at), *map(format_label, run.signal_kinds)])
    return [
        build_tag("div.run-title", build_row_link(run.run_id, url), build_tag("span.muted.small", details)),
        run.input_preview and _build_text_line("Input", run.input_preview),
        run.output_preview and _build_text_line("Answer", run.output_preview),
        run.snippet and _build_text_line("Match", mark_spans(run.snippet.text, run.snippet.matches)),
        run.scores and build_tag("div.run-scores", build_score_chips(run.scores)),
    ]


def build_runs_table(workflow: WorkflowScoped, runs: list[RunSummary], **filter_params: object) -> Markup:
    """Each row opens its run with `filter_params`, from which that page finds the next run."""
    columns = {
        "Run": "main.wrap",
        "Status": "",
        "Findings": "",
        "Steps": "number.step-count",
        "Latency": "number",
        "Tokens": "number.wide-screen-only",
        "Cost": "number",
    }
    rows = [
        (
            _build_run_cell(run, build_run_url(workflow, run.attempt_id or run.run_id, **filter_params)),
            [build_badge(run.status), run.incomplete and build_badge("incomplete", "warning")],
            build_assessment_badges(run),
            format_number(run.step_count),
            format_duration(run.latency_ms),
            format_number(get_total_tokens(run)),
            format_usd(run.cost_usd),
        )
        for run in runs
    ]
    return build_tag("div.runs", build_table(columns, rows))
