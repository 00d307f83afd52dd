"""A tenant's archive setting and status."""

import streamlit as st

from aether.wire.archive import MAX_COUNTED_BACKLOG, ArchiveStatus
from aether_dashboard.components import controls, forms
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import build_notice, build_tag, render_html
from aether_dashboard.components.retention_settings import select_tenant
from aether_dashboard.components.unknown_names import build_unknown_scope_notice
from aether_dashboard.page_context import PageContext

_FIELD_LABELS = {"days": "Days before archiving"}
_EXPLANATION = (
    "The steps, input and output of older runs move to object storage, which frees the database's disk. "
    "Archived runs are still listed and searched, and open as before."
)


def _format_size(byte_count: int) -> str:
    for unit, unit_bytes in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.1f} {unit}"
    return format_count(byte_count, "byte")


def _describe_progress(status: ArchiveStatus) -> str:
    text = f"The archive has {format_count(status.run_count, 'run')} in {_format_size(status.byte_count)}."
    if backlog := status.backlog_run_count:
        text += f" Waiting: {'at least ' * (backlog == MAX_COUNTED_BACKLOG)}{format_count(backlog, 'run')}."
    if status.pending_erasure_count:
        text += f" Deleted runs are being erased from {format_count(status.pending_erasure_count, 'file')}."
    return text


def _list_warnings(status: ArchiveStatus) -> list[str]:
    warnings = []
    if not status.is_configured:
        warnings.append("This deployment has no archive. Set AETHER_ARCHIVE_URL on the server to use one.")
    elif status.unverified_object_count:
        files = format_count(status.unverified_object_count, "file")
        warnings.append(f"The archive's URL has changed. Not found at the new one yet: {files}.")
    if status.last_error:
        warnings.append(f"Last error, {format_datetime(status.last_error_at)}: {status.last_error}.")
    return warnings


def render_archive_settings(context: PageContext) -> None:
    tenant_id = select_tenant(context)
    form = forms.Form(f"archive-{tenant_id}")
    status = context.api.get_archive(tenant_id)
    summary = (
        f"Runs are archived after {format_count(status.days, 'day')}." if status.days else "Archiving is off."
    )
    render_html(
        build_unknown_scope_notice(context, tenant_id),
        build_tag("p.lead", summary),
        build_tag("p", _describe_progress(status)),
        build_tag("p.muted", _EXPLANATION),
        *(build_notice(warning, "warning") for warning in _list_warnings(status)),
    )
    days = st.number_input(
        _FIELD_LABELS["days"],
        value=status.days,
        step=1,
        width=260,
        key=f"{form.key}-{status.days}",
        disabled=not status.is_configured,
    )
    with controls.create_row():
        should_save = st.button("Save", type="primary", disabled=days in (None, status.days))
        should_disable = st.button("Turn off archiving", disabled=status.days is None)
    if should_save or should_disable:
        with form.guard_submission("save", _FIELD_LABELS):
            context.api.set_archive(tenant_id, None if should_disable else days)
            form.finish_submission("Archiving is off." if should_disable else "Archive setting saved.")
