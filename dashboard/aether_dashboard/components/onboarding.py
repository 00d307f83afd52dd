"""Instructions for sending the first run, shown while a deployment has no workflows."""

from urllib.parse import urlsplit

import streamlit as st

from aether_dashboard.components.markup import build_heading, build_link, build_tag, render_html, render_title
from aether_dashboard.configuration import get_api_url
from aether_dashboard.page_context import PageContext
from aether_dashboard.sdk_wheel import SDK_WHEEL_PATH
from aether_dashboard.urls import build_url

FIRST_RUN_SNIPPET = """import aether

aether.instrument()  # records every call of the openai and anthropic clients

with aether.run(tenant_id={tenant_id!r}, workflow_id="my-agent"):
    aether.log_step("hello")  # replace this line with your agent's code"""
# Lambda and Vercel take about 4 MB, and an exporter's default batch of 512 model calls can be over 15 MB.
OTLP_SNIPPET = r"""export OTEL_EXPORTER_OTLP_ENDPOINT="$AETHER_MONITORING_DASHBOARD_URL"
export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
export OTEL_EXPORTER_OTLP_COMPRESSION=gzip
export OTEL_BSP_MAX_EXPORT_BATCH_SIZE=32
CREDENTIALS=$(printf %s "$AETHER_MONITORING_USERNAME:$AETHER_MONITORING_PASSWORD" | base64 | tr -d '\n')
export OTEL_EXPORTER_OTLP_HEADERS="Authorization=Basic%20$CREDENTIALS"
export OTEL_SERVICE_NAME=support-agent"""


def _get_browser_origin() -> str:
    parts = urlsplit(st.context.url or "")
    return f"{parts.scheme}://{parts.netloc}"


def _get_public_api_url() -> str:
    """Return the API URL for agents. Under `serve` it is the browser's origin, even behind a proxy."""
    is_under_serve = st.context.headers.get("x-forwarded-by") == "aether-serve"
    return _get_browser_origin() if is_under_serve else get_api_url()


def format_shell_exports(username: str, password: str) -> str:
    url = _get_public_api_url()
    values = {"ENABLED": "true", "DASHBOARD_URL": url, "USERNAME": username, "PASSWORD": password}
    return "\n".join(f"export AETHER_MONITORING_{name}={value}" for name, value in values.items())


def render_onboarding(context: PageContext) -> None:
    render_title("Send your first run", subtitle="No runs have arrived yet. Three steps take about a minute.")
    key_instruction = (
        build_link("Create an agent key", build_url("settings"))
        if context.has_role("admin")
        else "Ask an admin for an agent key"
    )
    render_html(
        build_heading("1. Get a key"),
        build_tag("p", key_instruction, ". It can send runs and read nothing else."),
    )
    render_html(
        build_heading("2. Install the SDK and point it here"),
        build_tag("p", "In your agent's environment, with Python 3.15. The SDK comes from this deployment."),
    )
    st.code(f"pip install {_get_browser_origin()}{SDK_WHEEL_PATH}", "bash")
    render_html(build_tag("p", "Replace USERNAME and PASSWORD with those of the key:"))
    st.code(format_shell_exports("USERNAME", "PASSWORD"), "bash")
    render_html(build_heading("3. Record a run"))
    st.code(FIRST_RUN_SNIPPET.format(tenant_id=context.caller.tenant_id or "default"), "python")
    render_html(build_tag("p", "Or, if your agent already uses OpenTelemetry, configure its exporter:"))
    st.code(OTLP_SNIPPET, "bash")
    st.button("Check for runs", type="primary")
    if context.has_role("operator"):
        render_html(
            build_tag(
                "p.muted",
                "No agent yet? ",
                build_link("Seed the demo", build_url("try_it", tab="demo")),
                ".",
            )
        )
