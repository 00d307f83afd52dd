"""The Explain button of an alert, and the text that a model wrote."""

import streamlit as st
from markupsafe import Markup

from aether.typed_client import EvaluatorApi
from aether.wire.alerts import Alert
from aether.wire.evaluators import AlertExplanation
from aether_dashboard.components import controls
from aether_dashboard.components.markup import build_badge, build_heading, build_link, build_tag, render_html
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url


def _build_run_links(alert: Alert, label: str, run_ids: list[str]) -> Markup | None:
    links = [
        [index > 0 and ", ", build_link(run_id, build_run_url(alert, run_id))]
        for index, run_id in enumerate(run_ids)
    ]
    return build_tag("div.muted.small", label, links) if links else None


def _build_explanation(alert: Alert, explanation: AlertExplanation) -> list[Markup]:
    card = build_tag(
        "div.card",
        build_tag(
            "div.flex-row",
            build_badge("model-written", "warning"),
            build_tag("span.muted.small", f"By {explanation.model}. It may be wrong."),
        ),
        build_tag("div", explanation.text, style="white-space:pre-wrap;overflow-wrap:anywhere"),
        _build_run_links(alert, "It read these runs: ", explanation.run_ids)
        or build_tag("div.muted.small", "It read the alert, which has no example runs."),
        _build_run_links(alert, "And these from before: ", explanation.before_run_ids),
    )
    return [build_heading("Explanation"), card]


def render_alert_explanation(context: PageContext, alert: Alert) -> None:
    state_key = f"explanation-{alert.id}"
    with st.container(horizontal=True, vertical_alignment="center"):
        should_explain = st.button("Explain")
        st.caption("Sends this alert and up to five of its runs to the configured model.")
    if should_explain:
        api = EvaluatorApi(context.api.client, alert.tenant_id, alert.workflow_id)
        with controls.report_errors("explain the alert"), st.spinner("Waiting for the model"):
            st.session_state[state_key] = api.explain_alert(alert.id)
    if explanation := st.session_state.get(state_key):
        render_html(_build_explanation(alert, explanation))
