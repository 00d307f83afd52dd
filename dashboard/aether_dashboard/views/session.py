"""The page of one session: the conversation of all its runs."""

from datetime import timedelta
from itertools import islice

from markupsafe import Markup

from aether.wire.assessment import Severity, Verdict
from aether.wire.history import RunSummary
from aether.wire.run import Status
from aether.wire.sessions import SessionSummary
from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components.argument_sources import mark_argument_sources
from aether_dashboard.components.formatting import format_datetime, format_number, format_usd
from aether_dashboard.components.highlighting import get_search_query
from aether_dashboard.components.markup import (
    Stat,
    build_badge,
    build_empty_state,
    build_link,
    build_stats,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.runs_table import build_assessment_badges
from aether_dashboard.components.scores import build_score_chips
from aether_dashboard.components.transcript import TurnKey, render_transcript
from aether_dashboard.components.transcript_annotations import Annotations, link_steps, mark_findings
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url, build_url

RUNS_PER_PAGE = 250
MAX_ANNOTATED_RUNS = 25
"""Marking a run's findings at their turns takes a request. Its divider shows its badges in any case."""


def _render_header(context: PageContext, session: SessionSummary) -> None:
    workflow = context.workflow
    render_title(
        session.session_id,
        breadcrumbs=[
            build_link(workflow.workflow_id, build_url("workflow", workflow)),
            " / ",
            build_link("Sessions", context.build_current_url(view="sessions", session_id=None, cursor=None)),
        ],
        subtitle=f"{format_datetime(session.started_at)} to {format_datetime(session.last_active_at)}",
    )
    user_url = build_url("sessions", workflow, user_id=session.user_id)
    links = build_tag(
        "div.flex-row.wrapping",
        session.user_id and build_tag("span", "User ", build_link(session.user_id, user_url)),
        build_score_chips(session.scores),
        build_link("List the runs", build_url("runs", workflow, session_id=session.session_id)),
    )
    unpriced_note = f"{session.unpriced_runs:,} unpriced" if session.unpriced_runs else ""
    stats = build_stats(
        Stat("Turns", format_number(session.turn_count)),
        Stat("Runs", f"{session.run_count:,}+", "figures cover the newest")
        if session.capped
        else Stat("Runs", f"{session.run_count:,}"),
        Stat("Cost", format_usd(session.cost_usd), unpriced_note),
    )
    render_html(links, stats)


def _has_findings(run: RunSummary) -> bool:
    return (
        run.status != Status.SUCCESS
        or run.guardrail_verdict not in (None, Verdict.PASS)
        or run.severity not in (None, Severity.INFO)
    )


def _build_run_divider(context: PageContext, run: RunSummary) -> Markup:
    run_url = build_run_url(context.workflow, run.attempt_id or run.run_id, text=get_search_query(context))
    return build_tag(
        "div.run-divider",
        build_link(run.run_id, run_url),
        build_tag("span.muted", format_datetime(run.started_at)),
        run.attempt_id not in (None, run.run_id) and build_badge("retried later"),
        run.status != Status.SUCCESS and build_badge(run.status),
        build_assessment_badges(run),
    )


def _annotate_runs(
    context: PageContext, messages: list[TranscriptMessage], runs: list[RunSummary]
) -> Annotations:
    annotations = link_steps(
        messages, lambda run_id, step_id: build_run_url(context.workflow, run_id, step=step_id)
    )
    first_indexes = {message.run_id: index for index, message in reversed(list(enumerate(messages)))}
    next_index = len(messages)
    for run in runs:  # A run that added no message is marked just before the next run.
        next_index = first_indexes.get(run.attempt_id or run.run_id, next_index)
        annotations[TurnKey(next_index)].headings.insert(0, _build_run_divider(context, run))
    details = [
        context.workflow_api.get_run(run.attempt_id or run.run_id, payloads=False)
        for run in islice(filter(_has_findings, runs), MAX_ANNOTATED_RUNS)
    ]
    for detail in details:
        mark_findings(annotations, messages, detail)
    mark_argument_sources(annotations, messages, details)
    return annotations


def render_page(context: PageContext) -> None:
    api, session_id = context.workflow_api, context.get_param("session_id")
    sessions = api.list_sessions(session_id=session_id).items if session_id else []
    if not (session_id and sessions):
        sessions_link = build_link("Go to Sessions", build_url("sessions", context.workflow))
        explanation = "Its runs have not arrived yet, or were deleted. "
        render_html(build_empty_state("This session is not stored", explanation, sessions_link))
        return
    _render_header(context, sessions[0])
    page = api.list_runs(session_id=[session_id], limit=RUNS_PER_PAGE, cursor=context.cursor)
    if page.next or context.cursor:
        render_html(build_tag("p.muted", "This session has several pages of runs. The first has the latest."))
        render_page_links(context, page, RUNS_PER_PAGE, f"{sessions[0].run_count:,}")
    if page.items:
        since, until = page.items[-1].started_at, page.items[0].started_at + timedelta(microseconds=1)
        messages = api.get_session_transcript(session_id, since=since, until=until)
        if (flagged_count := sum(map(_has_findings, page.items))) > MAX_ANNOTATED_RUNS:
            note = f"Findings are marked in the latest {MAX_ANNOTATED_RUNS} of {flagged_count} flagged runs."
            render_html(build_tag("p.muted", note, " For the others, open the run."))
        render_transcript(context, messages, _annotate_runs(context, messages, page.items))
