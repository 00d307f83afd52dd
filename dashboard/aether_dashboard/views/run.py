"""The page of one run: its transcript, its steps and findings, a diff against another run, its decisions."""

from collections import Counter

from aether.client import ApiError
from aether.wire.assessment import Severity, Verdict
from aether.wire.error_codes import ErrorCode
from aether.wire.history import RunDetail, RunSummary
from aether.wire.run import Run, Status, Step
from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components import controls
from aether_dashboard.components.argument_sources import mark_argument_sources
from aether_dashboard.components.attempt_list import build_attempt_list
from aether_dashboard.components.decision_graph import build_decision_graph
from aether_dashboard.components.feedback import render_feedback
from aether_dashboard.components.findings import build_findings_list, get_assessment_stats
from aether_dashboard.components.formatting import format_datetime, format_duration, format_number, format_usd
from aether_dashboard.components.highlighting import get_search_query
from aether_dashboard.components.markup import (
    Stat,
    build_badge,
    build_definition_list,
    build_empty_state,
    build_link,
    build_notice,
    build_stats,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import ListPage, build_page_links
from aether_dashboard.components.payloads import (
    MAX_CHARACTERS,
    build_value_view,
    format_value,
    parse_container,
    render_json_toggle,
)
from aether_dashboard.components.run_navigation import render_run_navigation
from aether_dashboard.components.runs_table import get_total_tokens
from aether_dashboard.components.step_diff import build_step_diff_table, diff_steps, summarize_step_diffs
from aether_dashboard.components.step_layout import compute_step_rows
from aether_dashboard.components.transcript import render_transcript
from aether_dashboard.components.transcript_annotations import link_steps, mark_findings
from aether_dashboard.components.waterfall import build_payload_panels, build_waterfall
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url, build_url

STEPS_PER_PAGE = 100
MAX_STEPS_WITHOUT_SEARCH = 25
TABS_WITH_PAYLOADS = ("steps", "diff", "details")


def _get_run_stats(detail: RunDetail) -> list[Stat]:
    measures = detail.measures
    return [
        *get_assessment_stats(detail.assessment),
        Stat("Steps", format_number(measures.step_count)),
        Stat("Latency", format_duration(measures.latency_ms), measures.status["latency"]),
        Stat("Tokens", format_number(get_total_tokens(measures)), measures.status["tokens"]),
        Stat("Cost", format_usd(measures.cost_usd), measures.status["cost"]),
    ]


def select_typical_run_id(candidates: list[RunSummary], excluded_run_id: str) -> str | None:
    """Return the first (newest) candidate that has no violation and the most common step count."""
    compliant_runs = [
        run
        for run in candidates
        if run.run_id != excluded_run_id and run.guardrail_verdict in (None, Verdict.PASS)
    ]
    frequencies = Counter(run.step_count for run in compliant_runs)
    typical_run = max(compliant_runs, key=lambda run: frequencies[run.step_count], default=None)
    return (typical_run.attempt_id or typical_run.run_id) if typical_run else None


def _fetch_typical_run_id(context: PageContext, run: Run) -> str | None:
    """Search the runs that started before `run`, and all runs if none of those qualifies."""
    for until in (run.started_at, None):
        page = context.workflow_api.list_runs(
            until=until,
            limit=200,
            severity=[Severity.INFO, Severity.LOW],
            status=[Status.SUCCESS],
            environment=[run.environment],
        )
        if run_id := select_typical_run_id(page.items, run.run_id):
            return run_id
    return None


def compute_page_offsets(item_count: int, focus_index: int = 0) -> tuple[list[int], int]:
    """Return the offset of every page, and that of the default page.

    If `focus_index` is too far down to be visible, the default is an extra page that starts just before it.
    """
    default_offset = focus_index - 2 if focus_index > 5 else 0
    return sorted({*range(0, item_count, STEPS_PER_PAGE), default_offset}), default_offset


def _render_page_select[Item](context: PageContext, items: list[Item], focus_index: int) -> ListPage[Item]:
    """Return the selected page. The `from` parameter is 1-based."""
    offsets, default_offset = compute_page_offsets(len(items), focus_index)
    if len(offsets) < 2:
        return ListPage(items, None, is_first=True)
    labels = {
        str(offset + 1): f"{offset + 1:,} to {min(offset + STEPS_PER_PAGE, len(items)):,}"
        for offset in offsets
    }
    start = controls.render_select(
        context, "from", f"Steps, of {len(items):,}", labels, str(default_offset + 1), width=170
    )
    indexes = range(len(items))[int(start) - 1 :][:STEPS_PER_PAGE]
    # After the extra page at `focus_index`, these return to the regular pages.
    previous_url, next_url = (
        context.build_current_url(**{"from": index // STEPS_PER_PAGE * STEPS_PER_PAGE + 1})
        if 0 <= index < len(items)
        else None
        for index in (indexes.start - 1, indexes.stop)
    )
    links = build_page_links(indexes, f"{len(items):,}", previous_url, next_url)
    return ListPage(items[indexes.start : indexes.stop], links, indexes.start == 0)


def _is_search_match(step: Step, search_text: str) -> bool:
    return any(search_text.lower() in value.lower() for value in (step.name, step.kind, step.status))


def _render_steps_tab(context: PageContext, detail: RunDetail) -> None:
    if not (rows := compute_step_rows(detail)):
        render_html(build_empty_state("This run recorded no steps"))
        return
    with controls.create_row():
        if len(rows) > MAX_STEPS_WITHOUT_SEARCH:
            search_text = controls.render_text_input(
                context, "find", "Find a step", placeholder="Name, kind or status"
            )
            rows = [row for row in rows if _is_search_match(row.step, search_text)]
        step_id = context.get_param("step")
        focus_index = next((index for index, row in enumerate(rows) if row.step.step_id == step_id), 0)
        page = _render_page_select(context, rows, focus_index)
    waterfall = build_waterfall(context, list(page.items)) if rows else build_empty_state("No step matches")
    render_html(waterfall, page.links)


def _render_diff_tab(context: PageContext, run: Run) -> None:
    toolbar = controls.create_row()
    with toolbar:
        entered_run_id = controls.render_text_input(
            context, "against", "Compare with", placeholder="A typical run, or enter a run id"
        )
    if not (baseline_run_id := entered_run_id or _fetch_typical_run_id(context, run)):
        render_html(build_empty_state("There is no typical run yet", "Enter a run's id to compare with it."))
        return
    with controls.report_errors("compare"):
        diffs = diff_steps(run.steps, context.workflow_api.get_run(baseline_run_id).run.steps)
        first_change_index = next((index for index, diff in enumerate(diffs) if diff.kind != "same"), 0)
        focus_index = first_change_index if first_change_index >= STEPS_PER_PAGE else 0
        with toolbar:
            page = _render_page_select(context, diffs, focus_index)
        summary = build_tag(
            "p",
            "Compared with " if entered_run_id else "Compared with a typical run, ",
            build_link(baseline_run_id, build_run_url(run, baseline_run_id)),
            f": {summarize_step_diffs(diffs)}.",
        )
        render_html(summary, build_step_diff_table(list(page.items)), page.links)


def _render_details_tab(detail: RunDetail) -> None:
    run = detail.run
    properties = {
        "Agent": run.agent_name,
        "Environment": run.environment,
        "Version": run.workflow_version,
        "User": run.user_id and build_link(run.user_id, build_url("runs", run, user_id=run.user_id)),
        "Session": run.session_id,
        "Resumes": run.resumes_run_id
        and build_link(run.resumes_run_id, build_run_url(run, run.resumes_run_id)),
        "Tags": ", ".join(run.tags),
        "Risk score": format_number(detail.assessment.risk_score),
    }
    for name, value in detail.scores.items():
        score_text = format_number(value) if isinstance(value, float) else format_value(value)
        properties[f"Score: {name}"] = score_text
        properties[f"Comment: {name}"] = detail.score_comments.get(name)
    render_html(build_definition_list(properties), build_payload_panels(run, MAX_CHARACTERS))
    # `to_json_object` would omit the run's null fields, which the API includes.
    render_json_toggle(detail.to_json_object() | {"run": run.model_dump(mode="json")})


def _render_transcript_tab(
    context: PageContext, detail: RunDetail, messages: list[TranscriptMessage]
) -> None:
    step_params = {"tab": "steps", "find": None, "from": None}
    annotations = link_steps(
        messages, lambda _, step_id: context.build_current_url(step=step_id, **step_params)
    )
    mark_findings(annotations, messages, detail)
    mark_argument_sources(annotations, messages, [detail])
    render_feedback(context, detail)
    render_transcript(context, messages, annotations)


def _render_header(context: PageContext, detail: RunDetail) -> None:
    run, assessment = detail.run, detail.assessment
    subtitle = [f"{format_datetime(run.started_at)} · {run.environment}"]
    if run.session_id:
        session_url = build_url("session", run, session_id=run.session_id, text=get_search_query(context))
        subtitle += (" · ", build_link(f"Session {run.session_id}", session_url))
    render_title(
        run.run_id,
        build_badge(run.status),
        run.incomplete and build_badge("incomplete", "warning"),
        run.simulated and build_badge("simulated"),
        breadcrumbs=[
            build_link(run.workflow_id, build_url("workflow", run)),
            " / ",
            build_link("Runs", build_url("runs", run)),
        ],
        subtitle=subtitle,
    )
    render_html(
        build_attempt_list(detail),
        build_stats(*_get_run_stats(detail)),
        not assessment.assessed and build_notice(f"Not assessed: {assessment.reason}.", "warning"),
        run.error and build_notice(build_value_view(run.error), "danger"),
        build_findings_list(assessment, detail),
    )


def is_conversation(messages: list[TranscriptMessage]) -> bool:
    """Whether a user or the model wrote prose. A run of only tool calls and JSON reads better as steps."""
    return any(
        message.role in ("user", "assistant") and message.content and parse_container(message.content) is None
        for message in messages
    )


def _fetch_transcript(context: PageContext, run_id: str) -> list[TranscriptMessage] | None:
    """Return None if the page opens on a tab that shows payloads."""
    tab = context.get_param("tab") or ("steps" if context.get_param("step") else None)
    if tab in TABS_WITH_PAYLOADS:
        return None
    messages = context.workflow_api.get_run_transcript(run_id)
    return messages if tab == "transcript" or is_conversation(messages) else None


def _render_tabs(context: PageContext, detail: RunDetail, messages: list[TranscriptMessage] | None) -> None:
    run = detail.run
    tab_labels = {"transcript": "Transcript", "steps": "Steps", "diff": "Diff", "details": "Input and output"}
    if detail.decisions:
        tab_labels["decisions"] = "Decisions"
    match controls.render_tabs(context, tab_labels, "steps" if messages is None else "transcript"):
        case "transcript":
            _render_transcript_tab(context, detail, messages or [])
        case "steps":
            _render_steps_tab(context, detail)
        case "diff":
            _render_diff_tab(context, run)
        case "details":
            _render_details_tab(detail)
        case "decisions":
            render_html(build_decision_graph(detail.decisions))


def render_page(context: PageContext) -> None:
    if not (run_id := context.get_param("run_id")):
        runs_link = build_link("Go to Runs", build_url("runs", context.workflow))
        render_html(build_empty_state("This URL has no run_id", runs_link))
        return
    try:
        messages = _fetch_transcript(context, run_id)
        # Expanded payloads are megabytes in a long conversation, because each model call repeats the history.
        detail = context.workflow_api.get_run(run_id, payloads=messages is None)
    except ApiError as error:
        if error.code != ErrorCode.NOT_FOUND:
            raise
        # Approval requests and incidents link to a run while it is in progress, before it is stored.
        incidents_link = build_link("incidents", build_url("guardrails", context.workflow, tab="incidents"))
        explanation = "It is still running, never arrived or was deleted. Blocked calls are in the "
        render_html(build_empty_state("This run is not stored", explanation, incidents_link, "."))
        return
    render_run_navigation(context, detail)
    _render_header(context, detail)
    _render_tabs(context, detail, messages)
