"""A workflow's waivers, and the form that creates one."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import streamlit as st
from markupsafe import Markup

from aether.client import Client
from aether.typed_client import WorkflowApi
from aether.wire.guardrails import Waiver
from aether_dashboard.components import controls
from aether_dashboard.components.formatting import format_clock_time, format_relative_time
from aether_dashboard.components.forms import Form
from aether_dashboard.components.markup import build_badge, build_empty_state, build_tag, render_html
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.policy_summary import describe_rule, describe_rule_name
from aether_dashboard.page_context import PageContext

DURATION_LABELS_BY_HOURS = {1: "1 hour", 24: "1 day", 24 * 7: "7 days", 24 * 30: "30 days"}


def _render_waiver_form(context: PageContext, rule_labels: Mapping[str, str]) -> None:
    form = Form("waiver")
    with st.form(form.key), controls.create_row():
        # No rule is preselected among several: if the selected one is removed, no other must replace it.
        rule_name = st.selectbox(
            "Rule",
            rule_labels,
            index=0 if len(rule_labels) == 1 else None,
            format_func=lambda name: rule_labels.get(name, name),
            width=340,
        )
        reason = st.text_input("Reason")
        hours = st.selectbox(
            "For",
            DURATION_LABELS_BY_HOURS,
            index=1,
            format_func=DURATION_LABELS_BY_HOURS.__getitem__,
            width=110,
        )
        is_submitted = st.form_submit_button("Waive", type="primary")
    if is_submitted:
        with form.guard_submission("waive the rule"):
            expires_at = datetime.now(UTC) + timedelta(hours=hours)
            context.workflow_api.create_waiver(rule_name or "", reason, expires_at)
            form.finish_submission(
                f"Waived until {format_clock_time(expires_at)}. The rule's violations stay visible."
            )


def _build_waiver_details(waiver: Waiver, rule_label: str | None) -> Markup:
    if waiver.active:
        badge, expiry_verb = build_badge("in force", "warning"), "ends"
    elif waiver.revoked_by:
        badge, expiry_verb = build_badge("revoked"), f"revoked by {waiver.revoked_by}"
    else:
        badge, expiry_verb = build_badge("expired"), "ended"
    metadata = f"{waiver.created_by} · {expiry_verb} {format_relative_time(waiver.expires_at)}"
    header = build_tag(
        "div.flex-row",
        badge,
        build_tag("b", rule_label or describe_rule_name(waiver.rule), title=waiver.rule),
    )
    return build_tag("div", header, waiver.reason, build_tag("div.muted.small", metadata))


def _render_waiver(context: PageContext, waiver: Waiver, rule_labels: Mapping[str, str]) -> None:
    def restore_waiver(client: Client) -> None:
        workflow_api = WorkflowApi(client, context.workflow.tenant_id, context.workflow.workflow_id)
        workflow_api.create_waiver(waiver.rule, waiver.reason, waiver.expires_at)

    form = Form(f"revoke-waiver-{waiver.id}")
    with st.container(border=True, horizontal=True, vertical_alignment="center", wrap=False):
        render_html(_build_waiver_details(waiver, rule_labels.get(waiver.rule)))
        should_revoke = waiver.active and context.has_role("operator") and st.button("Revoke", form.key)
    if should_revoke:
        with form.guard_submission("revoke the waiver"):
            revoked = context.workflow_api.revoke_waiver(waiver.id)
            effect = revoked.describe_effect(
                format_clock_time, lambda name: f"“{rule_labels.get(name, name)}”"
            )
            form.finish_submission(f"Revoked. {effect}.", undo_action=restore_waiver)


def render_waivers(context: PageContext) -> None:
    rule_labels = {rule.rule: describe_rule(rule) for rule in context.workflow_api.list_policy_rules().items}
    if rule_labels and context.has_role("operator"):
        with st.container():
            _render_waiver_form(context, rule_labels)
    page = fetch_page(context, context.workflow_api.list_waivers, 20)
    for waiver in page.items:
        _render_waiver(context, waiver, rule_labels)
    description = "A waiver stops one rule from warning or blocking until it expires."
    render_html(page.links or build_empty_state("No waivers", description))
