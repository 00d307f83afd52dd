"""The Evaluators page: a workflow's LLM judges, their results, and their agreement with people."""

from datetime import UTC, datetime, timedelta
from typing import Literal

import streamlit as st
from markupsafe import Markup

from aether.typed_client import EvaluatorApi
from aether.wire.evaluators import EvaluationState, Evaluator, JudgeModel
from aether_dashboard.components import controls, forms
from aether_dashboard.components.evaluator_form import render_evaluator_form
from aether_dashboard.components.formatting import format_clock_time, format_count, format_usd, truncate_text
from aether_dashboard.components.judged_runs import STATE_LABELS, build_judged_runs, describe_agreement
from aether_dashboard.components.markup import (
    Stat,
    build_badge,
    build_empty_state,
    build_link,
    build_notice,
    build_row_link,
    build_stats,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.page_context import PageContext
from aether_dashboard.time_range import get_day_start
from aether_dashboard.urls import build_url

PAGE_SIZE = 20
MAX_COUNTED_RUNS = 10_000
FILTER_LABELS: dict[EvaluationState | Literal[""], str] = {"": "All"}
FILTER_LABELS.update(STATE_LABELS.items())


def _build_model_notice(model: JudgeModel | None) -> Markup | None:
    if model is None:
        message = (
            "No model is configured, so no run is judged and nothing is sent. "
            "An admin can set AETHER_LLM_BASE_URL and AETHER_LLM_MODEL on the server."
        )
        return build_notice(message, "warning")
    if model.is_priced:
        return None
    return build_notice(
        f"The price of {model.name} is unknown, so spending is counted at a high assumed price. "
        "An admin can set the real one in AETHER_MODEL_PRICES."
    )


def _format_budget_reset() -> str:
    """A budget covers one UTC day."""
    return format_clock_time(
        get_day_start(datetime.now(UTC).date() + timedelta(days=1), UTC), omit_today=True
    )


def _build_badges(evaluator: Evaluator) -> list[object]:
    failed_count = evaluator.counts["failed"]
    return [
        evaluator.paused and build_badge("paused"),
        evaluator.budget_exhausted and build_badge(f"over budget until {_format_budget_reset()}", "warning"),
        failed_count > 0 and build_badge(f"{failed_count:,} failed", "danger"),
    ]


def _describe_sample(evaluator: Evaluator) -> str:
    environment = f" in {evaluator.environment}" if evaluator.environment else ""
    return f"Samples {100 * evaluator.sample_rate:g}% of runs{environment}"


def _list_stats(evaluator: Evaluator) -> list[Stat]:
    total = sum(evaluator.counts.values())
    sampled = f"of {'the latest ' if total >= MAX_COUNTED_RUNS else ''}{format_count(total, 'sampled run')}"
    no_agreement = Stat("Agreement with people", "–", "No run has both this judge's answer and feedback yet")
    return [
        Stat("Scored", f"{evaluator.counts['scored']:,}", sampled),
        Stat(
            "Daily budget spent",
            format_usd(evaluator.spent_today_usd),
            f"of {format_usd(evaluator.daily_budget_usd)}, until {_format_budget_reset()}",
        ),
        *([describe_agreement(agreement) for agreement in evaluator.agreements] or [no_agreement]),
    ]


def _build_card(context: PageContext, evaluator: Evaluator) -> Markup:
    url = build_url("evaluators", context.workflow, evaluator=evaluator.name)
    header = build_tag("div.flex-row", build_row_link(evaluator.name, url), _build_badges(evaluator))
    prompt = build_tag("div.muted", f"{_describe_sample(evaluator)} · {truncate_text(evaluator.prompt, 200)}")
    return build_tag("div.card", header, prompt, build_stats(*_list_stats(evaluator)))


def _render_actions(api: EvaluatorApi, evaluator: Evaluator) -> None:
    counts = api.get_evaluator(evaluator.name).counts  # A retry ignores the time range.
    unscored_count = counts["failed"] + counts["skipped"]
    with controls.create_row():
        should_toggle = st.button("Resume" if evaluator.paused else "Pause")
        should_retry = st.button("Retry unscored runs", disabled=not unscored_count)
        forms.render_confirmation(
            "Delete",
            f"Delete {evaluator.name}, its prompt and its agreement? Its scores stay with their runs. "
            "This cannot be undone.",
            lambda: api.delete_evaluator(evaluator.name),
            "Deleted.",
            key=f"evaluator-{evaluator.name}",
            navigate=lambda: controls.update_query(evaluator=None, tab=None, state=None),
        )
    with controls.report_errors("change the evaluator"):
        if should_toggle:
            saved = api.update_evaluator(evaluator.build_definition(paused=not evaluator.paused))
            controls.rerun_with_toast("Paused." if saved.paused else "Resumed.")
        if should_retry:
            queued_count = api.retry_evaluations(evaluator.name).queued
            controls.rerun_with_toast(f"Queued {format_count(queued_count, 'run')} again.")


def _render_results(context: PageContext, api: EvaluatorApi, evaluator: Evaluator) -> None:
    state = controls.render_select(context, "state", "Outcome", FILTER_LABELS, width=170)
    page = api.list_evaluations(
        evaluator.name,
        state=state or None,
        **context.time_range.bounds,
        limit=PAGE_SIZE,
        cursor=context.cursor,
    )
    if not page.items:
        render_html(
            build_empty_state("No sampled run matches", "It samples the runs that arrive after it is saved.")
        )
        return
    render_html(build_judged_runs(context.workflow, page.items))
    total = sum(evaluator.counts.values())
    suffix = " or more" if total >= MAX_COUNTED_RUNS else ""
    render_page_links(context, page, PAGE_SIZE, f"{evaluator.counts[state] if state else total:,}{suffix}")


def _render_evaluator(context: PageContext, api: EvaluatorApi, evaluator: Evaluator) -> None:
    render_html(
        build_tag("p", evaluator.prompt, style="white-space:pre-wrap;overflow-wrap:anywhere"),
        build_stats(*_list_stats(evaluator)),
    )
    if context.has_role("operator"):
        _render_actions(api, evaluator)
        if controls.render_tabs(context, {"results": "Results", "edit": "Edit"}) == "edit":
            render_evaluator_form(context, api, evaluator)
            return
    _render_results(context, api, evaluator)


def render_page(context: PageContext) -> None:
    api = EvaluatorApi(context.api.client, context.workflow.tenant_id, context.workflow.workflow_id)
    evaluators, name = api.list_evaluators(**context.time_range.bounds), context.get_param("evaluator")
    list_link = build_link("Evaluators", build_url("evaluators", context.workflow))
    notice = _build_model_notice(evaluators.model)
    if evaluator := next((item for item in evaluators.items if item.name == name), None):
        render_title(
            evaluator.name,
            _build_badges(evaluator),
            breadcrumbs=list_link,
            subtitle=_describe_sample(evaluator),
        )
        render_html(notice)
        render_time_range(context)
        _render_evaluator(context, api, evaluator)
    elif name:
        render_html(build_empty_state("There is no such evaluator", "Go to ", list_link))
    elif context.get_param("new") and context.has_role("operator"):
        render_title("New evaluator", breadcrumbs=list_link)
        render_html(notice)
        render_evaluator_form(context, api, None)
    else:
        judge = evaluators.model.name if evaluators.model else "A model"
        render_workflow_title(context.workflow, "Evaluators", f"{judge} judges a sample of runs")
        with controls.create_row():
            if context.has_role("operator"):
                st.button(
                    "New evaluator", type="primary", on_click=controls.update_query, kwargs={"new": "1"}
                )
            render_time_range(context)
        description = "Ask a question about each run, try it on ten stored runs, and save it."
        cards = [_build_card(context, item) for item in evaluators.items]
        render_html(notice, cards or build_empty_state("No evaluators", description))
