"""The Audit page: comparison of an agent's observations with an independent witness, and the audit log."""

from collections.abc import Mapping

import streamlit as st

from aether_dashboard.components import controls
from aether_dashboard.components.audit_log import render_audit_log
from aether_dashboard.components.evidence_report import render_evidence_report
from aether_dashboard.components.markup import (
    build_badge,
    build_empty_state,
    build_link,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.sample_evidence import SAMPLE_DESCRIPTION, build_sample_evidence
from aether_dashboard.page_context import PageContext

_UPLOAD_KEY, _EVIDENCE_KEY = "evidence-upload", "evidence-file"


def _store_upload() -> None:
    st.session_state[_EVIDENCE_KEY] = st.session_state[_UPLOAD_KEY]


def _close_report() -> None:
    st.session_state.pop(_EVIDENCE_KEY, None)
    controls.update_query(sample=None)


def _render_evidence_tab(context: PageContext) -> None:
    """Never shows the uploader beside a report: the browser refuses a large file without a rerun."""
    evidence: bytes | Mapping[str, object]
    if upload := st.session_state.get(_EVIDENCE_KEY):
        evidence, source = upload.getvalue(), build_tag("b", upload.name)
    elif context.get_param("sample"):
        evidence = build_sample_evidence(context.caller.tenant_id or "sample")
        source = build_tag("div.flex-row", build_badge("simulated"), SAMPLE_DESCRIPTION)
    else:
        label = "What the agent and a witness each recorded: JSON, up to 1 MiB. Nothing is stored."
        st.file_uploader(label, max_upload_size=2, key=_UPLOAD_KEY, on_change=_store_upload)
        sample_link = build_link("See a sample report", context.build_current_url(sample=1))
        render_html(build_empty_state("Upload an evidence file to compare its two sides", sample_link))
        return
    render_html(source)
    st.button("Compare another file", on_click=_close_report)
    with controls.report_errors("compare"):
        render_evidence_report(context.api.analyze_evidence(evidence).data)


def render_page(context: PageContext) -> None:
    render_title("Audit")
    match controls.render_tabs(context, {"compare": "Compare observations", "log": "Audit log"}):
        case "compare":
            _render_evidence_tab(context)
        case "log":
            render_audit_log(context)
