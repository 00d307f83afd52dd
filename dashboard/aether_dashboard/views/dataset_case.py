"""One case of a dataset: its fields, a form that edits them, and its recording."""

import json
from typing import Any

import streamlit as st

from aether.case_files.csv_format import parse_cell
from aether.client import Client
from aether.typed_client import DatasetApi
from aether.wire.datasets import CaseChange, StoredCase
from aether_dashboard.components import collections, forms
from aether_dashboard.components.dataset_forms import VALUE_PLACEHOLDER
from aether_dashboard.components.markup import build_heading, build_link, build_tag, render_html
from aether_dashboard.components.transcript import build_transcript_view
from aether_dashboard.components.transcript_diff import list_recorded_messages
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

_FIELD_LABELS = {"input": "Input", "expected_output": "Expected output"}


def _format_field(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, indent=2)


def parse_edited_value(text: str, previous: Any) -> Any:
    """A value that was JSON must stay valid JSON, so that a typo does not turn it into text."""
    if previous is None or isinstance(previous, str) or not text.strip():
        return parse_cell(text)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("{", "[")):
            raise ValueError(f"the JSON is not valid at line {error.lineno}, column {error.colno}.") from None
        return text


def _render_editor(context: PageContext, name: str, case: StoredCase) -> None:
    api = collections.create_dataset_api(context)
    stored_texts = {field: _format_field(getattr(case, field)) for field in _FIELD_LABELS}
    form = forms.Form("edit-case")
    with st.form(form.key, border=False):
        texts = {
            field: column.text_area(label, stored_texts[field], height=160, placeholder=VALUE_PLACEHOLDER)
            for column, (field, label) in zip(st.columns(2), _FIELD_LABELS.items(), strict=True)
        }
        is_submitted = st.form_submit_button("Save", type="primary")
    if is_submitted:
        with form.guard_submission("save the case"):
            changes = {
                field: parse_edited_value(text, getattr(case, field))
                for field, text in texts.items()
                if text != stored_texts[field]
            }
            previous = CaseChange(**{field: getattr(case, field) for field in changes})
            api.update_case(name, case.case_id, CaseChange(**changes))

            def restore_fields(client: Client) -> None:
                DatasetApi(client, **context.workflow_ids).update_case(name, case.case_id, previous)

            toast = "The case is saved." if changes else "Nothing has changed."
            form.finish_submission(toast, undo_action=restore_fields if changes else None)

    def restore_case(client: Client) -> None:
        for skipped in DatasetApi(client, **context.workflow_ids).add_cases(name, [case]).skipped:
            raise ValueError(skipped.reason)

    forms.render_confirmation(
        "Remove case",
        f"Remove {case.case_id} from {name}? Experiments that ran it keep it.",
        lambda: api.delete_case(name, case.case_id),
        f"Removed {case.case_id}.",
        key=f"case-{name}-{case.case_id}",
        navigate=lambda: collections.open_view(context, "dataset", name=name),
        undo_action=restore_case,
    )


def _render_case(context: PageContext, name: str, case_id: str) -> None:
    case = collections.create_dataset_api(context).get_case(name, case_id)
    parent = build_link(name, build_url("dataset", context.workflow, name=name))
    origin = collections.build_case_origin(context, case)
    collections.render_item_title(context, "datasets", case_id, parent, subtitle=origin)
    if context.has_role("operator"):
        _render_editor(context, name, case)
        case = case.model_copy(update=dict.fromkeys(_FIELD_LABELS))
    render_html(collections.build_case_fields(case))
    if messages := list_recorded_messages(case.recording):
        render_html(build_heading("Recording"), build_transcript_view(messages))
    elif case.turns:
        turns = [build_tag("div.list-item", turn) for turn in case.turns]
        render_html(build_heading("User turns"), build_tag("div.list-group", turns))


def render_page(context: PageContext) -> None:
    with collections.report_missing_item(context, "case", "datasets"):
        _render_case(context, context.get_param("name") or " ", context.get_param("case") or " ")
