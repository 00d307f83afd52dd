"""A workflow's guardrail incidents."""

from functools import partial

import streamlit as st
from markupsafe import Markup

from aether.wire.assessment import describe_outcome
from aether.wire.guardrails import Incident
from aether_dashboard.components import controls
from aether_dashboard.components.checked_runs import build_checked_run_link
from aether_dashboard.components.formatting import format_count, format_relative_time
from aether_dashboard.components.markup import (
    build_badge,
    build_collapsible,
    build_empty_state,
    build_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.components.verdicts import build_verdict_badge
from aether_dashboard.page_context import PageContext

VERDICT_FILTER_LABELS = {"": "Any", "block": "Block", "warn": "Warn", "pass": "Waived or observed"}


def _can_accept(incident: Incident) -> bool:
    """Accepting updates only the learned lists, and only a violation of such a list has a `fact`."""
    return not incident.accepted_at and any(violation.fact is not None for violation in incident.violations)


def _build_incident_details(context: PageContext, incident: Incident) -> Markup:
    version, first_violation = incident.policy_version, incident.violations[0]
    header = [
        build_verdict_badge(incident.verdict, incident.stopped)
        or build_badge("waived" if first_violation.waived else "observed"),
        build_tag("span", incident.summary),
    ]
    version_url = context.build_current_url(tab="versions", policy_version=version, cursor=None)
    metadata = [
        incident.run_id and [build_checked_run_link(incident, first_violation.step_id), " · "],
        build_link(f"version {version}", version_url) if version else "inline policy",
        f" · verdict {incident.verdict}",
        incident.stopped_calls > 0 and f" · {format_count(incident.stopped_calls, 'call')} stopped",
        f" · {format_relative_time(incident.created_at)}",
        incident.accepted_by and f" · accepted by {incident.accepted_by}",
    ]
    violations = [
        build_tag(
            "li",
            violation.summary,
            violation.stopped is not None and f" ({describe_outcome(violation.stopped)})",
        )
        for violation in incident.violations
    ]
    violation_count = build_tag("span.muted", f"{len(violations):,} violations")
    return build_tag(
        "div",
        build_tag("div.flex-row", header),
        build_tag("div.muted.small", metadata),
        len(violations) > 1 and build_collapsible(violation_count, build_tag("ul", violations)),
    )


def _render_incident(context: PageContext, incident: Incident) -> None:
    with st.container(border=True, horizontal=True, vertical_alignment="center", wrap=False):
        render_html(_build_incident_details(context, incident))
        should_accept = (
            _can_accept(incident)
            and context.has_role("operator")
            and st.button("Accept as normal", f"accept-{incident.id}")
        )
    if should_accept:
        with controls.report_errors("accept"):
            context.workflow_api.accept_incident(incident.id)
            controls.rerun_with_toast(
                "Accepted. The learned lists now allow what this run did; pinned rules stay."
            )


def render_incident_list(context: PageContext) -> None:
    with controls.create_row():
        verdict = controls.render_select(context, "verdict", "Verdict", VERDICT_FILTER_LABELS, width=190)
        bounds = render_time_range(context).bounds
    page = fetch_page(
        context, partial(context.workflow_api.list_incidents, verdict=verdict or None, **bounds), 20
    )
    for incident in page.items:
        _render_incident(context, incident)
    if not page.items:
        render_html(build_empty_state("No incidents"))
    render_html(page.links)
