"""The Try it page: assess a run without storing it, and seed the demo workflow."""

from contextlib import suppress
from typing import Any, NamedTuple

import streamlit as st
from markupsafe import Markup
from pydantic import ValidationError

from aether.unobserved_names import describe_unobserved_names, fetch_call_names
from aether.wire.assessment import Assessment
from aether.wire.run import Run
from aether_dashboard.components import controls
from aether_dashboard.components.findings import build_findings_list, get_assessment_stats
from aether_dashboard.components.formatting import format_number
from aether_dashboard.components.markup import (
    Stat,
    build_heading,
    build_notice,
    build_stats,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.payloads import format_value, parse_json, render_json_toggle
from aether_dashboard.components.unknown_names import build_unknown_scope_notice
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import open_query

type RunDocument = dict[str, Any]
"""A run as the JSON that the user edits. The API validates it."""

SAMPLE_POLICY = {"mode": "warn", "max_step_count": 8, "max_latency_ms": 1800}
SAMPLE_STEP = {"name": "refund", "kind": "tool", "latency_ms": 2000, "selected_action": "refund"}


class DryRun(NamedTuple):
    input_texts: tuple[str, str]
    """The payload and the inline policy from which `assessment` was computed."""
    assessment: Assessment
    notices: list[Markup | None]


def _is_empty_field(name: str, value: object) -> bool:
    """An empty or false payload is data, so a payload field is empty only if it is null."""
    return value is None or (not name.endswith("_payload") and (value is False or value in ([], {})))


def _drop_empty_fields(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if not _is_empty_field(name, value)}


def create_editable_document(run: Run) -> RunDocument:
    """Return `run` without its empty fields, with identifying fields first."""
    document = run.model_dump(mode="json", exclude={"guardrail_policy"})
    if run.guardrail_policy:
        document["guardrail_policy"] = run.guardrail_policy.model_dump(mode="json", exclude_none=True)
    document["steps"] = [{"name": step["name"]} | _drop_empty_fields(step) for step in document["steps"]]
    leading_fields = {name: document[name] for name in ("tenant_id", "workflow_id", "run_id", "started_at")}
    return leading_fields | _drop_empty_fields(document)


def _build_name_notices(context: PageContext, body: RunDocument) -> list[Markup | None]:
    """Warn about the names in the valid run `body`, and in its policy, that no stored run has."""
    run = Run.model_validate({"tenant_id": context.caller.tenant_id or "default"} | body)
    if notice := build_unknown_scope_notice(context, run.tenant_id, run.workflow_id, [run.environment]):
        return [notice]
    if run.guardrail_policy is None:
        return []
    observed_names = fetch_call_names(context.api, run.tenant_id, run.workflow_id)
    for step in run.steps:
        observed_names.update(filter(None, (step.name, step.tool_name, step.selected_action)))
    warnings = describe_unobserved_names(run.guardrail_policy.model_dump(exclude_none=True), observed_names)
    return [build_notice(warning, "warning") for warning in warnings]


def _assess_input(context: PageContext, payload_text: str, policy_text: str) -> DryRun:
    body = parse_json(payload_text, "payload")
    if not isinstance(body, dict):
        raise ValueError("the payload must be one run, as a JSON object")
    notices: list[Markup | None] = []
    if policy_text.strip() and body.get("guardrail_policy") is not None:
        notices.append(
            build_notice("The payload has its own policy, so the other one was not used.", "warning")
        )
    elif policy_text.strip():
        body["guardrail_policy"] = parse_json(policy_text, "policy")
    assessment = context.api.observe_run(body, dry_run=True)
    # The API also accepts forms of a run that the model does not, such as the shared form.
    with suppress(ValidationError):
        notices += _build_name_notices(context, body)
    return DryRun((payload_text, policy_text), assessment, notices)


def _fetch_initial_document(context: PageContext) -> RunDocument:
    """Return the run in the URL, else the workflow's latest run, else a sample."""
    if context.selected_workflow:
        run_id = context.get_param("run_id")
        if run_id is None and (latest_runs := context.workflow_api.list_runs(limit=1).items):
            run_id = latest_runs[0].run_id
        if run_id:
            return create_editable_document(context.workflow_api.get_run(run_id).run)
    return {
        "tenant_id": context.caller.tenant_id or "default",
        "workflow_id": "my-agent",
        "run_id": "trial",
        "started_at": "2026-04-01T09:00:00Z",
        "latency_ms": 2000,
        "steps": [SAMPLE_STEP],
    }


def _render_result(dry_run: DryRun) -> None:
    assessment = dry_run.assessment
    risk_score = Stat("Risk score", format_number(assessment.risk_score), "from 0 to 1")
    if assessment.assessed:
        no_findings_notice = build_notice("No signal and no violation.", "success")
    else:
        no_findings_notice = build_notice(assessment.reason, "warning")
    render_html(
        build_heading("Result"),
        dry_run.notices,
        build_stats(*get_assessment_stats(assessment), risk_score),
        build_findings_list(assessment) or no_findings_notice,
    )
    render_json_toggle(assessment.to_json_object())


def _render_dry_run_tab(context: PageContext) -> None:
    # The text is kept in the session state, so that a newly ingested run does not replace the user's edits.
    payload_key = f"payload-{context.workflow_ids}-{context.get_param('run_id')}"
    result_key = f"result-{payload_key}"
    if payload_key not in st.session_state:
        st.session_state[payload_key] = format_value(_fetch_initial_document(context), indent=2)
    with st.container(key="dry-run-input"):
        payload_column, policy_column = st.columns([3, 2])
    payload_text = payload_column.text_area("Payload", height=340, key=payload_key, persist_state="session")
    policy_text = policy_column.text_area(
        "Inline policy (optional)",
        placeholder=format_value(SAMPLE_POLICY, indent=2),
        height=340,
        key=f"policy-{payload_key}",
        persist_state="session",
    )
    with st.container(horizontal=True, vertical_alignment="center"):
        is_submitted = st.button("Dry run", type="primary")
        description = (
            "Assessed against the baseline and the stored policy; with the id of a stored run, "
            "against the runs before it. Nothing is stored."
        )
        render_html(build_tag("span.muted", description))
    if is_submitted:
        st.session_state.pop(result_key, None)
        with controls.report_errors("assess this run"):
            st.session_state[result_key] = _assess_input(context, payload_text, policy_text)
    dry_run: DryRun | None = st.session_state.get(result_key)
    if dry_run and dry_run.input_texts == (payload_text, policy_text):
        with st.container(key="dry-run-result"):
            _render_result(dry_run)
    elif dry_run:
        render_html(build_tag("p.muted", "The input has changed. Press Dry run to assess it."))


def _render_seed_tab(context: PageContext) -> None:
    description = "Fills a workflow with simulated runs, a policy, and one run that drifts and violates it."
    render_html(build_tag("p", description))
    with st.form("seed", border=False):
        with controls.create_row():
            tenant_id = controls.render_tenant_input(context, "demo")
            workflow_id = st.text_input("Workflow id", "seeded-claims")
            environment = st.text_input("Environment", "prod")
        is_submitted = st.form_submit_button("Seed the demo", type="primary")
    if is_submitted:
        with controls.report_errors("seed the demo"):
            context.api.seed_demo(tenant_id, workflow_id, environment)
            open_query({"view": "runs", "tenant_id": tenant_id, "workflow_id": workflow_id})
            controls.rerun_with_toast("Seeded with simulated runs.")


def render_page(context: PageContext) -> None:
    render_title("Try it")
    match controls.render_tabs(context, {"dry-run": "Dry run", "demo": "Seed the demo"}):
        case "dry-run":
            _render_dry_run_tab(context)
        case "demo":
            _render_seed_tab(context)
