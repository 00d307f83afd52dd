"""The form that copies runs into a dataset: those in the parameter `runs`, or else those of a search."""

import streamlit as st

from aether.case_files.csv_format import parse_cell
from aether.typed_client import iterate_items
from aether.wire.datasets import MAX_BATCH_CASES, RunSelection
from aether_dashboard.components import collections, dataset_forms, forms
from aether_dashboard.components.filters import get_filter_params, parse_run_filters
from aether_dashboard.components.formatting import format_count
from aether_dashboard.components.markup import build_empty_state, build_link, build_tag, render_html
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url, build_url

DEFAULT_SEARCH_CASES, MAX_SEARCH_CASES = 100, 1_000


def _fetch_selection_summary(context: PageContext, run_ids: list[str]) -> list[object]:
    if run_ids:
        links = [build_link(run_id, build_run_url(context.workflow, run_id)) for run_id in run_ids]
        return [f"{format_count(len(run_ids), 'run')}: ", links[0], [(", ", link) for link in links[1:]]]
    totals = context.workflow_api.get_history_totals(**parse_run_filters(context.query, context.time_range))
    search_link = build_link(
        "this search", build_url("runs", context.workflow, **get_filter_params(context.query))
    )
    return ["More than " if totals.capped else "", format_count(totals.runs, "run"), " in ", search_link]


def render_page(context: PageContext) -> None:
    if not context.has_role("operator"):
        render_html(build_empty_state("Adding cases needs the operator role"))
        return
    run_ids = list(filter(None, context.query.get("runs", [])))[:MAX_BATCH_CASES]
    api = collections.create_dataset_api(context)
    collections.render_item_title(
        context, "datasets", "Add to a dataset", subtitle=_fetch_selection_summary(context, run_ids)
    )
    datasets = sorted(
        iterate_items(api.list_datasets, limit=1000), key=lambda item: item.updated_at, reverse=True
    )
    form = forms.Form("add-runs")
    with st.form(form.key, border=False, width=640):
        if datasets:
            names = [dataset.name for dataset in datasets]
            name = st.selectbox(
                "Dataset", names, None, placeholder="Choose one, or type a new name", accept_new_options=True
            )
        else:
            name = st.text_input("Dataset", placeholder="A name, such as regressions")
        expected_text = st.text_area(
            "Expected output", placeholder=f"Optional. {dataset_forms.VALUE_PLACEHOLDER}"
        )
        expect_recorded = st.checkbox("Expect the recorded output instead")
        include_session = st.checkbox("Include the earlier turns of the session", value=True)
        max_cases = len(run_ids) or st.number_input(
            "Maximum cases, newest first", 1, MAX_SEARCH_CASES, DEFAULT_SEARCH_CASES, width=220
        )
        render_html(build_tag("p.muted.small", collections.RETENTION_NOTE))
        is_submitted = st.form_submit_button("Add", type="primary")
    if is_submitted:
        with form.guard_submission("add the runs"):
            name = dataset_forms.parse_dataset_name(name)
            if expect_recorded and expected_text:
                raise ValueError("enter an expected output or expect the recorded one, but not both.")
            selection = RunSelection(
                run_ids=run_ids or None,
                expected_output=parse_cell(expected_text),
                expect_recorded_output=expect_recorded,
                include_session=include_session,
            )
            filters = {} if run_ids else parse_run_filters(context.query, context.time_range)
            addition = api.add_runs(name, selection, max_cases=max_cases, **filters)
            dataset_forms.open_dataset(context, form, name, addition)
