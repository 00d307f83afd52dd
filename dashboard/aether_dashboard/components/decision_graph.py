"""A run's decisions as a graph, each with its chosen action and discarded alternatives."""

from collections.abc import Sequence

from markupsafe import Markup

from aether.wire.stored_decisions import StoredDecision
from aether_dashboard.components.formatting import UNKNOWN_VALUE, format_datetime
from aether_dashboard.components.markup import (
    build_badge,
    build_collapsible,
    build_link,
    build_row_link,
    build_tag,
    build_two_line_cell,
)
from aether_dashboard.components.payloads import format_preview
from aether_dashboard.urls import WorkflowScoped, build_url

MAX_VISIBLE_BRANCHES = 12
MAX_VISIBLE_DECISIONS = 20


def format_cost(cost: object) -> str:
    """Format a decision's cost without a currency, because the agent defines its unit."""
    if not isinstance(cost, int | float):
        return UNKNOWN_VALUE if cost is None else format_preview(cost)
    if not 1 <= abs(cost) < 1e15:
        return f"{cost:.3g}"
    return f"{cost:,}" if isinstance(cost, int) else f"{cost:,.2f}"


def describe_opportunity_cost(opportunity_cost: float | None) -> str:
    """Describe an alternative's cost relative to that of the chosen action."""
    if opportunity_cost is None:
        return "cost unknown"
    if opportunity_cost == 0:
        return "same cost"
    return f"{format_cost(abs(opportunity_cost))} {'cheaper' if opportunity_cost < 0 else 'more expensive'}"


def build_opportunity_cost_badge(opportunity_cost: float | None) -> Markup | None:
    is_cheaper = opportunity_cost is not None and opportunity_cost < 0
    return build_badge(describe_opportunity_cost(opportunity_cost), "warning" if is_cheaper else "neutral")


def build_decision_url(decision: StoredDecision, **query: object) -> str:
    return build_url("decisions", decision, decision=decision.decision_id, **query)


def build_decision_list_url(scope: WorkflowScoped, **query: object) -> str:
    """Return the URL of the decisions of `scope`'s workflow, or of its tenant's that have no workflow."""
    return build_url("decisions", scope, tab="list", scope=None if scope.workflow_id else "none", **query)


def _build_chosen_card(decision: StoredDecision) -> Markup:
    cost = decision.chosen.get("cost")
    content = build_tag(
        "div.flex-row",
        build_tag("b.grow", decision.chosen["action"]),
        cost is not None and build_tag("span.muted.small", f"cost {format_cost(cost)}"),
        build_badge("chosen", "success"),
    )
    return build_tag("div.card.success", content)


def _build_decision_node(decision: StoredDecision, selected_index: int | None) -> Markup:
    """Each alternative links to its replay diff. The one at `selected_index` is highlighted."""
    cards = [_build_chosen_card(decision)]
    for index, alternative in enumerate(decision.opportunity_costs):
        link = build_row_link(alternative.action, build_decision_url(decision, alternative=str(index)))
        badge = build_opportunity_cost_badge(alternative.opportunity_cost)
        content = build_tag("div.flex-row", build_tag("span.grow", link), badge)
        cards.append(build_tag("div.card.accent" if index == selected_index else "div.card", content))
    branches = [build_tag("div.branch", card) for card in cards[:MAX_VISIBLE_BRANCHES]]
    if hidden_cards := cards[MAX_VISIBLE_BRANCHES:]:
        branches.append(
            build_tag("div.branch", build_collapsible(f"{len(hidden_cards):,} more", hidden_cards))
        )
    label = build_two_line_cell(build_tag("b", decision.name), format_datetime(decision.decided_at))
    return build_tag("div.fork", build_tag("div.card", label), build_tag("div", branches))


def build_decision_graph(
    decisions: Sequence[StoredDecision], current_id: str | None = None, alternative_index: int | None = None
) -> list[Markup]:
    """Show at most MAX_VISIBLE_DECISIONS decisions, centered on the one with `current_id`."""
    current_index = next(
        (index for index, decision in enumerate(decisions) if decision.decision_id == current_id), 0
    )
    visible = decisions[max(0, current_index - MAX_VISIBLE_DECISIONS // 2) :][:MAX_VISIBLE_DECISIONS]
    elements = [
        _build_decision_node(decision, alternative_index if decision.decision_id == current_id else None)
        for decision in visible
    ]
    if len(visible) < len(decisions):
        list_link = build_link(
            "list them all", build_decision_list_url(visible[0], of_run=visible[0].run_id, period=None)
        )
        note = f"{len(visible)} of this run's {len(decisions):,} decisions; "
        elements.append(build_tag("p.muted", note, list_link, "."))
    return elements
