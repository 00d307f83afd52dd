"""The page of one experiment: the gate's verdict, and its cases sorted by regression."""

from markupsafe import Markup

from aether.client import ApiError
from aether.wire.error_codes import ErrorCode
from aether.wire.experiments import CaseComparison, CaseComparisonPage, Experiment, ScoreChange
from aether_dashboard.components import collections, forms
from aether_dashboard.components.comparison_report import build_comparison_report
from aether_dashboard.components.experiment_results import (
    CHANGE_BADGES,
    build_status_badges,
    format_progress,
    format_score_value,
)
from aether_dashboard.components.formatting import format_count, format_relative_time, truncate_text
from aether_dashboard.components.markup import (
    build_badge,
    build_empty_state,
    build_heading,
    build_link,
    build_notice,
    build_row_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.payloads import format_value
from aether_dashboard.components.scores import MAX_CHIP_LENGTH
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

PAGE_SIZE = 50
_TONE_BY_DIRECTION = {-1: "danger", 0: "neutral", 1: "success"}


def _build_subtitle(context: PageContext, experiment: Experiment) -> list[object]:
    def link_item(view: str, name: str) -> Markup:
        return build_link(name, build_url(view, context.workflow, name=name))

    return [
        format_count(experiment.case_count, "case"),
        experiment.dataset and [" of ", link_item("dataset", experiment.dataset)],
        experiment.trials > 1 and f", {experiment.trials} trials each",
        experiment.baseline and [", against ", link_item("experiment", experiment.baseline)],
        f" · {format_relative_time(experiment.created_at)}",
        experiment.created_by and f" · by {experiment.created_by}",
    ]


def _build_score_chip(score: ScoreChange) -> Markup:
    text = "error" if score.error_count and score.candidate is None else format_score_value(score.candidate)
    if score.baseline is not None and score.baseline != score.candidate:
        text = f"{format_score_value(score.baseline)} → {text}"
    tone = "warning" if score.error_count else _TONE_BY_DIRECTION[score.direction]
    return build_tag(f"span.chip.{tone}", truncate_text(f"{score.name}: {text}", MAX_CHIP_LENGTH))


def _build_case_item(context: PageContext, name: str, case: CaseComparison) -> Markup:
    url = build_url("experiment_case", context.workflow, name=name, case=case.case_id)
    has_failure = {*case.statuses, *case.baseline_statuses} - {"success"}
    baseline = bool(case.baseline_statuses) and [build_status_badges(case.baseline_statuses), " → "]
    header = build_tag(
        "div.flex-row.wrapping",
        build_badge(*CHANGE_BADGES[case.outcome]),
        build_row_link(case.case_id, url),
        bool(has_failure and case.statuses)
        and build_tag("span.end", baseline, build_status_badges(case.statuses)),
    )
    preview = build_tag("div.line-clamp", format_value(case.input_preview))
    return build_tag(
        "div.list-item.session", header, preview, build_tag("div", map(_build_score_chip, case.scores))
    )


def _build_outcome_links(context: PageContext, page: CaseComparisonPage, selected: str | None) -> Markup:
    labels: dict[str | None, str] = {None: f"All {sum(page.outcome_counts.values()):,}"}
    for outcome, (label, _) in CHANGE_BADGES.items():
        if count := page.outcome_counts.get(outcome):
            labels[outcome] = f"{count:,} {label}"
    return build_tag(
        "div",
        [
            build_tag("span.chip.neutral", build_tag("b", label), aria_current="true")
            if outcome == selected
            else build_tag("a.chip", label, href=context.build_current_url(outcome=outcome, cursor=None))
            for outcome, label in labels.items()
        ],
    )


def _render_cases(context: PageContext, name: str) -> None:
    outcome = next((kind for kind in CHANGE_BADGES if kind == context.get_param("outcome")), None)
    api = collections.create_experiment_api(context)
    page = api.list_case_comparisons(name, outcome=outcome, limit=PAGE_SIZE, cursor=context.cursor)
    items = [_build_case_item(context, name, case) for case in page.items]
    render_html(
        build_heading("Cases", "Largest regression first"),
        _build_outcome_links(context, page, outcome),
        build_tag("div.list-group", items) if items else build_empty_state("No cases"),
    )
    if items:
        render_page_links(context, page, PAGE_SIZE, f"{page.total:,}")


def _delete_experiment(context: PageContext, name: str) -> None:
    try:
        collections.create_experiment_api(context).delete_experiment(name)
    except ApiError as error:
        if error.code == ErrorCode.CONFLICT:
            raise ValueError("it is the baseline of another experiment. Delete that one first.") from None
        raise


def render_page(context: PageContext) -> None:
    with collections.report_missing_item(context, "experiment", "experiment_list"):
        experiment = collections.create_experiment_api(context).get_experiment(
            context.get_param("name") or " "
        )
        name = experiment.name
        collections.render_item_title(
            context, "experiment_list", name, subtitle=_build_subtitle(context, experiment)
        )
        if not experiment.is_complete:
            message = f"Unfinished: it has {format_progress(experiment)}. Run its command again to resume it."
            render_html(build_notice(message, "warning"))
        if experiment.result_count and not context.cursor and not context.get_param("outcome"):
            result = context.workflow_api.compare_experiment(name)
            legend = result.a and build_tag("p.muted.small", f"A is {result.a}, and B is {name}.")
            render_html(build_comparison_report(result), legend)
        _render_cases(context, name)
        if context.has_role("operator"):
            consequence = f"Delete {name} and its {format_count(experiment.result_count, 'result')}?"
            forms.render_confirmation(
                "Delete experiment",
                f"{consequence} This cannot be undone.",
                lambda: _delete_experiment(context, name),
                f"Deleted {name}.",
                key=f"experiment-{name}",
                navigate=lambda: collections.open_view(context, "experiment_list"),
            )
