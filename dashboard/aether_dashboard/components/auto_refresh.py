"""A section of a page that fetches and renders itself periodically."""

from collections.abc import Callable
from dataclasses import replace

import streamlit as st

from aether.client import ApiError
from aether.typed_client import DeploymentApi
from aether.wire.error_codes import ErrorCode
from aether_dashboard.components.markup import build_notice, render_html
from aether_dashboard.page_context import PageContext
from aether_dashboard.session_client import SESSION_COOKIE, create_client


def render_with_refresh(
    context: PageContext, render_section: Callable[[PageContext], None], interval_seconds: float = 10
) -> None:
    """Call `render_section` now and every `interval_seconds`, without rerunning the rest of the page.

    `render_section` must use the context that it receives: the page's client is closed after the first call.
    """
    is_page_run = True

    @st.fragment(run_every=interval_seconds)
    def render_fragment() -> None:
        try:
            if is_page_run:
                render_section(context)
                return
            with create_client(st.context.cookies.get(SESSION_COOKIE)) as client:
                render_section(replace(context, api=DeploymentApi(client)))
        except ApiError as error:
            if error.code == ErrorCode.UNAUTHENTICATED:
                st.rerun()
            render_html(build_notice(f"Could not refresh: {error}. Retrying.", "danger"))

    render_fragment()
    is_page_run = False
