"""A workflow's cost in a time range: the total, and its split by model and by user."""

from collections.abc import Sequence
from functools import cache, partial

from markupsafe import Markup

from aether.wire.workflows import UsageGrouping, UsageTotals, WorkflowSummary
from aether_dashboard.components import controls
from aether_dashboard.components.formatting import format_count, format_number, format_usd
from aether_dashboard.components.markup import (
    Stat,
    build_bar,
    build_empty_state,
    build_heading,
    build_link,
    build_notice,
    build_stats,
    build_table,
    build_two_line_cell,
    render_html,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import WorkflowScoped, build_url

ROWS_PER_PAGE = 25
_RUN_FILTERS: dict[UsageGrouping, str] = {"model": "model", "user": "user_id"}


def get_cost_stat(cost_usd: float | None, unpriced_call_count: int) -> Stat:
    note = f"excludes {format_count(unpriced_call_count, 'unpriced call')}" if unpriced_call_count else ""
    return Stat("Cost", format_usd(cost_usd), note)


def _build_totals(totals: UsageTotals) -> Markup:
    cached_note = f"{totals.cached_input_tokens:,} cached" if totals.cached_input_tokens else ""
    return build_stats(
        get_cost_stat(totals.cost_usd, totals.unpriced_calls),
        Stat("Calls", format_number(totals.calls)),
        Stat("Input tokens", format_number(totals.input_tokens or None), cached_note),
        Stat("Output tokens", format_number(totals.output_tokens or None)),
    )


def _build_unassessed_notice(workflow: WorkflowSummary) -> Markup | None:
    """The Runs page counts a run when it arrives, and usage when it has been assessed."""
    if not (run_count := workflow.waiting_runs + workflow.set_aside_runs):
        return None
    return build_notice(
        f"These figures exclude runs that are not assessed yet: {run_count:,} in this workflow."
    )


def _build_usage_name(
    workflow: WorkflowScoped, usage: UsageTotals, grouping: UsageGrouping, environment: str | None
) -> Markup:
    runs_url = build_url("runs", workflow, environment=environment, **{_RUN_FILTERS[grouping]: usage.key})
    call_counts = format_count(usage.calls, "call")
    if usage.unpriced_calls:
        call_counts += f", {usage.unpriced_calls:,} unpriced"
    return build_two_line_cell(
        build_link(usage.key, runs_url) if usage.key else f"No {grouping} named", call_counts
    )


def build_usage_table(
    workflow: WorkflowScoped,
    items: Sequence[UsageTotals],
    grouping: UsageGrouping,
    totals: UsageTotals,
    environment: str | None = None,
) -> Markup:
    """The bars show each item's share of the total cost, or of the tokens if nothing has a price."""
    total_tokens = totals.input_tokens + totals.output_tokens
    rows = []
    for item in items:
        token_count = item.input_tokens + item.output_tokens
        bar = (
            build_bar(item.cost_usd, totals.cost_usd)
            if totals.cost_usd
            else build_bar(token_count, total_tokens or 1)
        )
        name = _build_usage_name(workflow, item, grouping, environment)
        rows.append((name, bar, format_number(token_count or None), format_usd(item.cost_usd)))
    return build_table(
        {grouping.capitalize(): "main", "": "wide", "Tokens": "number", "Cost": "number"}, rows
    )


def render_cost_report(context: PageContext) -> None:
    with controls.create_row():
        environment = controls.render_environment_select(context)
        time_range = render_time_range(context)
    # Cached, because the response that has the totals is also the first page of models.
    fetch_usage = cache(partial(context.workflow_api.get_usage, environment=environment, **time_range.bounds))
    totals = fetch_usage("model", limit=ROWS_PER_PAGE, cursor=None).totals
    render_html(
        _build_unassessed_notice(context.workflow),
        _build_totals(totals)
        if totals.calls
        else build_empty_state("No model calls were recorded in this time"),
    )
    for grouping in _RUN_FILTERS if totals.calls else ():
        page = fetch_page(context, partial(fetch_usage, grouping), ROWS_PER_PAGE, grouping)
        table = build_usage_table(context.workflow, page.items, grouping, totals, environment)
        render_html(build_heading(f"By {grouping}"), table, page.links)
