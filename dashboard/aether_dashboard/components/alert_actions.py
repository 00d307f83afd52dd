"""An alert's action buttons, and the history of its actions."""

from typing import NamedTuple

import streamlit as st
from markupsafe import Markup

from aether.wire.alerts import Alert, AlertAction, AlertHistoryEntry, AlertState, AlertType
from aether_dashboard.components import controls, forms
from aether_dashboard.components.formatting import format_clock_time, format_relative_time
from aether_dashboard.components.markup import build_collapsible_list, build_heading, build_tag, render_html
from aether_dashboard.page_context import PageContext

VISIBLE_ENTRY_COUNT = 5
_REQUEST_KEY = "alert-action-request"


class ActionButton(NamedTuple):
    label: str
    past_tense: str
    enabled_states: tuple[AlertState, ...]


class _ActionRequest(NamedTuple):
    form_key: str
    action: AlertAction
    history_length: int
    """Of the alert that was on screen at the click."""


_LIVE_STATES: tuple[AlertState, ...] = ("open", "acknowledged", "snoozed")
ACTION_BUTTONS: dict[AlertAction, ActionButton] = {
    "acknowledge": ActionButton("Acknowledge", "Acknowledged", ("open", "snoozed")),
    "accept": ActionButton("Accept as normal", "Accepted", _LIVE_STATES),
    "snooze": ActionButton("Snooze for a day", "Snoozed", ("open", "acknowledged")),
    "resolve": ActionButton("Resolve", "Resolved", _LIVE_STATES),
    "reopen": ActionButton("Reopen", "Reopened", ("acknowledged", "snoozed", "resolved", "accepted")),
}
_CLOSING_HELP: dict[AlertType, str] = {
    "shift": "Resolve means that it is fixed: the old baseline stays, so it alerts again if it persists. "
    "Accept makes this behaviour the new baseline.",
    "monitor": "Resolve means that it is fixed: it fires again if the next window is past the threshold. "
    "Accept keeps it quiet until it has recovered.",
    "run": "Resolve records that it is fixed, and Accept that it was expected. "
    "After either, another such run raises a new alert.",
    "silence": "Resolve records that it is fixed, and Accept that it was expected. "
    "After either, the next silence raises a new alert.",
}


def _store_request(request: _ActionRequest) -> None:
    st.session_state[_REQUEST_KEY] = request


def render_alert_actions(context: PageContext, alert: Alert) -> None:
    form = forms.Form(f"alert-{alert.id}")
    has_ended = alert.closed_at is not None and alert.changed_by is None
    # In a form, typing a note causes no rerun, which could change the state under the operator's click.
    with st.form(form.key, border=False, enter_to_submit=False), controls.create_row():
        # Inapplicable buttons are disabled, not removed, so that a double click cannot hit the next button.
        for action, button in ACTION_BUTTONS.items():
            st.form_submit_button(
                button.label,
                type="primary" if action == "acknowledge" else "secondary",
                disabled=has_ended or alert.state not in button.enabled_states,
                on_click=_store_request,
                args=(_ActionRequest(form.key, action, len(alert.history)),),
            )
        note = controls.render_note_input()
    with st.container():
        request: _ActionRequest | None = st.session_state.pop(_REQUEST_KEY, None)
        if request and request.form_key == form.key:
            with form.guard_submission(request.action):
                context.workflow_api.update_alert(
                    alert.id, request.action, note=note, expected_history_length=request.history_length
                )
                form.finish_submission(f"{ACTION_BUTTONS[request.action].past_tense}.")
        if not has_ended:
            render_html(build_tag("p.muted.small", _CLOSING_HELP[alert.type], " Reopen undoes either."))


def _build_entry(entry: AlertHistoryEntry) -> Markup:
    text = f"{ACTION_BUTTONS[entry.action].past_tense} by {entry.actor or 'Aether'}"
    if entry.snoozed_until:
        text += f" until {format_clock_time(entry.snoozed_until)}"
    header = build_tag(
        "div.feedback-header",
        build_tag("b", text),
        build_tag("span.muted.small", format_relative_time(entry.created_at)),
    )
    return build_tag("div.list-item.feedback", header, entry.note and build_tag("p", entry.note))


def build_alert_history(alert: Alert) -> list[Markup]:
    if not alert.history:
        return []
    items = [_build_entry(entry) for entry in reversed(alert.history)]
    return [build_heading("History", "Newest first"), build_collapsible_list(items, VISIBLE_ENTRY_COUNT)]
