"""A tenant's retention period."""

import streamlit as st

from aether.wire.retention import RetentionPreview
from aether_dashboard.components import controls, forms
from aether_dashboard.components.collections import RETENTION_NOTE
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import build_notice, build_tag, render_html
from aether_dashboard.components.unknown_names import build_unknown_scope_notice
from aether_dashboard.page_context import PageContext

_FIELD_LABELS = {"days": "Days to keep"}


def _describe_preview(preview: RetentionPreview) -> str:
    if preview.first_deletion_at is None:
        return "This tenant has no run to delete."
    deletion_time = format_datetime(preview.first_deletion_at)
    if not preview.run_count:
        return f"No run is that old yet. The oldest will be deleted within an hour of {deletion_time}."
    runs = ("At least " if preview.is_count_capped else "") + format_count(preview.run_count, "run")
    return (
        f"{runs} that began before {format_datetime(preview.cutoff)} will be deleted, starting at "
        f"{deletion_time}. After that, expired runs are deleted every hour."
    )


def _render_retention_form(context: PageContext, tenant_id: str) -> None:
    form = forms.Form(f"retention-{tenant_id}")
    current_days = context.api.get_retention(tenant_id).days
    summary = (
        f"Runs are deleted after {format_count(current_days, 'day')}."
        if current_days
        else "Runs are kept indefinitely."
    )
    render_html(
        build_unknown_scope_notice(context, tenant_id),
        build_tag("p.lead", summary),
        build_tag("p.muted", "Datasets and experiments are kept. ", RETENTION_NOTE),
    )
    key = f"{form.key}-{current_days}"
    days = st.number_input("Days to keep", value=current_days, step=1, width=260, key=key)
    is_valid = False
    with st.container(), controls.report_errors("preview the deletion", _FIELD_LABELS):
        if days is not None:
            preview = context.api.preview_retention(tenant_id, days)
            render_html(
                build_notice(_describe_preview(preview), "warning" if preview.run_count else "neutral")
            )
            is_valid = days != current_days
    with st.container():
        if is_valid and days and (current_days is None or days < current_days):
            label = f"Delete runs older than {format_count(days, 'day')}. This cannot be undone."
            is_valid = st.checkbox(label, key=f"{key}-confirm-{days}")
    with controls.create_row():
        should_save = st.button("Save", type="primary", disabled=not is_valid)
        should_disable = st.button("Turn off retention", disabled=current_days is None)
    if (should_save and is_valid) or should_disable:
        with form.guard_submission("save", _FIELD_LABELS):
            context.api.set_retention(tenant_id, None if should_disable else days)
            form.finish_submission("Retention is off." if should_disable else "Retention saved.")


def select_tenant(context: PageContext) -> str:
    """A tenant that has no run yet can be typed in."""
    tenant_ids = {workflow.tenant_id for workflow in context.workflows}
    default = context.caller.tenant_id or context.get_param("tenant") or context.workflow_ids.get("tenant_id")
    if default:
        tenant_ids.add(default)
    if not tenant_ids:
        tenant_ids.add("default")
    labels = {tenant_id: tenant_id for tenant_id in sorted(tenant_ids)}
    accepts_any_tenant = context.caller.tenant_id is None
    return controls.render_select(
        context, "tenant", "Tenant", labels, default, width=260, accept_new_options=accepts_any_tenant
    )


def render_retention_settings(context: PageContext) -> None:
    _render_retention_form(context, select_tenant(context))
