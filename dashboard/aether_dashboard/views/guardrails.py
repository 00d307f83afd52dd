"""The Guardrails page: a workflow's approvals, policy, policy versions, incidents and waivers."""

from aether.client import ApiError
from aether.wire.error_codes import ErrorCode
from aether.wire.guardrails import StoredPolicy
from aether_dashboard.components import controls
from aether_dashboard.components.approval_history import render_approval_history
from aether_dashboard.components.approval_inbox import fetch_open_requests, render_approval_inbox
from aether_dashboard.components.incident_list import render_incident_list
from aether_dashboard.components.markup import build_empty_state, render_html
from aether_dashboard.components.payloads import render_json_toggle
from aether_dashboard.components.policy_editor import render_policy_editor
from aether_dashboard.components.policy_summary import build_policy_summary
from aether_dashboard.components.policy_versions import render_policy_versions
from aether_dashboard.components.waivers import render_waivers
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.page_context import PageContext


def _fetch_policy(context: PageContext) -> StoredPolicy | None:
    try:
        return context.workflow_api.get_policy()
    except ApiError as error:
        if error.code != ErrorCode.NOT_FOUND:
            raise
        return None


def _render_policy_tab(context: PageContext, policy: StoredPolicy | None) -> None:
    if context.has_role("operator"):
        render_policy_editor(context, policy)
    elif policy:
        document = policy.to_json_object()
        render_html(build_policy_summary(document))
        render_json_toggle(document)
    else:
        render_html(build_empty_state("This workflow has no policy", "An operator can write one here."))


def render_page(context: PageContext) -> None:
    policy = _fetch_policy(context)
    subtitle = f"Version {policy.version}, in {policy.mode} mode" if policy else "No policy yet"
    render_workflow_title(context.workflow, "Guardrails", subtitle)
    # Approvals is the first and default tab, because the link in an approval webhook has no `tab` parameter.
    # The inbox displays its own count, which it refreshes.
    pending_approvals = context.get_param("tab") not in (None, "approvals") and fetch_open_requests(
        context, "pending"
    )
    tab_labels = {
        "approvals": f"Approvals ({len(pending_approvals):,})" if pending_approvals else "Approvals",
        "policy": "Policy",
        "versions": "Versions",
        "incidents": "Incidents",
        "waivers": "Waivers",
    }
    match controls.render_tabs(context, tab_labels):
        case "approvals":
            render_approval_inbox(context)
            render_approval_history(context)
        case "policy":
            _render_policy_tab(context, policy)
        case "versions" if policy:
            render_policy_versions(context)
        case "versions":
            render_html(build_empty_state("This workflow has no policy"))
        case "incidents":
            render_incident_list(context)
        case "waivers":
            render_waivers(context)
