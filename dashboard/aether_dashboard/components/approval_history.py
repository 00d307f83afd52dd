"""The approval requests of a workflow that are no longer pending."""

from functools import partial

from markupsafe import Markup

from aether.wire.guardrails import ApprovalRequest
from aether_dashboard.components import controls
from aether_dashboard.components.auto_refresh import render_with_refresh
from aether_dashboard.components.checked_runs import build_checked_run_link
from aether_dashboard.components.formatting import format_relative_time
from aether_dashboard.components.markup import (
    build_badge,
    build_heading,
    build_table,
    build_tag,
    build_two_line_cell,
    render_html,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.payloads import format_preview
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import PageContext


def build_state_badge(request: ApprovalRequest) -> Markup | None:
    return build_badge(request.state.replace("_", " "))


def _render_history_table(context: PageContext) -> None:
    list_approvals = partial(
        context.api.list_approvals, **context.workflow_ids, **context.time_range.bounds, pending=False
    )
    page = fetch_page(context, list_approvals, 20)
    rows = [
        (
            [
                build_two_line_cell(request.action, format_preview(request.arguments)),
                request.reason and build_tag("div.muted.small", request.reason),
                request.run_id and build_tag("div.muted.small.truncate", build_checked_run_link(request)),
            ],
            build_state_badge(request),
            build_tag("div.name", build_two_line_cell(request.decided_by, request.note)),
            format_relative_time(request.requested_at),
        )
        for request in page.items
    ]
    columns = {"Request": "main", "State": "", "By": "", "Asked": "number"}
    render_html(build_table(columns, rows) if rows else build_tag("p.muted", "None."), page.links)


def render_approval_history(context: PageContext) -> None:
    render_html(build_heading("Earlier requests"))
    with controls.create_row():
        render_time_range(context)
    render_with_refresh(context, _render_history_table, interval_seconds=30)
