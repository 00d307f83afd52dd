"""A workflow's open approval requests, which refresh themselves."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

import streamlit as st
from markupsafe import Markup

from aether.client import ApiError
from aether.wire.error_codes import ErrorCode
from aether.wire.guardrails import ApprovalRequest, ApprovalRequestState
from aether_dashboard.components import controls
from aether_dashboard.components.approval_history import build_state_badge
from aether_dashboard.components.auto_refresh import render_with_refresh
from aether_dashboard.components.checked_runs import build_checked_run_link
from aether_dashboard.components.error_messages import describe_error
from aether_dashboard.components.formatting import format_datetime, format_duration, format_relative_time
from aether_dashboard.components.markup import build_empty_state, build_notice, build_tag, render_html
from aether_dashboard.components.payloads import MAX_CHARACTERS, build_value_view
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import get_workflow_key

INBOX_SIZE = 20
MAX_PENDING_REQUESTS = 1_000
"""The API's limit for one workflow."""
REFRESH_SECONDS = 5
OPEN_STATES = ("pending", "approved")
"""An approval can be denied until it is used."""

type RequestsById = dict[int, ApprovalRequest]


@dataclass
class _Inbox:
    displayed: RequestsById = field(default_factory=dict)
    clicks: list[tuple[int, str, str | None]] = field(default_factory=list)
    """The request id, button label and note of each click that has not been sent."""
    applied_clicks: set[tuple[int, str]] = field(default_factory=set)
    notices: dict[int, Markup] = field(default_factory=dict)

    def remove_closed_requests(self) -> None:
        self.displayed = {key: item for key, item in self.displayed.items() if item.state in OPEN_STATES}


def update_inbox(displayed: RequestsById, requests: list[ApprovalRequest]) -> RequestsById:
    """Update `displayed` from `requests`, and append the oldest until each open state has INBOX_SIZE.

    A displayed request keeps its position even after it is decided, so that a click cannot hit another one.
    Closed requests are removed when a new one arrives and none is open.
    """
    updated = displayed | {request.id: request for request in requests if request.id in displayed}
    counts = Counter(request.state for request in updated.values())
    new_requests = {}
    for request in sorted(requests, key=lambda request: (request.state != "pending", request.id)):
        if request.id not in displayed and counts[request.state] < INBOX_SIZE:
            new_requests[request.id] = request
            counts[request.state] += 1
    if new_requests and not any(request.state in OPEN_STATES for request in updated.values()):
        return new_requests
    return updated | new_requests


def fetch_open_requests(context: PageContext, state: ApprovalRequestState) -> list[ApprovalRequest]:
    return context.api.list_approvals(**context.workflow_ids, state=state, limit=MAX_PENDING_REQUESTS).items


def _fetch_requests(context: PageContext, request_ids: list[int]) -> list[ApprovalRequest]:
    if not request_ids:
        return []
    return context.api.list_approvals(**context.workflow_ids, id=request_ids, limit=len(request_ids)).items


def describe_request_state(request: ApprovalRequest) -> str:
    decision = f"by {request.decided_by} {format_relative_time(request.decided_at)}"
    decision += f": “{request.note}”." if request.note else "."
    expiry = format_datetime(request.expires_at)
    match request.state:
        case "pending":
            seconds = max(round((request.expires_at - datetime.now(UTC)).total_seconds()), 1)
            remaining = format_duration(1000 * (seconds if seconds < 60 else round(seconds / 60) * 60))
            return f"Asked {format_relative_time(request.requested_at)}. Expires in {remaining}, at {expiry}."
        case "approved":
            return f"Approved {decision} Not used yet; it can be denied until it is, or until {expiry}."
        case "used":
            return f"Approved {decision} The call was allowed to run at {format_datetime(request.used_at)}."
        case "denied":
            return f"Denied {decision} The call did not run."
        case "expired" if request.decided_by:
            return f"Approved {decision} It expired unused at {expiry}."
    return "The agent is no longer waiting. The call did not run."


def _send_decision(context: PageContext, request_id: int, label: str, note: str | None) -> str:
    """Returns the confirmation to display."""
    if label == "Approve":
        context.api.approve_request(request_id, note)
        return "You approved this call, once and with these arguments."
    approvers = [
        request.decided_by for request in _fetch_requests(context, [request_id]) if request.decided_by
    ]
    context.api.deny_request(request_id, note)
    withdrawal = f" {approvers[0]} had approved it; that approval was not used." if approvers else ""
    return f"You denied this call.{withdrawal}"


def _send_clicks(context: PageContext, inbox: _Inbox) -> None:
    while inbox.clicks:
        request_id, label, note = inbox.clicks.pop(0)
        try:
            notice = build_notice(_send_decision(context, request_id, label, note), "success")
            inbox.applied_clicks.add((request_id, label))
        except ApiError as error:
            if (request_id, label) in inbox.applied_clicks:  # a double click
                continue
            is_conflict = error.code == ErrorCode.CONFLICT
            reason = "the request was no longer waiting." if is_conflict else describe_error(error)
            notice = build_notice(f"{label} had no effect: {reason}", "danger")
        inbox.notices[request_id] = notice


def _build_request_details(request: ApprovalRequest) -> list[Markup]:
    requester = " · ".join(filter(None, (request.user_id, request.environment, f"request {request.id}")))
    return [
        build_tag("div.flex-row", build_tag("h2", request.action), build_state_badge(request)),
        build_tag("p.muted.small", describe_request_state(request)),
        build_tag("p", request.reason) if request.reason else Markup(),
        # The limit is high enough never to truncate: an approval applies to exactly these arguments.
        build_value_view(request.arguments, 10 * MAX_CHARACTERS),
        build_tag("p.muted.small", request.run_id and [build_checked_run_link(request), " · "], requester),
    ]


def _render_decision_buttons(inbox: _Inbox, request: ApprovalRequest) -> None:
    note_key = f"note-{request.id}"

    # A callback receives the click even if the next render disables the button.
    def record_click(label: str) -> None:
        inbox.clicks.append((request.id, label, st.session_state.get(note_key, "").strip() or None))

    # Streamlit discards a click on a button that a refresh has just disabled. So after another operator's
    # decision a button only loses its emphasis, and a click on it reports the conflict.
    has_clicked = request.id in inbox.notices
    buttons: list[tuple[str, bool, Literal["primary", "secondary"]]] = [
        ("Approve", request.state == "pending", "primary"),
        ("Deny", request.state in OPEN_STATES, "secondary"),
    ]
    with controls.create_row():
        for label, is_applicable, button_type in buttons:
            st.button(
                label,
                f"{label.lower()}-{request.id}",
                type=button_type if is_applicable or has_clicked else "tertiary",
                disabled=has_clicked and not is_applicable,
                on_click=record_click,
                args=(label,),
            )
        controls.render_note_input(note_key)


def _render_inbox(context: PageContext) -> None:
    inbox: _Inbox = st.session_state.setdefault(f"inbox-{get_workflow_key(context.workflow)}", _Inbox())
    _send_clicks(context, inbox)
    pending = fetch_open_requests(context, "pending")
    requests = {request.id: request for request in pending + fetch_open_requests(context, "approved")}
    closed_ids = [
        request.id
        for request in inbox.displayed.values()
        if request.state in (*OPEN_STATES, "expired") and request.id not in requests
    ]
    closed_requests = _fetch_requests(context, closed_ids[-5 * INBOX_SIZE :])
    inbox.displayed = update_inbox(inbox.displayed, [*requests.values(), *closed_requests])
    with st.container(horizontal=True, vertical_alignment="center"):
        render_html(build_tag("span.muted", f"{len(pending):,} waiting. New requests appear by themselves."))
        has_closed = any(request.state not in OPEN_STATES for request in inbox.displayed.values())
        st.button(
            "Hide closed", type="tertiary", disabled=not has_closed, on_click=inbox.remove_closed_requests
        )
    with st.container():
        for request in inbox.displayed.values():
            with st.container(border=True, key=f"request-{request.id}"):
                render_html(_build_request_details(request))
                if context.has_role("operator"):
                    _render_decision_buttons(inbox, request)
                if notice := inbox.notices.get(request.id):
                    render_html(notice)
        if hidden_count := len(requests.keys() - inbox.displayed.keys()):
            render_html(build_tag("p.muted", f"{hidden_count:,} more appear as these are closed."))
        if not inbox.displayed:
            render_html(build_empty_state("Nothing is waiting for approval"))


def render_approval_inbox(context: PageContext) -> None:
    render_with_refresh(context, _render_inbox, REFRESH_SECONDS)
