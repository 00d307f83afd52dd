"""The list of webhooks, and one webhook with its actions."""

import streamlit as st
from markupsafe import Markup

from aether.typed_client import iterate_items
from aether.wire.webhooks import EVENT_LABELS, Webhook
from aether_dashboard.components import controls, forms
from aether_dashboard.components.delivery_log import build_delivery_log
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import (
    build_badge,
    build_definition_list,
    build_empty_state,
    build_heading,
    build_link,
    build_notice,
    build_row_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.unknown_names import build_unknown_scope_notice
from aether_dashboard.components.webhook_form import FORMAT_LABELS, SEVERITY_LABELS, render_webhook_form
from aether_dashboard.page_context import PageContext

DELIVERY_PAGE_SIZE = 20


def _format_destination(webhook: Webhook) -> str:
    if not webhook.destination_suffix:
        return webhook.host
    separator = ", key " if webhook.format == "pagerduty" else "/"
    return f"{webhook.host}{separator}…{webhook.destination_suffix}"


def _format_title(webhook: Webhook) -> str:
    return f"#{webhook.id} {webhook.name or _format_destination(webhook)}"


def _describe_route(webhook: Webhook) -> dict[str, str]:
    return {
        "Destination": f"{FORMAT_LABELS[webhook.format]} to {_format_destination(webhook)}",
        "Workflow": f"{webhook.tenant_id} / {webhook.workflow_id or 'all workflows'}",
        "Environments": ", ".join(webhook.environments or ["All environments"]),
        "Severity": SEVERITY_LABELS[webhook.min_severity],
        "Events": "All events"
        if webhook.all_events
        else ", ".join(EVENT_LABELS[kind] for kind in webhook.events),
    }


def _build_unknown_scope_notice(context: PageContext, webhook: Webhook) -> Markup | None:
    return build_unknown_scope_notice(
        context, webhook.tenant_id, webhook.workflow_id, webhook.environments or ()
    )


def _build_webhook_item(context: PageContext, webhook: Webhook) -> Markup:
    link = build_row_link(_format_title(webhook), context.build_current_url(webhook=webhook.id, cursor=None))
    return build_tag(
        "div.list-item",
        build_tag("div.flex-row.wrapping", link, webhook.is_failing and build_badge("failing", "danger")),
        build_tag("div.muted.small", " · ".join(_describe_route(webhook).values())),
        _build_unknown_scope_notice(context, webhook),
    )


def _render_actions(context: PageContext, webhook: Webhook) -> None:
    form = forms.Form(f"webhook-test-{webhook.id}")
    with controls.create_row():
        should_send_test = st.button("Send a test", key=form.key)
        forms.render_confirmation(
            "Delete",
            f"Delete {_format_title(webhook)}, its signing secret and its log? This cannot be undone.",
            lambda: context.api.delete_webhook(webhook.id),
            "Deleted.",
            key=f"webhook-{webhook.id}",
            navigate=lambda: controls.update_query(webhook=None),
        )
    if should_send_test:
        with form.guard_submission("send a test"):
            context.api.send_test_event(webhook.id)
            form.finish_submission("The test is first in the log.", navigate=controls.update_query)


def _render_webhook(context: PageContext, webhook_id: int) -> None:
    webhook = context.api.get_webhook(webhook_id)
    properties = _describe_route(webhook) | {
        "Headers": ", ".join(webhook.header_names),
        "Added": f"{format_datetime(webhook.created_at)} by {webhook.created_by}",
    }
    render_html(
        build_tag("div", build_link("All webhooks", context.build_current_url(webhook=None, cursor=None))),
        build_heading(_format_title(webhook)),
        webhook.is_failing and build_notice("The latest message was not delivered.", "danger"),
        _build_unknown_scope_notice(context, webhook),
        build_definition_list(properties),
    )
    _render_actions(context, webhook)
    page = context.api.list_deliveries(webhook.id, cursor=context.cursor, limit=DELIVERY_PAGE_SIZE)
    if page.items:
        render_html(build_heading("Deliveries"), build_delivery_log(page.items))
        render_page_links(context, page, DELIVERY_PAGE_SIZE, f"{webhook.delivery_count:,}")
    else:
        render_html(build_empty_state("Nothing has been sent yet"))


def render_webhook_settings(context: PageContext) -> None:
    webhooks = list(iterate_items(context.api.list_webhooks))
    if selected := next((item for item in webhooks if str(item.id) == context.get_param("webhook")), None):
        _render_webhook(context, selected.id)
        return
    items = [_build_webhook_item(context, webhook) for webhook in webhooks]
    render_html(
        (build_heading(format_count(len(items), "webhook")), build_tag("div.list-group", items))
        if items
        else build_empty_state("No webhooks yet"),
        build_heading("Add a webhook"),
    )
    render_webhook_form(context)
