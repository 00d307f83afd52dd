"""The layout that all pages share: the sidebar, routing to a view, and API error pages."""

from collections import Counter
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple

import streamlit as st
from streamlit.navigation.page import Page

from aether.client import ApiError
from aether.typed_client import DeploymentApi, iterate_items
from aether.wire.access import Role
from aether.wire.error_codes import ErrorCode
from aether.wire.workflows import WorkflowSummary
from aether_dashboard.components import onboarding
from aether_dashboard.components.branding import FAVICON, LOGO, STYLESHEET
from aether_dashboard.components.markup import (
    build_empty_state,
    build_link,
    build_notice,
    build_tag,
    build_two_line_cell,
    render_html,
)
from aether_dashboard.components.time_controls import COMPARED_PERIOD_PARAMS, render_time_zone_select
from aether_dashboard.components.toast import render_toast
from aether_dashboard.page_context import MAX_WORKFLOWS, PageContext
from aether_dashboard.session_client import SESSION_COOKIE, SIGN_IN_PATH, SIGN_OUT_PATH, create_client
from aether_dashboard.time_range import TIME_RANGE_PARAMS, InvalidTimeRangeError
from aether_dashboard.urls import Query, build_url, carry_time_range, get_workflow_key, open_query


class View(NamedTuple):
    label: str
    icon: str
    minimum_role: Role = "viewer"
    requires_workflow: bool = False


# Each key is a module in views/ that defines `render_page(context)`.
VIEWS = {
    "overview": View("Overview", "grid_view"),
    "alerts": View("Alerts", "notifications"),
    "decisions": View("Decisions", "alt_route"),
    "workflow": View("Workflow", "monitoring", requires_workflow=True),
    "runs": View("Runs", "list", requires_workflow=True),
    "sessions": View("Sessions", "forum", requires_workflow=True),
    "monitors": View("Monitors", "speed", requires_workflow=True),
    "datasets": View("Datasets", "dataset", requires_workflow=True),
    "experiment_list": View("Experiments", "experiment", requires_workflow=True),
    "compare": View("Compare", "compare_arrows", requires_workflow=True),
    "evaluators": View("Evaluators", "grading", requires_workflow=True),
    "guardrails": View("Guardrails", "shield", requires_workflow=True),
    "audit": View("Audit", "fact_check", "auditor"),
    "try_it": View("Try it", "science", "operator"),
    "settings": View("Settings", "settings", "operator"),
}
# The pages of one item, and the menu entry of each.
DETAIL_VIEWS = {
    **dict.fromkeys(("dataset", "dataset_case", "dataset_add"), "datasets"),
    **dict.fromkeys(("experiment", "experiment_case"), "experiment_list"),
    "run": "runs",
    "session": "sessions",
}


def _resolve_workflow(
    api: DeploymentApi, query: Query, workflows: list[WorkflowSummary]
) -> WorkflowSummary | None:
    """Return the workflow with the most runs among those that match the ids in `query`."""
    tenant_id, workflow_id = (query.get(name, [""])[-1] or None for name in ("tenant_id", "workflow_id"))
    matches = [
        workflow
        for workflow in workflows
        if tenant_id in (None, workflow.tenant_id) and workflow_id in (None, workflow.workflow_id)
    ]
    if not matches and workflow_id:  # `workflows` is truncated to MAX_WORKFLOWS.
        matches = api.list_workflows(tenant_id=tenant_id, workflow_id=workflow_id).items
    return max(matches, key=lambda workflow: workflow.runs, default=None)


def _fetch_context(api: DeploymentApi, query: Query) -> PageContext:
    caller = api.get_current_caller()
    workflows = list(islice(iterate_items(api.list_workflows, limit=MAX_WORKFLOWS), MAX_WORKFLOWS))
    return PageContext(api, caller, query, workflows, _resolve_workflow(api, query, workflows))


def _render_workflow_select(context: PageContext, view_name: str) -> None:
    selected = context.selected_workflow
    workflows = filter(None, [*context.workflows, selected])
    workflow_keys = sorted({(workflow.tenant_id, workflow.workflow_id) for workflow in workflows})
    id_counts = Counter(workflow_id for _, workflow_id in workflow_keys)

    def format_option(key: tuple[str, str]) -> str:
        tenant_id, workflow_id = key
        return f"{workflow_id} · {tenant_id}" if id_counts[workflow_id] > 1 else workflow_id

    def switch_workflow() -> None:
        tenant_id, workflow_id = st.session_state["workflow"]
        target = view_name if view_name in VIEWS and VIEWS[view_name].requires_workflow else "workflow"
        open_query({"view": target, "tenant_id": tenant_id, "workflow_id": workflow_id})

    st.session_state["workflow"] = get_workflow_key(selected) if selected else None
    st.selectbox(
        "Current workflow",
        workflow_keys,
        format_func=format_option,
        key="workflow",
        on_change=switch_workflow,
    )


def _render_sidebar(context: PageContext, page: Page, active_view_name: str) -> None:
    render_html(LOGO)
    for name, view in VIEWS.items():
        if not context.has_role(view.minimum_role) or (view.requires_workflow and not context.workflows):
            continue
        if name == "workflow":
            _render_workflow_select(context, active_view_name)
        query: dict[str, Any] = {"view": name, **context.workflow_ids}
        if name in ("alerts", "decisions"):
            query["scope"] = "all"
        with st.container(key=f"{'current' if name == active_view_name else 'nav'}-{name}"):
            st.page_link(
                page, label=view.label, icon=f":material/{view.icon}:", query_params=carry_time_range(query)
            )
    render_time_zone_select()
    caller = context.caller
    account = build_two_line_cell(caller.name, f"{caller.role} · {caller.tenant_id or 'all tenants'}")
    sign_out_form = build_tag("form", build_tag("button", "Sign out"), method="post", action=SIGN_OUT_PATH)
    render_html(build_tag("div.account", account, sign_out_form))


def _get_view_name(context: PageContext) -> str:
    if view_name := context.get_param("view"):
        return "overview" if view_name == "experiments" else view_name  # its name in released URLs
    if context.get_param("run_id"):
        return "run"
    return "workflow" if context.get_param("workflow_id") else "overview"


def _render_view(context: PageContext, page: Page) -> None:
    view_name = _get_view_name(context)
    menu_name = DETAIL_VIEWS.get(view_name, view_name)
    with st.sidebar, st.container(gap="xxsmall"):
        _render_sidebar(context, page, menu_name)
    view = VIEWS.get(menu_name)
    home_link = build_link("Go to Overview", build_url())
    st.set_page_config(page_title=f"{view.label} · Aether" if view else "Aether")
    if view is None:
        render_html(build_empty_state("There is no such page", home_link))
    elif not context.has_role(view.minimum_role):
        title = f"{view.label} needs the {view.minimum_role} role"
        render_html(build_empty_state(title, f"This key's role is {context.caller.role}. ", home_link))
    elif view.requires_workflow and not context.selected_workflow and context.get_param("workflow_id"):
        title = "No run of this workflow has arrived yet"
        render_html(build_empty_state(title, "If it has just ended, reload in a moment. ", home_link))
    elif view.requires_workflow and not context.selected_workflow:
        onboarding.render_onboarding(context)
    else:
        render_toast()
        # A key per view makes Streamlit clear the previous view, instead of dimming it while loading.
        with st.container(key=f"view-{view_name}"):
            try:
                import_module(f"aether_dashboard.views.{view_name}").render_page(context)
            except InvalidTimeRangeError as error:
                reset_url = context.build_current_url(
                    cursor=None, as_of=None, **dict.fromkeys(TIME_RANGE_PARAMS + COMPARED_PERIOD_PARAMS)
                )
                reset_link = build_link("Show all time", reset_url)
                render_html(build_empty_state("This time range is not valid", f"{error} ", reset_link))


def _render_api_error(error: ApiError, query: Query) -> None:
    if error.code == ErrorCode.UNAUTHENTICATED:
        sign_in_link = build_link(
            "Sign in again", SIGN_IN_PATH + build_url(None, None, **query).removeprefix("/")
        )
        render_html(build_empty_state("Your session has ended", sign_in_link, " to come back to this page."))
    # Transport failures and a proxy's error responses have no code, so this tests the HTTP status.
    elif error.status is None or error.status >= 500 or error.status == 429:
        is_archive_error = error.code == ErrorCode.ARCHIVE_UNAVAILABLE
        heading = (
            "An archived run could not be read. " if is_archive_error else "Aether's API is not responding. "
        )
        render_html(build_notice([build_tag("b", heading), str(error)], "danger"))
        st.button("Try again")
    else:
        home_link = build_link("Go to Overview", build_url())
        render_html(build_empty_state("This could not be shown", f"{error}. ", home_link))


def render_app() -> None:
    st.set_page_config(page_title="Aether", page_icon=FAVICON, layout="wide", initial_sidebar_state=224)
    st.html(STYLESHEET)
    page = st.navigation([st.Page(lambda: None, title="Aether", default=True)], position="hidden")
    query = {name: st.query_params.get_all(name) for name in st.query_params}
    try:
        with create_client(st.context.cookies.get(SESSION_COOKIE)) as client:
            _render_view(_fetch_context(DeploymentApi(client), query), page)
    except ApiError as error:
        _render_api_error(error, query)
