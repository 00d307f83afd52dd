"""Forms that are submitted once, and the confirmation of a destructive action."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

import streamlit as st

from aether_dashboard.components import controls
from aether_dashboard.components.markup import build_tag, render_html
from aether_dashboard.components.toast import Toast, UndoAction, set_toast


@dataclass
class _FormState:
    """Mutated in place: after a second click, accessing `st.session_state` aborts the first script run."""

    version: int = 0
    lock: Lock = field(default_factory=Lock)
    toast: Toast | None = None
    navigate: Callable[[], None] | None = None
    result: object = None


class Form:
    """A form that clears after a successful submission and keeps its input after a failed one.

    `key` changes after each success. Pass it to `st.form`, and use it as the prefix of any widget key.
    """

    def __init__(self, name: str) -> None:
        self._state: _FormState = st.session_state.setdefault(f"form-state-{name}", _FormState())
        self._version = self._state.version
        self.key = f"{name}-{self._version}"
        self._rerun_if_finished()

    @contextmanager
    def guard_submission(self, action: str, field_labels: Mapping[str, str] | None = None) -> Iterator[None]:
        """Run the block unless another script run has submitted the form. It calls `finish_submission`."""
        with controls.report_errors(action, field_labels), self._state.lock:
            if self._state.version != self._version:
                st.rerun()
            yield

    def finish_submission(
        self,
        toast: str,
        *,
        result: object = None,
        navigate: Callable[[], None] | None = None,
        undo_action: UndoAction | None = None,
    ) -> None:
        """Clear the form, call `navigate` to update the URL, and rerun the page with `toast`."""
        self._state.version += 1
        self._state.result, self._state.navigate = result, navigate
        self._state.toast = Toast(toast, undo_action)
        self._rerun_if_finished()

    def get_result[Result](self, result_type: type[Result]) -> Result | None:
        """Return the last submission's `result`. It outlasts reruns, so a second click cannot hide it."""
        return self._state.result if isinstance(self._state.result, result_type) else None

    def clear_result(self) -> None:
        self._state.result = None

    def _rerun_if_finished(self) -> None:
        if (toast := self._state.toast) is None:
            return
        if self._state.navigate:
            self._state.navigate()
        set_toast(toast)
        self._state.toast = None
        st.rerun()


def render_confirmation(
    label: str,
    consequence: str,
    perform_action: Callable[[], object],
    toast: str,
    *,
    key: str,
    navigate: Callable[[], None] | None = None,
    undo_action: UndoAction | None = None,
    disabled: bool = False,
) -> None:
    """Render a button that shows `consequence`, and calls `perform_action` after Confirm.

    `key` must identify the target, so that a confirmation cannot apply to another item.
    """
    form = Form(f"confirm-{key}")
    with st.popover(label, key=form.key, disabled=disabled):
        render_html(build_tag("p", consequence))
        if st.button("Confirm", type="primary", key=f"{form.key}-button"):
            with form.guard_submission(label[0].lower() + label[1:]):
                perform_action()
                form.finish_submission(toast, navigate=navigate, undo_action=undo_action)
