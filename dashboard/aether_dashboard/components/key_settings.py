"""Creating, listing and revoking API keys."""

from collections.abc import Sequence

import streamlit as st
from markupsafe import Markup

from aether.wire.access import ApiKey, CreatedApiKey
from aether_dashboard.components import controls, forms
from aether_dashboard.components.formatting import format_relative_time, truncate_text
from aether_dashboard.components.markup import (
    build_badge,
    build_empty_state,
    build_notice,
    build_table,
    build_tag,
    build_two_line_cell,
    render_html,
)
from aether_dashboard.components.onboarding import format_shell_exports
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.unknown_names import build_unknown_scope_notice
from aether_dashboard.page_context import PageContext

ROLE_LABELS = {
    "agent": "agent: send runs",
    "viewer": "viewer: read",
    "auditor": "auditor: and evidence",
    "operator": "operator: and act",
    "admin": "admin: everything",
}


def _render_create_form(context: PageContext) -> None:
    form = forms.Form("key")
    with st.form(form.key), controls.create_row():
        name = st.text_input("Name", placeholder="support-agent")
        role = st.selectbox("Role", ROLE_LABELS, format_func=ROLE_LABELS.__getitem__)
        tenant_id = controls.render_tenant_input(context, placeholder="All tenants") or None
        is_submitted = st.form_submit_button("Create key", type="primary")
    with st.container():
        if is_submitted:
            with form.guard_submission("create the key"):
                form.finish_submission(
                    "Key created.", result=context.api.create_key(name.strip(), role, tenant_id)
                )
        if key := form.get_result(CreatedApiKey):
            render_html(
                key.tenant_id and build_unknown_scope_notice(context, key.tenant_id),
                build_notice(f"Copy the password of {key.name} now. It is not shown again.", "warning"),
            )
            st.code(format_shell_exports(key.username, key.password), "bash", wrap_lines=True)
            st.button("Hide", on_click=form.clear_result)


def _build_keys_table(keys: Sequence[ApiKey]) -> Markup:
    rows = [
        (
            build_two_line_cell(key.name, key.username),
            key.role,
            build_tag("div.truncate.name", key.tenant_id or "all"),
            build_two_line_cell(
                format_relative_time(key.created_at), truncate_text(f"by {key.created_by}", 30)
            ),
            build_badge("revoked") if key.revoked_at else build_badge("active", "success"),
        )
        for key in keys
    ]
    return build_table({"Key": "main", "Role": "", "Tenant": "", "Created": "", "State": ""}, rows)


def _render_revoke_form(context: PageContext, active_keys: list[ApiKey]) -> None:
    labels = {key.username: f"{key.name} ({key.username})" for key in active_keys}
    with controls.create_row():
        username = st.selectbox("Revoke a key", labels, index=None, format_func=labels.__getitem__, width=380)
        consequence = (
            f"Revoke {labels.get(username or '')}? Agents that use it can no longer send runs or "
            "check calls. This cannot be undone."
        )
        if username == context.caller.username:
            consequence += " You are signed in with it, and will be signed out."
        forms.render_confirmation(
            "Revoke",
            consequence,
            lambda: context.api.revoke_key(username or ""),
            "Revoked. Its sessions have ended.",
            key=f"key-{username}",
            disabled=not username,
        )


def render_key_settings(context: PageContext) -> None:
    _render_create_form(context)
    page = fetch_page(context, context.api.list_keys, 50)
    render_html(_build_keys_table(page.items) if page.items else build_empty_state("No keys yet"), page.links)
    if active_keys := [key for key in page.items if not key.revoked_at]:
        _render_revoke_form(context, active_keys)
