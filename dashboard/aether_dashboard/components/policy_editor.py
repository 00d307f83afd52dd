"""The policy editor: edit a draft or request a suggestion, backtest it, and save it."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache

import streamlit as st
from markupsafe import Markup

from aether.policy_merge import merge_edits, merge_suggestion
from aether.unobserved_names import describe_unobserved_names, fetch_call_names
from aether.wire.guardrails import Backtest, BacktestRule, PolicyDocument, StoredPolicy
from aether.wire.workflows import WorkflowSummary
from aether_dashboard.components import controls
from aether_dashboard.components.formatting import compute_ratio, format_count, format_number, format_percent
from aether_dashboard.components.markup import (
    Stat,
    build_bar,
    build_heading,
    build_notice,
    build_stats,
    build_tag,
    render_html,
)
from aether_dashboard.components.payloads import format_value, parse_json
from aether_dashboard.components.policy_form import render_policy_form, validate_policy
from aether_dashboard.components.policy_summary import build_policy_diff, describe_rule_name, strip_metadata
from aether_dashboard.components.policy_versions import store_policy
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url, get_workflow_key


@dataclass
class Draft:
    rules: PolicyDocument
    base_rules: PolicyDocument
    """The rules that the draft was created from."""
    pending_json: str | None = None
    """Text from the JSON editor that has not passed validation."""
    backtest_inputs: tuple[PolicyDocument, PolicyDocument] | None = None
    """The stored policy and `rules` at the last backtest. A change to either requires a new backtest."""
    backtest: Backtest | None = None


def _get_draft_key(workflow: WorkflowSummary) -> str:
    return f"draft-{get_workflow_key(workflow)}"


def _build_violated_rule(workflow: WorkflowSummary, rule: BacktestRule, run_count: int) -> Markup:
    # Examples open in a new tab, because navigating away would discard the draft.
    examples = [
        build_tag(
            "div.small",
            build_tag("a", example.run_id, href=build_run_url(workflow, example.run_id), target="_blank"),
            build_tag("span.muted", f" {example.summary}"),
        )
        for example in rule.examples[:2]
    ]
    header = build_tag(
        "div.flex-row", build_tag("b.grow", describe_rule_name(rule.rule)), format_count(rule.runs, "run")
    )
    return build_tag("div.list-item", header, build_bar(rule.runs, run_count, "warning"), examples)


def _build_backtest_report(workflow: WorkflowSummary, backtest: Backtest) -> list[Markup]:
    verdict_stats = [
        Stat(label, format_number(run_count), format_percent(compute_ratio(run_count, backtest.runs)))
        for label, run_count in (("Would warn", backtest.warned), ("Would block", backtest.blocked))
    ]
    rules = [_build_violated_rule(workflow, rule, backtest.runs) for rule in backtest.rules if rule.runs]
    return [
        build_heading("Backtest", "Nothing was stored"),
        build_stats(Stat("Runs tried", format_number(backtest.runs)), *verdict_stats),
        build_tag(
            "p.muted.small",
            "Only a call that sends a check is stopped. Any other is reported as violated, not stopped.",
        )
        if backtest.blocked
        else Markup(),
        build_tag(
            "p.muted.small",
            f"Source rules skipped {format_count(backtest.untraced, 'run')} stored without sources.",
        )
        if backtest.untraced
        else Markup(),
        build_tag("div.list-group", rules)
        if rules
        else build_tag("p.muted", "No stored run violates this draft."),
    ]


def _render_json_editor(draft: Draft) -> None:
    def store_pending_json() -> None:
        draft.pending_json = st.session_state["policy-json"]

    if draft.pending_json is not None:
        with controls.report_errors("read the policy"):
            draft.rules = validate_policy(parse_json(draft.pending_json, "policy"))
            draft.pending_json = None
    text = format_value(draft.rules, indent=2) if draft.pending_json is None else draft.pending_json
    st.session_state["policy-json"] = text
    st.text_area("Policy as JSON", key="policy-json", on_change=store_pending_json, height=480)


def _render_conflict(policy: StoredPolicy, draft: Draft) -> None:
    """Render the changes of another operator and those of `draft`, which cannot be saved before a merge."""
    stored_rules = strip_metadata(policy.to_json_object())

    def merge_draft() -> None:
        draft.rules = deepcopy(merge_edits(draft.base_rules, draft.rules, stored_rules))
        draft.base_rules = stored_rules

    message = (
        f"Your draft is not saved: {policy.created_by} saved version {policy.version} after you began. "
        "Merge your changes into it, or discard them. Where both set the same value, yours is kept."
    )
    render_html(build_notice(message, "warning"))
    st.button(f"Merge into version {policy.version}", type="primary", on_click=merge_draft)
    render_html(
        build_heading("Their changes"),
        build_policy_diff(draft.base_rules, stored_rules),
        build_heading("Your changes"),
        build_policy_diff(draft.base_rules, draft.rules),
    )


def _render_review_panel(context: PageContext, policy: StoredPolicy | None, draft: Draft) -> None:
    """Render the Backtest and Save buttons, the backtest report, and the diff against `policy`."""
    stored_document = policy.to_json_object() if policy else {}
    stored_rules = strip_metadata(stored_document)
    buttons = controls.create_row()
    if buttons.button("Backtest", disabled=draft.pending_json is not None):
        with controls.report_errors("backtest"):
            # Set before the request, so that a failed backtest does not block saving a stricter policy.
            # The API validates the policy again on save.
            draft.backtest_inputs, draft.backtest = deepcopy((stored_document, draft.rules)), None
            draft.backtest = context.workflow_api.backtest_policy(draft.rules)
    is_backtested = draft.backtest_inputs == (stored_document, draft.rules) and draft.pending_json is None
    is_changed = draft.rules != stored_rules
    if buttons.button("Save", type="primary", disabled=not (is_backtested and is_changed)):
        with controls.report_errors("save"):
            saved_policy = store_policy(context, draft.rules, policy.version if policy else 0)
            del st.session_state[_get_draft_key(context.workflow)]
            controls.rerun_with_toast(f"Saved as version {saved_policy.version}.")
    observed_names = fetch_call_names(context.api, context.workflow.tenant_id, context.workflow.workflow_id)
    if warnings := describe_unobserved_names(draft.rules, observed_names):
        render_html(build_notice([build_tag("div", warning) for warning in warnings], "warning"))
    if is_backtested and draft.backtest:
        render_html(_build_backtest_report(context.workflow, draft.backtest))
    elif is_changed and not is_backtested:
        render_html(build_tag("p.muted.small", "Backtest the draft against stored runs before saving it."))
    # The diff is last because that of a suggested policy can fill several screens.
    version_note = f"against version {policy.version}" if policy else "this will be version 1"
    render_html(build_heading("Your changes", version_note), build_policy_diff(stored_document, draft.rules))


def render_policy_editor(context: PageContext, policy: StoredPolicy | None) -> None:
    rules = strip_metadata(policy.to_json_object()) if policy else {"mode": "warn"}
    new_draft = Draft(deepcopy(rules), rules)
    draft_key = _get_draft_key(context.workflow)
    draft: Draft = st.session_state.setdefault(draft_key, new_draft)
    editor_column, review_column = st.columns(2, gap="medium")
    with editor_column:
        with st.container(horizontal=True, vertical_alignment="center"):
            should_suggest = st.button("Suggest from history", icon=":material/lightbulb:")
            should_discard = st.button("Discard", type="tertiary")
            is_json_mode = st.toggle("Edit as JSON")
        with st.container(), controls.report_errors("suggest a policy"):
            if should_suggest:
                suggestion = context.workflow_api.suggest_policy(fresh=True)
                draft.rules = validate_policy(merge_suggestion(draft.rules, suggestion))
                draft.pending_json = None
        # Reset an unmodified draft to the latest version; otherwise saving it would revert that version.
        is_unmodified = draft.rules == draft.base_rules and draft.pending_json is None
        if should_discard or (draft.base_rules != rules and (is_unmodified or draft.rules == rules)):
            draft = st.session_state[draft_key] = new_draft
        if is_json_mode or draft.pending_json is not None:
            _render_json_editor(draft)
        else:
            render_policy_form(draft.rules, cache(context.fetch_fact_values))  # Cached for this render only.
    with review_column, st.container(key="changes"):
        if policy and draft.base_rules != rules:
            _render_conflict(policy, draft)
        else:
            _render_review_panel(context, policy, draft)
