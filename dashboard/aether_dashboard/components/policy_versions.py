"""The versions of a workflow's policy: comparing, storing and restoring them."""

import streamlit as st

from aether.client import ApiError
from aether.typed_client import iterate_items
from aether.wire.error_codes import ErrorCode
from aether.wire.guardrails import PolicyDocument, StoredPolicy
from aether_dashboard.components import controls
from aether_dashboard.components.formatting import format_clock_time, format_datetime
from aether_dashboard.components.forms import render_confirmation
from aether_dashboard.components.markup import build_heading, render_html
from aether_dashboard.components.policy_summary import build_policy_diff, build_policy_summary, strip_metadata
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import get_workflow_key


def store_policy(context: PageContext, document: PolicyDocument, expected_version: int) -> StoredPolicy:
    """Raises ValueError if another operator has stored a version after `expected_version`."""
    try:
        return context.workflow_api.put_policy(document, expected_version=expected_version)
    except ApiError as error:
        if error.code != ErrorCode.CONFLICT:
            raise
        latest = context.workflow_api.get_policy()
        raise ValueError(
            f"{latest.created_by} has just saved version {latest.version}. Review it first."
        ) from None


def _render_restore_button(context: PageContext, policy: StoredPolicy, current: StoredPolicy) -> None:
    # A click reruns the page, so `current` may be newer than the version that the operator saw.
    state_key = f"displayed-version-{get_workflow_key(context.workflow)}"
    displayed_version = st.session_state.get(state_key, current.version)
    st.session_state[state_key] = current.version
    render_confirmation(
        f"Restore version {policy.version}",
        f"Its rules replace those of version {current.version} at once, in {policy.mode} mode. "
        f"Version {current.version} stays in this list.",
        lambda: store_policy(context, policy.to_document(), displayed_version),
        f"The rules of version {policy.version} are in force again.",
        key=f"restore-{get_workflow_key(context.workflow)}-{policy.version}",
        navigate=lambda: controls.update_query(policy_version=None, against=None),
    )


def render_policy_versions(context: PageContext) -> None:
    versions = list(iterate_items(context.workflow_api.list_policy_versions, limit=200))
    policies = {str(policy.version): policy for policy in versions}
    labels = {
        version: f"v{version} · {format_clock_time(policy.created_at)} · {policy.created_by}"
        for version, policy in policies.items()
    }
    with controls.create_row():
        version = controls.render_select(
            context, "policy_version", "Version", labels, dependent_params=["against"]
        )
        policy, current = policies[version], versions[0]
        base_version = controls.render_select(
            context, "against", "Compared with", labels | {"0": "No policy"}, str(policy.version - 1)
        )
    document, current_document = policy.to_json_object(), current.to_json_object()
    base_document = policies[base_version].to_json_object() if base_version in policies else {}
    in_force_note = " · in force" if policy is current else ""
    render_html(
        build_heading("What changed"),
        build_policy_diff(base_document, document),
        build_heading(
            f"Version {policy.version} in full", format_datetime(policy.created_at) + in_force_note
        ),
        build_policy_summary(document),
    )
    if context.has_role("operator") and strip_metadata(document) != strip_metadata(current_document):
        render_html(
            build_heading("Restoring it would change", f"against version {current.version}"),
            build_policy_diff(current_document, document),
        )
        _render_restore_button(context, policy, current)
