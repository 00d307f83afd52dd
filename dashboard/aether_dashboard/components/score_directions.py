"""The table of each score's direction, and the form that changes one."""

import streamlit as st

from aether.wire.scores import Direction, ScoreDirection, ScoreDirectionRequest
from aether_dashboard.components import controls
from aether_dashboard.components.markup import build_empty_state, build_table, build_tag, render_html
from aether_dashboard.page_context import PageContext

DIRECTION_LABELS: dict[Direction, str] = {
    "higher": "Higher is better",
    "lower": "Lower is better",
    "neutral": "Neither",
}


def _render_direction_form(context: PageContext, score: ScoreDirection) -> None:
    labels = [*score.good_labels, *score.bad_labels, *score.neutral_labels]
    # The key includes the stored values, so that the form shows them after a reset.
    with st.form(f"direction-{score.model_dump_json()}"):
        directions = list(DIRECTION_LABELS)
        direction = st.radio(
            "Direction",
            directions,
            directions.index(score.direction),
            format_func=DIRECTION_LABELS.__getitem__,
            horizontal=True,
        )
        good_labels = st.multiselect("Good labels", labels, score.good_labels, accept_new_options=True)
        bad_labels = st.multiselect("Bad labels", labels, score.bad_labels, accept_new_options=True)
        with controls.create_row():
            is_saved = st.form_submit_button("Save", type="primary")
            is_reset = st.form_submit_button("Restore the default", disabled=score.is_default)
    if is_saved and not set(map(str.lower, good_labels)).isdisjoint(map(str.lower, bad_labels)):
        st.error("A label cannot be both good and bad.")
    elif is_saved:
        with controls.report_errors("save the direction"):
            request = ScoreDirectionRequest(
                direction=direction, good_labels=good_labels, bad_labels=bad_labels
            )
            context.workflow_api.put_score_direction(score.name, request)
            controls.rerun_with_toast("Direction saved")
    elif is_reset:
        with controls.report_errors("restore the default"):
            context.workflow_api.delete_score_direction(score.name)
            controls.rerun_with_toast("Default restored")


def render_score_directions(context: PageContext) -> None:
    scores = {score.name: score for score in context.workflow_api.list_score_directions().items}
    if not scores:
        render_html(build_empty_state("No recent run has a score"))
        return
    columns = {"Score": "main.wrap", "Direction": "", "Good labels": "wrap", "Bad labels": "wrap"}
    rows = [
        (
            score.name,
            DIRECTION_LABELS[score.direction] + (" (default)" if score.is_default else ""),
            ", ".join(score.good_labels),
            ", ".join(score.bad_labels),
        )
        for score in scores.values()
    ]
    note = build_tag(
        "p.muted",
        "Comparisons, experiments and alerts all use these directions. ",
        "Listed: each score with a saved direction, and those of the newest 1,000 runs.",
    )
    render_html([note, build_table(columns, rows)])
    if context.has_role("operator"):
        name = controls.render_select(context, "score", "Change a score", {name: name for name in scores})
        _render_direction_form(context, scores[name])
