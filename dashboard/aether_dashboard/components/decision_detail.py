"""One decision's page: its run's graph, an alternative's diffs, and the command that replays it."""

import shlex
from collections.abc import Sequence
from functools import partial

import streamlit as st

from aether.typed_client import iterate_items
from aether.wire.stored_decisions import StoredDecision
from aether_dashboard.components.decision_graph import build_decision_graph
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import (
    build_badge,
    build_definition_list,
    build_heading,
    build_link,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.payloads import build_value_view, render_json_toggle
from aether_dashboard.components.replay_diff import build_handler_replay, build_recorded_diff
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url, build_url

REPLAYS_PER_PAGE = 5


def format_replay_command(decision: StoredDecision, index: int) -> str:
    """Return the shell command that replays the alternative at `index`."""
    actions = [alternative["action"] for alternative in decision.alternatives]
    positionals = [decision.decision_id, actions[index]]
    options = [f"--tenant={decision.tenant_id}"]
    if actions.count(actions[index]) > 1:
        options.append(f"--index={index}")
    needs_separator = any(value.startswith("-") for value in positionals)
    arguments = [*options, "--", *positionals] if needs_separator else [*positionals, *options]
    return shlex.join(["aether-observer", "replay", *arguments])


def _fetch_run_decisions(context: PageContext, decision: StoredDecision) -> Sequence[StoredDecision]:
    """Return the decisions of `decision`'s run, oldest first, or only `decision` if it has no run."""
    if not decision.run_id:
        return [decision]
    run_decisions = iterate_items(
        context.api.list_decisions,
        tenant_id=decision.tenant_id,
        workflow_id=decision.workflow_id or "",
        run_id=decision.run_id,
        limit=1000,
    )
    return list(run_decisions)[::-1]


def _render_replay_command(decision: StoredDecision, index: int) -> None:
    note = "Add --handler FILE.py:FUNCTION to run the alternative through your own code."
    render_html(build_heading("Replay command", note))
    st.code(format_replay_command(decision, index), language=None, wrap_lines=True)


def _render_alternative(context: PageContext, decision: StoredDecision, index: int) -> None:
    decision_id, tenant_id = decision.decision_id, decision.tenant_id
    diff = context.api.get_replay_diff(decision_id, index=index, tenant_id=tenant_id)
    list_replays = partial(context.api.list_replays, decision_id, index=index, tenant_id=tenant_id)
    replays = fetch_page(context, list_replays, REPLAYS_PER_PAGE, "replays")
    render_html(
        build_recorded_diff(context, diff),
        replays.items and [build_heading("Replays through your code", "newest first"), replays.links],
        [build_handler_replay(context, replay) for replay in replays.items],
    )


def render_decision(context: PageContext, decision_id: str) -> None:
    decision = context.api.get_decision(decision_id, tenant_id=context.get_param("tenant_id"))
    breadcrumbs: list[str] = [build_link("Decisions", build_url("decisions", decision))]
    if decision.run_id and decision.workflow_id:
        breadcrumbs += [" / ", build_link(decision.run_id, build_run_url(decision, decision.run_id))]
    render_title(
        decision.name, context.is_simulated(decision) and build_badge("simulated"), breadcrumbs=breadcrumbs
    )
    indexes_by_param = {str(index): index for index in range(len(decision.alternatives))}
    index = indexes_by_param.get(context.get_param("alternative") or "")
    details = {
        "Decision id": decision.decision_id,
        "Tenant": decision.tenant_id,
        "Workflow": decision.workflow_id or "no workflow",
        "Decided": format_datetime(decision.decided_at),
        "Replayed": format_count(decision.replay_count, "time") if decision.replay_count else None,
    }
    render_html(
        build_definition_list(details),
        build_decision_graph(_fetch_run_decisions(context, decision), decision.decision_id, index),
    )
    if decision.alternatives:
        if index is None:
            render_html(build_tag("p.muted", "Click a discarded branch to see its diff and its replays."))
        _render_replay_command(decision, index or 0)
    if index is not None:
        _render_alternative(context, decision, index)
    render_html(
        decision.context is not None and [build_heading("Context"), build_value_view(decision.context)]
    )
    render_json_toggle(decision.to_json_object())
