"""The forms and links that add cases to a dataset."""

import streamlit as st
from markupsafe import Markup
from pydantic import ValidationError

from aether.case_files import parse_cases
from aether.case_files.csv_format import parse_cell
from aether.limits import MAX_ID_LENGTH
from aether.wire.datasets import Case, CaseAddition, DatasetDefinition
from aether_dashboard.components import collections, forms
from aether_dashboard.components.formatting import format_count
from aether_dashboard.components.markup import (
    build_collapsible_list,
    build_link,
    build_notice,
    build_tag,
    render_html,
)
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

VALUE_PLACEHOLDER = "Text, or a JSON object or array"
_SKIPPED_KEY = "skipped-cases"


def build_add_link(context: PageContext, **selection: object) -> Markup | None:
    """`selection` is `runs`, a list of run ids, or else the filters of the Runs page."""
    url = build_url("dataset_add", context.workflow, **selection)
    return build_link("Add to a dataset", url) if context.has_role("operator") else None


def parse_dataset_name(text: str | None) -> str:
    try:
        return DatasetDefinition(name=text or "").name
    except ValidationError:
        raise ValueError(f"enter a name for the dataset, of up to {MAX_ID_LENGTH} characters.") from None


def open_dataset(context: PageContext, form: forms.Form, name: str, addition: CaseAddition) -> None:
    """Finish `form` and go to the dataset's page, which reports `addition` once."""

    def open_report() -> None:
        st.session_state[_SKIPPED_KEY] = addition.skipped
        collections.open_view(context, "dataset", name=name)

    message = f"Added {format_count(addition.added, 'case')}."
    message += f" Updated {addition.updated:,}." if addition.updated else ""
    message += f" {addition.unchanged:,} already in the dataset." if addition.unchanged else ""
    form.finish_submission(message, navigate=open_report)


def pop_skipped_report() -> list[Markup]:
    """Report the cases that the last addition skipped."""
    if not (skipped := st.session_state.pop(_SKIPPED_KEY, None)):
        return []
    items = [build_tag("div.list-item", f"{case.case_id}: {case.reason}") for case in skipped]
    notice = build_notice(f"{format_count(len(items), 'case')} could not be added.", "warning")
    return [notice, build_collapsible_list(items, 5)]


def render_import_form(context: PageContext, name: str | None = None) -> None:
    """Without `name`, the form asks for one."""
    form = forms.Form("import-cases")
    with st.popover("Import", icon=":material/upload:", key=f"{form.key}-popover"):
        with st.form(form.key, border=False):
            name = name or st.text_input("Dataset", max_chars=MAX_ID_LENGTH)
            file = st.file_uploader("JSON Lines or CSV, up to 4 MB")
            note = "It needs a column such as input or question. A case with the same id is replaced."
            render_html(build_tag("p.muted.small", note))
            is_submitted = st.form_submit_button("Import cases", type="primary")
        if is_submitted:
            with form.guard_submission("import"):
                name = parse_dataset_name(name)
                if file is None:
                    raise ValueError("choose a file.")
                open_dataset(
                    context,
                    form,
                    name,
                    collections.create_dataset_api(context).add_cases(name, parse_cases(file.getvalue())),
                )


def render_new_case_form(context: PageContext, name: str | None = None) -> None:
    """Without `name`, the form asks for one."""
    form = forms.Form("new-case")
    with st.popover("Write a case", icon=":material/add:", key=f"{form.key}-popover"):
        with st.form(form.key, border=False, width=420):
            name = name or st.text_input("Dataset name", max_chars=MAX_ID_LENGTH)
            input_text = st.text_area("Input", placeholder=VALUE_PLACEHOLDER)
            expected_text = st.text_area("Expected output", placeholder="Optional")
            is_submitted = st.form_submit_button("Add case", type="primary")
        if is_submitted:
            with form.guard_submission("add the case"):
                name = parse_dataset_name(name)
                if not input_text.strip():
                    raise ValueError("enter an input.")
                case = Case(input=parse_cell(input_text), expected_output=parse_cell(expected_text))
                open_dataset(
                    context, form, name, collections.create_dataset_api(context).add_cases(name, [case])
                )
