"""The form that creates a webhook."""

import re
from typing import get_args

import streamlit as st
from pydantic import HttpUrl, ValidationError

from aether.limits import MAX_ID_LENGTH
from aether.wire.webhooks import EVENT_LABELS, CreatedWebhook, WebhookEventKind
from aether_dashboard.components import controls, forms
from aether_dashboard.components.markup import build_notice, render_html
from aether_dashboard.components.unknown_names import build_unknown_scope_notice
from aether_dashboard.page_context import PageContext

FORMAT_LABELS = {"json": "JSON", "slack": "Slack", "pagerduty": "PagerDuty"}
SEVERITY_LABELS = {
    "low": "Any severity",
    "medium": "Medium and above",
    "high": "High and critical",
    "critical": "Critical only",
}


def _parse_url(text: str, is_required: bool) -> str | None:
    try:
        return str(HttpUrl(text)) if text or is_required else None
    except ValidationError:
        raise ValueError("enter a URL that starts with https:// or http://") from None


def _parse_headers(text: str) -> dict[str, str]:
    headers: dict[str, str] = {}
    for number, line in enumerate(filter(str.strip, text.splitlines()), 1):
        name, separator, value = map(str.strip, line.partition(":"))
        if not separator:
            raise ValueError(f"write header {number} as Name: value")
        if name in headers:
            raise ValueError(f"header {number} repeats the name of an earlier one")
        headers[name] = value
    return headers


def _render_fields_and_create(context: PageContext, form: forms.Form, message_format: str) -> None:
    is_pagerduty = message_format == "pagerduty"
    with controls.create_row():
        name = st.text_input("Name", placeholder="Optional", max_chars=MAX_ID_LENGTH, width=220).strip()
        url = st.text_input("URL", placeholder="Optional" if is_pagerduty else "https://").strip()
    routing_key = st.text_input("Integration key", type="password").strip() if is_pagerduty else None
    with controls.create_row():
        default_tenant_id = context.workflow_ids.get("tenant_id")
        tenant_id = controls.render_tenant_input(
            context, default_tenant_id, max_chars=MAX_ID_LENGTH, width=150
        )
        workflow_id = st.text_input(
            "Workflow id", placeholder="All", max_chars=MAX_ID_LENGTH, width=150
        ).strip()
        min_severity = st.selectbox(
            "Severity", SEVERITY_LABELS, format_func=SEVERITY_LABELS.__getitem__, width=190
        )
        known_environments = sorted(
            {item for workflow in context.workflows for item in workflow.environments}
        )
        environments = st.multiselect(
            "Environments", known_environments, placeholder="All", accept_new_options=True, width=260
        )
    kinds = list(get_args(WebhookEventKind))
    events = st.pills(
        "Events",
        kinds,
        selection_mode="multi",
        default=kinds,
        format_func=EVENT_LABELS.__getitem__,
        wrap=True,
    )
    header_text = st.text_area(
        "Headers", placeholder="Name: value, one a line. Optional, and never shown again.", height=68
    )
    if not st.form_submit_button("Add webhook", type="primary"):
        return
    with form.guard_submission("add the webhook", {"routing_key": "Integration key"}):
        if not tenant_id:
            raise ValueError("enter a tenant")
        if not events:
            raise ValueError("select at least one event")
        if is_pagerduty and not re.fullmatch(r"\S+", routing_key or ""):
            raise ValueError("enter the integration key of a PagerDuty service")
        webhook = context.api.create_webhook(
            tenant_id,
            _parse_url(url, is_required=not is_pagerduty),
            workflow_id=workflow_id or None,
            format=message_format,
            events=events,
            name=name or None,
            min_severity=min_severity,
            environments=environments or None,
            headers=_parse_headers(header_text),
            routing_key=routing_key,
        )
        form.finish_submission("Webhook added.", result=webhook)


def render_webhook_form(context: PageContext) -> None:
    form = forms.Form("webhook")
    message_format = st.selectbox("Format", FORMAT_LABELS, format_func=FORMAT_LABELS.__getitem__, width=220)
    with st.form(form.key):
        _render_fields_and_create(context, form, message_format)
    if webhook := form.get_result(CreatedWebhook):
        message = f"Added webhook {webhook.id}. Copy its signing secret now. It is not shown again."
        render_html(
            build_unknown_scope_notice(
                context, webhook.tenant_id, webhook.workflow_id, webhook.environments or ()
            ),
            build_notice(message, "warning"),
        )
        st.code(webhook.secret, None, wrap_lines=True)
        st.button("Hide", on_click=form.clear_result)
