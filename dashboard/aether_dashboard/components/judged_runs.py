"""Runs with a judge's answers, and its agreement with people's feedback."""

from collections.abc import Sequence

from markupsafe import Markup

from aether.wire.evaluators import Agreement, Evaluation, EvaluationState, JudgedRun
from aether_dashboard.components.formatting import format_count, format_datetime, format_percent
from aether_dashboard.components.markup import Stat, build_badge, build_link, build_tag
from aether_dashboard.components.scores import build_score_chips
from aether_dashboard.urls import WorkflowScoped, build_run_url

MIN_RELIABLE_RUN_COUNT = 30
STATE_LABELS: dict[EvaluationState, str] = {
    "scored": "Scored",
    "failed": "Failed",
    "pending": "Waiting",
    "skipped": "Over budget",
}


def describe_agreement(agreement: Agreement) -> Stat:
    kappa = (
        "no kappa, because every answer was the same"
        if agreement.kappa is None
        else f"kappa {agreement.kappa:.2f} (0 is chance, 1 is perfect)"
    )
    note = f"{agreement.agreed_count:,} of {format_count(agreement.run_count, 'run')}; {kappa}"
    return Stat(
        f"Agreement with people's {agreement.feedback_name}",
        format_percent(agreement.agreed_count / agreement.run_count),
        note + ("; too few runs to rely on" if agreement.run_count < MIN_RELIABLE_RUN_COUNT else ""),
    )


def _build_outcome_badge(item: JudgedRun) -> Markup | None:
    if isinstance(item.value, bool):
        return build_badge("Yes" if item.value else "No", "accent")
    if item.value is not None:
        return build_badge(item.value if isinstance(item.value, str) else f"{item.value:g}", "accent")
    state: EvaluationState = item.state if isinstance(item, Evaluation) else "failed"
    return build_badge(STATE_LABELS[state], "danger" if state == "failed" else "neutral")


def _build_judged_run(scope: WorkflowScoped, item: JudgedRun) -> Markup:
    header = build_tag(
        "div.flex-row",
        _build_outcome_badge(item),
        build_tag("span.grow.truncate", build_link(item.run_id, build_run_url(scope, item.run_id))),
        isinstance(item, Evaluation) and build_tag("span.muted.small", format_datetime(item.updated_at)),
    )
    return build_tag(
        "div.list-item",
        header,
        build_tag(
            "div", f"No score: {item.error}" if item.error else item.reason, style="overflow-wrap:anywhere"
        ),
        item.feedback and build_tag("div.flex-row.muted.small", "People:", build_score_chips(item.feedback)),
    )


def build_judged_runs(scope: WorkflowScoped, items: Sequence[JudgedRun]) -> Markup:
    return build_tag("div.list-group", [_build_judged_run(scope, item) for item in items])
