"""Moving from a run to its neighbours in the list of runs, whose filters are in the run page's URL."""

import streamlit as st

from aether.wire.history import RunDetail
from aether_dashboard.components import controls
from aether_dashboard.components.dataset_forms import build_add_link
from aether_dashboard.components.filters import get_filter_params, parse_run_filters
from aether_dashboard.components.markup import render_html
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import open_query


def render_run_navigation(context: PageContext, detail: RunDetail) -> None:
    list_params = {**context.workflow_ids, **get_filter_params(context.query)}
    tab_params = {"tab": tab} if (tab := context.get_param("tab")) else {}
    with (
        controls.report_errors("find the next run"),
        st.container(horizontal=True, vertical_alignment="center", key="run-navigation"),
    ):
        adjacent = context.workflow_api.get_adjacent_runs(
            detail.attempt_id or detail.run.run_id, **parse_run_filters(context.query, context.time_range)
        )
        st.button(
            "Back to the list",
            type="tertiary",
            on_click=open_query,
            args=[{"view": "runs", **list_params}],
        )
        for label, run_id in (("Previous run", adjacent.previous), ("Next run", adjacent.next)):
            st.button(
                label,
                disabled=run_id is None,
                on_click=open_query,
                args=[{**list_params, **tab_params, "run_id": run_id}],
            )
        if link := build_add_link(context, runs=detail.attempt_id or detail.run.run_id):
            with st.container(width="content"):
                render_html(link)
