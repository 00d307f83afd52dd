"""The Decisions page: the opportunity-cost ranking, the list of decisions, or one decision."""

from datetime import date
from functools import partial

from markupsafe import Markup

from aether.wire.stored_decisions import OpportunityCost, StoredDecision
from aether_dashboard.components import controls
from aether_dashboard.components.decision_detail import render_decision
from aether_dashboard.components.decision_graph import (
    build_decision_list_url,
    build_decision_url,
    build_opportunity_cost_badge,
    format_cost,
)
from aether_dashboard.components.formatting import UNKNOWN_VALUE, format_date, format_datetime, format_number
from aether_dashboard.components.markup import (
    SparklineBar,
    build_badge,
    build_bar,
    build_empty_state,
    build_row_link,
    build_sparkline,
    build_table,
    build_tag,
    build_two_line_cell,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.time_axis import list_sparkline_days
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import WorkflowScoped

PAGE_SIZE = 50


def _build_empty_state(is_filtered: bool) -> Markup:
    if is_filtered:
        return build_empty_state("No decision matches", "Widen the time range, or remove a filter.")
    return build_empty_state("No decisions", "An agent records one with aether.record_decision(...).")


def _describe_scope(scope: WorkflowScoped) -> str:
    return f"{scope.tenant_id} / {scope.workflow_id or 'no workflow'}"


def _build_ranking_row(
    context: PageContext, item: OpportunityCost, max_cost: float, days: list[date]
) -> tuple[object, ...]:
    list_url = build_decision_list_url(item, name=item.name, action=item.chosen_action)
    details = [_describe_scope(item), item.name]
    if unpriced_count := item.decisions - item.priced_decisions:
        details.append(f"{unpriced_count:,} unpriced")
    if context.is_simulated(item):
        details.append("simulated")
    savings = dict.fromkeys(days, 0) | {totals.day: totals.left_on_table for totals in item.days}
    daily_bars = [
        SparklineBar(savings[day], None, f"{format_date(day)}: {format_cost(savings[day])}") for day in days
    ]
    return (
        build_two_line_cell(build_row_link(item.chosen_action, list_url), " · ".join(details)),
        build_tag("div.truncate.name", item.cheapest_alternative or UNKNOWN_VALUE),
        build_sparkline(daily_bars),
        format_number(item.decisions),
        build_bar(item.left_on_table, max_cost, "warning"),
        format_cost(item.left_on_table),
    )


def _render_ranking_tab(context: PageContext) -> None:
    with controls.create_row():
        scope = controls.render_scope_select(context, has_no_workflow_option=True)
        time_range = render_time_range(context)
    page = fetch_page(
        context, partial(context.api.list_opportunity_costs, **scope, **context.series_range), PAGE_SIZE
    )
    if not page.items:
        render_html(_build_empty_state(time_range.is_bounded))
        return
    max_cost = max(item.left_on_table or 0 for item in page.items)
    columns = {
        "Chosen": "main",
        "Cheaper choice": "",
        "By day": "wide-screen-only",
        "Decisions": "number",
        "": "wide",
        "Potential saving": "number",
    }
    note = "What each choice cost above its cheapest alternative, summed, in the agent's own unit of cost."
    days = list_sparkline_days([totals.day for item in page.items for totals in item.days])
    rows = [_build_ranking_row(context, item, max_cost, days) for item in page.items]
    render_html(build_tag("p.muted", note), build_table(columns, rows), page.links)


def _build_decision_row(decision: StoredDecision) -> tuple[object, ...]:
    priced_alternatives = [item for item in decision.opportunity_costs if item.opportunity_cost is not None]
    cheapest = min(priced_alternatives, key=lambda item: item.opportunity_cost or 0, default=None)
    parts = (format_datetime(decision.decided_at), decision.name, _describe_scope(decision), decision.run_id)
    details = " · ".join(filter(None, parts))
    return (
        build_two_line_cell(build_row_link(decision.chosen["action"], build_decision_url(decision)), details),
        format_cost(decision.chosen.get("cost")),
        cheapest and build_tag("div.truncate.name", cheapest.action),
        [
            cheapest and build_opportunity_cost_badge(cheapest.opportunity_cost),
            decision.replay_count > 0 and build_badge("replayed", "accent"),
        ],
    )


def _render_list_tab(context: PageContext) -> None:
    with controls.create_row():
        scope = controls.render_scope_select(context, has_no_workflow_option=True)
        name = controls.render_text_input(context, "name", "Decision", placeholder="Any") or None
        action = controls.render_text_input(context, "action", "Chosen action", placeholder="Any") or None
        run_id = controls.render_text_input(context, "of_run", "Run", placeholder="Any") or None
        time_range = render_time_range(context)
    list_decisions = partial(
        context.api.list_decisions, **scope, **time_range.bounds, name=name, action=action, run_id=run_id
    )
    page = fetch_page(context, list_decisions, PAGE_SIZE)
    if not page.items:
        render_html(_build_empty_state(any((time_range.is_bounded, name, action, run_id))))
        return
    columns = {"Chosen": "main", "Cost": "number", "Cheapest alternative": "", "": ""}
    render_html(build_table(columns, map(_build_decision_row, page.items)), page.links)


def render_page(context: PageContext) -> None:
    if decision_id := context.get_param("decision"):
        render_decision(context, decision_id)
        return
    render_title("Decisions")
    match controls.render_tabs(context, {"ranking": "Opportunity cost", "list": "Each decision"}):
        case "ranking":
            _render_ranking_tab(context)
        case "list":
            _render_list_tab(context)
