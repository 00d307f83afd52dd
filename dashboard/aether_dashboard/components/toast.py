"""The message that reports a successful action once, and its Undo button."""

from collections.abc import Callable
from typing import NamedTuple

import streamlit as st

from aether.client import ApiError, Client
from aether_dashboard.components.error_messages import describe_error
from aether_dashboard.components.markup import build_notice, render_html
from aether_dashboard.session_client import SESSION_COOKIE, create_client

type UndoAction = Callable[[Client], object]
"""Reverts an action. It receives a new client, because the action's own is closed by then."""

_TOAST_KEY = "toast"


class Toast(NamedTuple):
    message: str
    undo_action: UndoAction | None = None
    tone: str = "success"


def set_toast(toast: Toast) -> None:
    st.session_state[_TOAST_KEY] = toast


def _run_undo_action(pending_actions: list[UndoAction]) -> None:
    """Empties `pending_actions`, so that a double click runs the action once."""
    if not pending_actions:
        return
    undo_action = pending_actions.pop()
    try:
        with create_client(st.context.cookies.get(SESSION_COOKIE)) as client:
            undo_action(client)
    except (ApiError, ValueError) as error:
        set_toast(Toast(f"Could not undo: {describe_error(error)}", tone="danger"))
    else:
        set_toast(Toast("Undone."))


def render_toast() -> None:
    # The container is unconditional: inserting an element would shift the widgets after it and reset them.
    with st.container(key="toast", horizontal=True, vertical_alignment="center"):
        toast: Toast | None = st.session_state.pop(_TOAST_KEY, None)
        if toast:
            render_html(build_notice(toast.message, toast.tone))
            if toast.undo_action:
                st.button("Undo", on_click=_run_undo_action, args=([toast.undo_action],))
