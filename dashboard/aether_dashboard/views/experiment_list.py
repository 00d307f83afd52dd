"""The Experiments page: a workflow's experiments, each with the gate's verdict."""

from markupsafe import Markup

from aether.wire.experiments import Experiment
from aether_dashboard.components.collections import create_experiment_api
from aether_dashboard.components.experiment_results import build_status_badges, format_progress
from aether_dashboard.components.formatting import format_count, format_relative_time, format_usd
from aether_dashboard.components.markup import (
    build_badge,
    build_empty_state,
    build_link,
    build_row_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

PAGE_SIZE = 10  # each one needs a comparison


def _fetch_verdict(context: PageContext, experiment: Experiment) -> tuple[Markup | None, str]:
    if not experiment.is_complete:
        return build_badge("unfinished", "neutral"), f"It has {format_progress(experiment)}."
    result = context.workflow_api.compare_experiment(experiment.name)
    if result.regression:
        return build_badge("gate failed", "danger"), result.summary
    badge = build_badge("gate passed", "success") if result.conclusive else build_badge("inconclusive")
    return badge, result.summary


def _build_item(context: PageContext, experiment: Experiment, badge: Markup | None, summary: str) -> Markup:
    header = build_tag(
        "div.flex-row.wrapping",
        build_row_link(experiment.name, build_url("experiment", context.workflow, name=experiment.name)),
        badge,
        build_tag("span.end.muted.small", format_relative_time(experiment.created_at)),
    )
    figures = [
        format_count(experiment.case_count, "case")
        + (f" of {experiment.dataset}" if experiment.dataset else ""),
        *([format_count(experiment.trials, "trial")] if experiment.trials > 1 else []),
        *([format_usd(experiment.cost_usd)] if experiment.cost_usd is not None else []),
    ]
    footer = build_tag(
        "div.flex-row.wrapping",
        build_tag("span.muted.small", " · ".join(figures)),
        build_status_badges(experiment.status_counts),
    )
    return build_tag("div.list-item.session", header, build_tag("div", summary), footer)


def render_page(context: PageContext) -> None:
    workflow, dataset = context.workflow, context.get_param("dataset")
    render_workflow_title(workflow, "Experiments")
    time_range = render_time_range(context)
    if dataset:
        all_link = build_link("Show all", build_url("experiment_list", workflow))
        render_html(build_tag("p.muted", f"Only those on the dataset {dataset}. ", all_link))
    page = create_experiment_api(context).list_experiments(
        dataset=dataset, **time_range.bounds, limit=PAGE_SIZE, cursor=context.cursor
    )
    if not page.items:
        command = "aether-observer experiment run TENANT WORKFLOW NAME --from-runs --task agent.py:answer"
        description = ["Run new code on recorded inputs with ", build_tag("code", command)]
        title = "No experiments in this time" if time_range.is_bounded else "No experiments"
        render_html(build_empty_state(title, description))
        return
    items = [_build_item(context, item, *_fetch_verdict(context, item)) for item in page.items]
    render_html(build_tag("div.list-group", items))
    render_page_links(context, page, PAGE_SIZE, f"{page.total:,}")
