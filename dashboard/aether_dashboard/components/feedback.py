"""Feedback on a run: the caller's thumbs, label and comment, and what everyone has given."""

import streamlit as st
from markupsafe import Markup

from aether.client import Client
from aether.limits import MAX_COMMENT_LENGTH, MAX_ID_LENGTH
from aether.typed_client import WorkflowApi
from aether.wire.feedback import LABEL_SCORE, THUMBS_SCORE, Feedback
from aether.wire.history import RunDetail
from aether.wire.run import ScoreValue
from aether_dashboard.components import forms
from aether_dashboard.components.formatting import format_relative_time
from aether_dashboard.components.markup import build_collapsible_list, build_tag, render_html
from aether_dashboard.components.scores import build_score_chips
from aether_dashboard.page_context import PageContext

VISIBLE_ENTRY_COUNT = 3
_EDITED_RUN_KEY = "edited-feedback"


def _build_entry(entry: Feedback, is_own: bool) -> Markup:
    time = format_relative_time(entry.scored_at)
    header = build_tag(
        "div.feedback-header",
        build_tag("b", entry.author_name, is_own and " (you)", title=entry.author),
        build_tag("span", build_score_chips(entry.scores)),
        build_tag("span.muted.small", time),
    )
    return build_tag("div.list-item.feedback", header, entry.comment and build_tag("p", entry.comment))


class _FeedbackEditor:
    """The controls with which the caller changes their own feedback on one attempt."""

    def __init__(self, context: PageContext, attempt_id: str, own_entry: Feedback | None) -> None:
        self._context, self._attempt_id = context, attempt_id
        self._form = forms.Form(f"feedback-{attempt_id}")
        self._scores: dict[str, ScoreValue] = dict(own_entry.scores) if own_entry else {}
        self._comment = own_entry.comment if own_entry else None

    def render_controls(self) -> None:
        has_text = LABEL_SCORE in self._scores or self._comment is not None
        is_editing = st.session_state.get(_EDITED_RUN_KEY) == self._attempt_id
        with st.container(horizontal=True):
            self._render_thumbs_button("Thumbs up", "thumb_up", value=True)
            self._render_thumbs_button("Thumbs down", "thumb_down", value=False)
            if has_text and st.button("Cancel" if is_editing else "Edit", type="tertiary"):
                st.session_state[_EDITED_RUN_KEY] = None if is_editing else self._attempt_id
                st.rerun()
            if (self._scores or has_text) and st.button("Withdraw", type="tertiary"):
                self._save_feedback(dict.fromkeys(self._scores), None)
        if is_editing or not has_text:
            self._render_form()

    def _render_thumbs_button(self, label: str, icon: str, *, value: bool) -> None:
        """Pressing the selected button again removes the thumbs."""
        is_selected = self._scores.get(THUMBS_SCORE) == value
        if st.button(label, icon=f":material/{icon}:", type="primary" if is_selected else "secondary"):
            self._save_feedback({THUMBS_SCORE: None if is_selected else value}, self._comment)

    def _render_form(self) -> None:
        with st.form(f"feedback-{self._attempt_id}", border=False), st.container(horizontal=True):
            label = st.text_input(
                "Label",
                str(self._scores.get(LABEL_SCORE, "")),
                max_chars=MAX_ID_LENGTH,
                placeholder="Label",
                label_visibility="collapsed",
                width=200,
            )
            comment = st.text_area(
                "Comment",
                self._comment or "",
                height="content",
                max_chars=MAX_COMMENT_LENGTH,
                placeholder="Comment",
                label_visibility="collapsed",
            )
            is_submitted = st.form_submit_button("Save")
        if is_submitted:
            st.session_state[_EDITED_RUN_KEY] = None
            self._save_feedback({LABEL_SCORE: label.strip() or None}, comment.strip() or None)

    def _save_feedback(self, changes: dict[str, ScoreValue | None], comment: str | None) -> None:
        """A value of None in `changes` removes that score."""
        scores = {name: value for name, value in (self._scores | changes).items() if value is not None}
        if (scores, comment) == (self._scores, self._comment):
            st.rerun()
        with self._form.guard_submission("save your feedback"):
            self._write_feedback(self._context.api.client, scores, comment)
            self._form.finish_submission(
                "Your feedback is saved." if scores or comment else "Your feedback is withdrawn.",
                undo_action=lambda client: self._write_feedback(client, self._scores, self._comment),
            )

    def _write_feedback(self, client: Client, scores: dict[str, ScoreValue], comment: str | None) -> None:
        api = WorkflowApi(client, **self._context.workflow_ids)
        if scores or comment:
            api.put_feedback(self._attempt_id, scores, comment)
        else:
            api.delete_feedback(self._attempt_id)


def render_feedback(context: PageContext, detail: RunDetail) -> None:
    attempt_id, username = detail.attempt_id or detail.run.run_id, context.caller.username
    entries = context.workflow_api.list_feedback(attempt_id).items
    with st.container(key="feedback", gap="xsmall"):
        if context.has_role("operator"):
            own_entry = next((entry for entry in entries if entry.author == username), None)
            _FeedbackEditor(context, attempt_id, own_entry).render_controls()
        if entries:
            items = [_build_entry(entry, entry.author == username) for entry in entries]
            render_html(build_collapsible_list(items, VISIBLE_ENTRY_COUNT))
