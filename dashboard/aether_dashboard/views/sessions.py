"""The Sessions page: a workflow's conversations, most recently active first."""

from markupsafe import Markup

from aether.wire.sessions import SessionSummary
from aether_dashboard.components import controls
from aether_dashboard.components.formatting import format_count, format_datetime, format_usd
from aether_dashboard.components.markup import (
    build_empty_state,
    build_link,
    build_row_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.payloads import format_value
from aether_dashboard.components.scores import build_score_chips
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

PAGE_SIZE = 50


def format_session_figures(session: SessionSummary) -> str:
    figures = [] if session.turn_count is None else [format_count(session.turn_count, "turn")]
    figures.append(
        f"{session.run_count:,}+ runs" if session.capped else format_count(session.run_count, "run")
    )
    if session.cost_usd is not None:
        figures.append(("at least " if session.unpriced_runs else "") + format_usd(session.cost_usd))
    return " · ".join(figures)


def _build_session_item(context: PageContext, session: SessionSummary) -> Markup:
    url = context.build_current_url(view="session", session_id=session.session_id, cursor=None)
    header = build_tag(
        "div.flex-row.wrapping",
        build_row_link(session.session_id, url),
        build_tag("span.muted", session.user_id),
        build_tag("span.end.muted.small", format_datetime(session.last_active_at)),
    )
    footer = build_tag(
        "div.flex-row.wrapping",
        build_tag("span.muted.small", format_session_figures(session)),
        build_score_chips(session.scores),
    )
    last_message = session.last_message and build_tag("div.line-clamp", format_value(session.last_message))
    return build_tag("div.list-item.session", header, last_message, footer)


def render_page(context: PageContext) -> None:
    workflow = context.workflow
    render_workflow_title(workflow, "Sessions")
    with controls.create_row():
        user_id = controls.render_text_input(
            context, "user_id", "User", placeholder="A user id", icon=":material/person:"
        )
        time_range = render_time_range(context)
    page = context.workflow_api.list_sessions(
        **time_range.bounds, user_id=user_id or None, limit=PAGE_SIZE, cursor=context.cursor
    )
    if page.items:
        total_text = f"{page.total:,}{'+' if page.total_capped else ''}"
        note = "Most recently active first. Figures cover the whole session."
        items = [_build_session_item(context, session) for session in page.items]
        render_html(build_tag("span.muted.small", note), build_tag("div.list-group", items))
        render_page_links(context, page, PAGE_SIZE, total_text)
    elif time_range.is_bounded or user_id or context.cursor:
        clear_link = build_link("Clear the filters", build_url("sessions", workflow, period=None))
        render_html(build_empty_state("No sessions match", clear_link))
    else:
        example = build_tag("code", 'aether.run(..., session_id="chat-1")')
        render_html(build_empty_state("No run has a session yet", "Group runs into one with ", example, "."))
