"""The form that tries, creates and changes an evaluator."""

from typing import Any

import streamlit as st

from aether.client import Client
from aether.limits import MAX_ID_LENGTH
from aether.typed_client import EvaluatorApi
from aether.wire.evaluators import (
    MAX_DAILY_BUDGET_USD,
    MAX_PROMPT_LENGTH,
    Evaluator,
    EvaluatorDefinition,
    OutputType,
)
from aether_dashboard.components import controls, forms
from aether_dashboard.components.formatting import format_count
from aether_dashboard.components.judged_runs import build_judged_runs
from aether_dashboard.components.markup import build_empty_state, build_heading, render_html
from aether_dashboard.page_context import PageContext

OUTPUT_TYPE_LABELS: dict[OutputType, str] = {"boolean": "Yes or no", "number": "A number", "label": "A label"}
_FIELD_LABELS = {
    "prompt": "The question",
    "daily_budget_usd": "Daily budget",
    "min_value": "Lowest",
    "max_value": "Highest",
}


def _build_draft_options(key: str, field: str) -> dict[str, Any]:
    """Widget arguments that keep an unsaved value while another tab is open."""
    return {"key": f"{key}-{field}", "persist_state": "session"}


def _render_fields(context: PageContext, initial: EvaluatorDefinition, key: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    fields["prompt"] = st.text_area(
        "What should the judge decide?",
        initial.prompt,
        **_build_draft_options(key, "prompt"),
        max_chars=MAX_PROMPT_LENGTH,
        placeholder="Did the agent solve the customer's request?",
    )
    with controls.create_row():
        fields["output_type"] = st.selectbox(
            "Answer",
            OUTPUT_TYPE_LABELS,
            list(OUTPUT_TYPE_LABELS).index(initial.output_type),
            OUTPUT_TYPE_LABELS.__getitem__,
            **_build_draft_options(key, "type"),
            width=160,
        )
        if fields["output_type"] == "number":
            for name, label in (("min_value", "Lowest"), ("max_value", "Highest")):
                value = float(getattr(initial, name))
                fields[name] = st.number_input(
                    label, value=value, step=1.0, **_build_draft_options(key, name), width=130
                )
        elif fields["output_type"] == "label":
            fields["labels"] = st.multiselect(
                "Labels",
                initial.labels,
                initial.labels,
                **_build_draft_options(key, "labels"),
                accept_new_options=True,
                placeholder="Type a label and press Enter",
            )
    with controls.create_row():
        percent = st.number_input(
            "Sample (% of runs)",
            0.0,
            100.0,
            100.0 * initial.sample_rate,
            1.0,
            "%g",
            **_build_draft_options(key, "rate"),
            width=160,
        )
        fields["sample_rate"] = round(percent / 100, 9)
        fields["daily_budget_usd"] = st.number_input(
            "Daily budget ($)",
            0.0,
            float(MAX_DAILY_BUDGET_USD),
            float(initial.daily_budget_usd),
            1.0,
            "%g",
            **_build_draft_options(key, "budget"),
            width=160,
        )
        environments = list(dict.fromkeys(["", *context.workflow.environments, initial.environment or ""]))
        environment = st.selectbox(
            "Environment",
            environments,
            environments.index(initial.environment or ""),
            lambda name: name or "All",
            **_build_draft_options(key, "environment"),
            width=160,
        )
    return fields | {"environment": environment or None, "paused": initial.paused}


def _render_trial(context: PageContext, api: EvaluatorApi, definition: EvaluatorDefinition) -> None:
    with st.spinner("Waiting for the model"):
        items = api.try_evaluator(definition).items
    note = f"{format_count(len(items), 'run')}, first those with feedback. Nothing was saved."
    render_html(
        build_heading("Trial", note),
        build_judged_runs(context.workflow, items)
        if items
        else build_empty_state("There is no run to judge"),
    )


def render_evaluator_form(context: PageContext, api: EvaluatorApi, saved: Evaluator | None) -> None:
    """Any edit reruns the page, which removes the results of a trial of the previous prompt."""
    form = forms.Form(f"evaluator-{context.workflow_ids}-{saved and saved.name}")
    if saved:
        name, initial = saved.name, saved.build_definition()
        # The key changes with the stored definition, but pausing keeps the draft.
        key = f"{form.key}-{hash(initial.model_dump_json(exclude={'paused'}))}"
    else:
        key, initial = form.key, EvaluatorDefinition.model_construct(name="", prompt="")
        name = st.text_input(
            "Name",
            max_chars=MAX_ID_LENGTH,
            placeholder="solved",
            help="Also its score's name.",
            **_build_draft_options(key, "name"),
        )
    fields = _render_fields(context, initial, key) | {"name": name}
    with controls.create_row():
        should_try, should_save = st.button("Try on ten runs"), st.button("Save", type="primary")
        should_discard = st.button("Discard changes", type="tertiary")

    def restore_evaluator(client: Client) -> None:
        EvaluatorApi(client, **context.workflow_ids).update_evaluator(initial)

    if should_discard:
        form.finish_submission("Discarded.")
    if should_try:
        with controls.report_errors("try the judge", _FIELD_LABELS):
            _render_trial(context, api, EvaluatorDefinition(**fields))
    if should_save:
        with form.guard_submission("save", _FIELD_LABELS):
            evaluator = (api.update_evaluator if saved else api.create_evaluator)(
                EvaluatorDefinition(**fields)
            )
            form.finish_submission(
                "Saved. It applies to runs from now on.",
                navigate=lambda: controls.update_query(evaluator=evaluator.name, new=None, tab=None),
                undo_action=restore_evaluator if saved else None,
            )
