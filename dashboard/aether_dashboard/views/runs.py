"""The Runs page: a workflow's runs, with filters, totals and a CSV download."""

import json
from functools import partial

import streamlit as st
from markupsafe import Markup

from aether.client import ApiError
from aether.wire.assessment import Severity, Verdict
from aether.wire.error_codes import ErrorCode
from aether.wire.history import HistoryTotals, RunSummary
from aether.wire.run import Status
from aether_dashboard.components import controls
from aether_dashboard.components.cost_report import get_cost_stat
from aether_dashboard.components.dataset_forms import build_add_link
from aether_dashboard.components.filters import (
    LIST_FILTER_LABELS,
    get_filter_params,
    parse_run_filters,
)
from aether_dashboard.components.formatting import (
    compute_ratio,
    format_duration,
    format_number,
    format_percent,
)
from aether_dashboard.components.markup import (
    Stat,
    build_empty_state,
    build_link,
    build_stats,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.runs_table import build_runs_table
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.csv_export import CSV_EXPORT_PATH, MAX_CSV_ROWS
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

PAGE_SIZE = 50
MAX_SEARCH_LENGTH = 500
FILTER_PLACEHOLDERS = {"metadata": "key=value", "score": "name<0.5"}
SCORE_FILTER_LABELS = {
    "thumbs=true": "thumbs up",
    "thumbs<1": "any thumbs down",
    "!thumbs": "no thumbs yet",
}
FILTER_HELP = "Write a score as quality, !quality, quality<0.5 or label=refund. "
ENUM_FILTER_OPTIONS = {
    "status": [status.value for status in Status],
    "severity": [severity.value for severity in Severity if severity is not Severity.UNKNOWN],
    "verdict": [verdict.value for verdict in Verdict],
}


def get_totals_stats(totals: HistoryTotals) -> list[Stat]:
    outcomes = f"{totals.stopped:,} stopped, {totals.violating - totals.stopped:,} not stopped"
    return [
        Stat("Runs", f"{totals.runs:,}+", "figures cover the newest")
        if totals.capped
        else Stat("Runs", f"{totals.runs:,}"),
        Stat("Success", format_percent(compute_ratio(totals.successes, totals.runs))),
        Stat("Flagged", format_number(totals.flagged), "medium or above"),
        Stat("Broke a rule", format_number(totals.violating), outcomes if totals.violating else ""),
        Stat(
            "Median latency",
            format_duration(totals.median_latency_ms),
            f"p95 {format_duration(totals.p95_latency_ms)}",
        ),
        get_cost_stat(totals.cost_usd, totals.unpriced_calls),
    ]


def list_score_filters(runs: list[RunSummary]) -> list[str]:
    """Suggest filters for the scores of `runs`: has, lacks, and each label."""
    filters = set()
    for run in runs:
        for name, value in run.scores.items():
            quoted_name = json.dumps(name, ensure_ascii=False) if set(name) & set('"!<=>') else name
            filters |= {quoted_name, f"!{quoted_name}"}
            if isinstance(value, str):
                filters.add(f"{quoted_name}={value}")
    return sorted(filters, key=lambda text: (text.removeprefix("!"), text.startswith("!")))


def _format_filter_value(name: str, value: str) -> str:
    if name != "score":
        return value
    return SCORE_FILTER_LABELS.get(value) or (f"no {value[1:]}" if value.startswith("!") else value)


def _fetch_filter_options(context: PageContext) -> dict[str, list[str]]:
    options = {"tool": context.fetch_fact_values("tool"), "score": list(SCORE_FILTER_LABELS)}
    options["score"] += list_score_filters(context.workflow_api.list_runs(limit=200).items)
    for variant in context.workflow_api.list_variants().items:
        options.setdefault(variant.by, []).append(variant.value)
    return options


def _render_filter_panel(context: PageContext) -> None:
    panel = st.popover("Filters", icon=":material/tune:", key="filters", on_change="rerun")
    with panel, st.container(horizontal=True, width=630):
        for name, options in ENUM_FILTER_OPTIONS.items():
            controls.render_multiselect(context, name, name.capitalize(), options, width=200)
        options_by_filter = _fetch_filter_options(context) if panel.open else {}
        for name, label in LIST_FILTER_LABELS.items():
            options = options_by_filter.get(name, [])
            controls.render_multiselect(
                context,
                name,
                label,
                options,
                accept_new_options=True,
                placeholder=FILTER_PLACEHOLDERS.get(name, "Any"),
                format_func=partial(_format_filter_value, name),
                width=200,
            )
        st.caption("The suggestions come from recent runs. Type any other value.")


def _build_filter_chips(context: PageContext) -> list[Markup]:
    """Build a chip for each active filter of the panel. Clicking a chip removes its filter."""
    return [
        build_tag(
            "a.chip",
            f"{LIST_FILTER_LABELS.get(name, name.capitalize())}: "
            + ", ".join(_format_filter_value(name, value) for value in values)
            + " ×",
            href=context.build_current_url(**{name: None, "cursor": None}),
            title="Remove this filter",
        )
        for name, values in get_filter_params(context.query).items()
        if name != "text"
    ]


def _build_download_link(context: PageContext) -> Markup:
    url = CSV_EXPORT_PATH + build_url(
        None, context.workflow, **get_filter_params(context.query), **context.time_range.to_params()
    ).removeprefix("/")
    return build_tag("a", "Download CSV", href=url, title=f"The newest {MAX_CSV_ROWS:,} runs that match")


def render_page(context: PageContext) -> None:
    workflow = context.workflow
    render_workflow_title(workflow, "Runs")
    with controls.create_row():
        controls.render_text_input(
            context,
            "text",
            "Search",
            placeholder='Words, "a phrase" or an id',
            icon=":material/search:",
            max_chars=MAX_SEARCH_LENGTH,
        )
        _render_filter_panel(context)
        time_range = render_time_range(context)
    if chips := _build_filter_chips(context):
        render_html(build_tag("div", chips))
    filters = parse_run_filters(context.query, time_range)
    clear_link = build_link("Clear the filters", build_url("runs", workflow, period=None))
    try:
        page = context.workflow_api.list_runs(limit=PAGE_SIZE, cursor=context.cursor, **filters)
    except ApiError as error:
        if error.code != ErrorCode.INVALID_REQUEST:
            raise
        render_html(build_empty_state("A filter is not valid", FILTER_HELP, clear_link))
        return
    if not page.items:
        render_html(build_empty_state("No runs match", clear_link))
        return
    totals = context.workflow_api.get_history_totals(**filters)
    render_html(
        build_stats(*get_totals_stats(totals)),
        build_tag(
            "div.heading",
            build_tag("span.muted", "Newest first"),
            build_tag(
                "span.flex-row.wrapping",
                build_add_link(context, **get_filter_params(context.query)),
                _build_download_link(context),
            ),
        ),
        build_runs_table(workflow, page.items, **get_filter_params(context.query)),
    )
    render_page_links(context, page, PAGE_SIZE, f"{totals.runs:,}{'+' if totals.capped else ''}")
