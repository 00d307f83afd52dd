"""The Workflow page: one workflow's timeline, transition graph, facts and cost."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import batched
from typing import NamedTuple

import streamlit as st
from markupsafe import Markup

from aether.typed_client import iterate_items
from aether.wire.facts import FactHistory, FactPage, Graph, GraphDimension
from aether.wire.workflows import WorkflowSummary
from aether_dashboard.components import controls
from aether_dashboard.components.cost_report import render_cost_report
from aether_dashboard.components.formatting import (
    format_count,
    format_label,
    format_number,
    format_relative_time,
)
from aether_dashboard.components.graph import build_dot_source, select_edges
from aether_dashboard.components.markup import (
    build_badge,
    build_empty_state,
    build_heading,
    build_link,
    build_notice,
    build_table,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import fetch_page, slice_page
from aether_dashboard.components.score_charts import render_score_charts
from aether_dashboard.components.time_controls import render_datetime_input, render_time_range
from aether_dashboard.components.timeline import (
    Marker,
    build_marker_legend,
    compute_buckets,
    compute_markers,
    render_measure_chart,
    render_run_count_chart,
    select_measures,
)
from aether_dashboard.page_context import PageContext
from aether_dashboard.time_range import TimeRange, parse_time_param
from aether_dashboard.urls import build_run_url

MARKERS_PER_PAGE = 10
FACTS_PER_PAGE = 50
CHARTS_PER_ROW = 3
EDGE_LIMIT_LABELS = {limit: f"Up to {limit}" for limit in ("12", "25", "50", "100")}
GRAPH_DIMENSION_LABELS: dict[GraphDimension, str] = {"tool": "Tools", "action": "Actions"}
FACT_DIMENSIONS = (
    *("model", "prompt", "dataset", "tool", "tool_transition", "tool_failure"),
    *("action", "action_transition", "decision", "argument_shape"),
)
FACT_DIMENSION_LABELS = {"": "Any"} | {dimension: format_label(dimension) for dimension in FACT_DIMENSIONS}
FACT_STATE_TONES = {"new": "success", "vanished": "danger"}


class FactRow(NamedTuple):
    """A fact or a graph edge, as the facts table shows it."""

    text: str
    environment: str | None
    history: FactHistory
    step_id: str | None = None


def _build_fact_cells(workflow: WorkflowSummary, fact: FactRow) -> tuple[object, ...]:
    history = fact.history
    first_seen = format_relative_time(history.first_seen)
    if history.first_run_id:
        first_seen = build_link(first_seen, build_run_url(workflow, history.first_run_id, step=fact.step_id))
    return (
        [fact.text, len(workflow.environments) > 1 and build_tag("div.muted.small", fact.environment)],
        history.state in FACT_STATE_TONES and build_badge(history.state, FACT_STATE_TONES[history.state]),
        format_number(history.run_count),
        first_seen,
        format_relative_time(history.last_seen),
    )


def _build_facts_table(workflow: WorkflowSummary, facts: Sequence[FactRow]) -> Markup:
    columns = {"Fact": "main.wrap", "State": ""} | dict.fromkeys(
        ("Runs", "First seen", "Last seen"), "number"
    )
    return build_table(columns, [_build_fact_cells(workflow, fact) for fact in facts])


def _fetch_markers(context: PageContext, environment: str | None, since: datetime) -> list[Marker]:
    shifts = iterate_items(context.workflow_api.list_alerts, type="shift", environment=environment, limit=200)
    facts = context.fetch_facts(["model", "prompt", "dataset"], environment)
    return compute_markers(context.workflow, list(shifts), facts, replace(context.time_range, since=since))


def _render_timeline_tab(context: PageContext) -> None:
    with controls.create_row():
        environment = controls.render_environment_select(context)
        render_time_range(context)
    timeline = context.workflow_api.get_timeline(**context.series_range, environment=environment)
    if not (buckets := compute_buckets(timeline)):
        render_html(build_empty_state("No runs were assessed in this time"))
        return
    all_markers = _fetch_markers(context, environment, context.time_range.since or buckets[0].point.period)
    marker_page = slice_page(context, all_markers[::-1], MARKERS_PER_PAGE)  # The first page has the latest.
    markers = list(reversed(marker_page.items))
    render_html(build_heading(f"Runs by {timeline.grain}"))
    render_run_count_chart(buckets, markers)
    render_html(build_marker_legend(markers), len(all_markers) > len(markers) and marker_page.links)
    for measures in batched(select_measures(buckets), CHARTS_PER_ROW, strict=False):
        for column, measure in zip(st.columns(CHARTS_PER_ROW), measures, strict=False):
            with column:
                render_html(build_heading(measure.label))
                render_measure_chart(buckets, markers, measure)
    scores = iterate_items(
        context.monitor_api.list_score_timelines,
        grain=timeline.grain,
        environment=environment,
        **context.series_range,
    )
    render_score_charts(list(scores), timeline.grain)


def _build_graph_legend(
    context: PageContext, graph: Graph, dimension: str, visible_edge_count: int
) -> Markup:
    caption = ["Each edge shows its run count."]
    if graph.truncated or visible_edge_count < len(graph.edges):
        url = context.build_current_url(tab="facts", kind=f"{dimension}_transition", cursor=None)
        total_text = f"{len(graph.edges):,}{'+' if graph.truncated else ''}"
        caption += [
            f" {visible_edge_count} of {total_text} paths are drawn. ",
            build_link("List them all", url),
        ]
    badges = [build_badge(state, tone) for state, tone in FACT_STATE_TONES.items()]
    return build_tag("div.flex-row", build_tag("span.muted.grow", caption), badges)


def _build_changed_edges_section(context: PageContext, graph: Graph) -> list[Markup | None]:
    rows = [
        FactRow(f"{edge.source} → {edge.target}", graph.environment, edge)
        for edge in graph.edges
        if edge.state in FACT_STATE_TONES
    ]
    if not rows:
        return []
    page = slice_page(context, rows, FACTS_PER_PAGE)
    return [
        build_heading("New and vanished paths"),
        _build_facts_table(context.workflow, page.items),
        page.links,
    ]


def _build_range_note(time_range: TimeRange, is_counted_in_range: bool) -> Markup | None:
    if not time_range.is_bounded or is_counted_in_range:
        return None
    return build_notice("This time range has more than 10,000 runs, so the run counts cover all time.")


def _render_as_of_input(context: PageContext) -> datetime | None:
    as_of = parse_time_param(context.get_param("as_of"))
    render_datetime_input("as_of", "As of", as_of)
    return as_of


def _render_graph_tab(context: PageContext) -> None:
    with controls.create_row():
        dimension = controls.render_select(context, "of", "Paths between", GRAPH_DIMENSION_LABELS, width=150)
        max_edges = int(
            controls.render_select(context, "paths", "Paths drawn", EDGE_LIMIT_LABELS, "25", width=150)
        )
        environment = controls.render_environment_select(context, "The busiest")
        as_of = _render_as_of_input(context)
        time_range = render_time_range(context)
    graph = context.workflow_api.get_graph(
        of=dimension, environment=environment, as_of=as_of, **time_range.bounds
    )
    if not (edges := select_edges(graph.edges, max_edges)):
        render_html(
            build_empty_state(
                f"No run has used any {dimension} {'in this time' if time_range.is_bounded else 'yet'}"
            )
        )
        return
    render_html(
        _build_range_note(time_range, graph.counted_in_range),
        _build_graph_legend(context, graph, dimension, len(edges)),
    )
    with st.container(border=True, horizontal_alignment="center"):
        st.graphviz_chart(build_dot_source(graph.nodes, edges))
    render_html(_build_changed_edges_section(context, graph))


def _render_facts_tab(context: PageContext) -> None:
    with controls.create_row():
        search_text = controls.render_text_input(
            context, "query", "Search facts", placeholder="A tool, model, argument or field"
        )
        dimension = controls.render_select(context, "kind", "Kind", FACT_DIMENSION_LABELS, width=170)
        environment = controls.render_environment_select(context)
        as_of = _render_as_of_input(context)
        time_range = render_time_range(context)

    responses: list[FactPage] = []

    def list_facts(limit: int, cursor: str | None) -> FactPage:
        response = context.api.list_facts(
            context.workflow.tenant_id,
            context.workflow.workflow_id,
            query=search_text or None,
            dimension=[dimension] if dimension else None,
            as_of=as_of,
            environment=environment,
            limit=limit,
            cursor=cursor,
            **time_range.bounds,
        )
        responses.append(response)
        return response

    page = fetch_page(context, list_facts, FACTS_PER_PAGE)
    if error := responses[0].embedding_error:
        render_html(build_notice(f"Only words were matched, because {error}.", "warning"))
    rows = [
        FactRow(
            fact.fact + (" (similar in meaning)" if fact.similarity else ""),
            fact.environment,
            fact,
            fact.step_id,
        )
        for fact in page.items
    ]
    table = _build_facts_table(context.workflow, rows) if rows else build_empty_state("No fact matches")
    render_html(_build_range_note(time_range, responses[0].counted_in_range), table, page.links)


def render_page(context: PageContext) -> None:
    workflow = context.workflow
    last_seen = format_relative_time(workflow.last_seen_at)
    render_title(
        workflow.workflow_id,
        workflow.simulated and build_badge("simulated"),
        breadcrumbs=workflow.tenant_id,
        subtitle=f"{format_count(workflow.runs, 'run')} in all · last seen {last_seen}",
    )
    match controls.render_tabs(
        context, {"time": "Over time", "graph": "Graph", "facts": "Facts", "cost": "Cost"}
    ):
        case "time":
            _render_timeline_tab(context)
        case "graph":
            _render_graph_tab(context)
        case "facts":
            _render_facts_tab(context)
        case "cost":
            render_cost_report(context)
