"""The Overview page: the deployment's health, what needs attention, and every workflow."""

from collections.abc import Sequence
from datetime import UTC, datetime

from markupsafe import Markup

from aether.limits import MAX_ID_LENGTH
from aether.wire.alerts import AlertType
from aether.wire.guardrails import ApprovalRequest
from aether.wire.response import Page
from aether.wire.system import Health, HealthProblem, JobsHealth, PendingTrace
from aether.wire.workflows import TrendPoint, WorkflowSummary
from aether_dashboard.components import controls, onboarding
from aether_dashboard.components.attention_list import (
    MAX_ATTENTION_ITEMS,
    MAX_COUNTED_BLOCKS,
    build_attention_list,
    collect_attention_items,
)
from aether_dashboard.components.formatting import (
    compute_ratio,
    format_count,
    format_date,
    format_duration,
    format_number,
    format_percent,
    format_relative_time,
    format_usd,
    truncate_text,
)
from aether_dashboard.components.markup import (
    SparklineBar,
    Stat,
    build_badge,
    build_empty_state,
    build_heading,
    build_link,
    build_notice,
    build_row_link,
    build_sparkline,
    build_stats,
    build_table,
    build_tag,
    build_two_line_cell,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import fetch_page, slice_page
from aether_dashboard.components.time_axis import list_sparkline_days
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import MAX_WORKFLOWS, PageContext
from aether_dashboard.time_zone import get_time_zone
from aether_dashboard.urls import build_url

WORKFLOWS_PER_PAGE = 50
OPEN_RUNS_PER_PAGE = 20
MAX_WORKFLOWS_WITHOUT_SEARCH = 15
WORKFLOW_LIMIT_NOTE = (
    f"This page covers the {MAX_WORKFLOWS:,} newest workflows. Find another by its exact id."
)
COUNT_LIMIT = 1_000
# Each type is fetched separately, so that many run alerts cannot displace a shift from the page of results.
ALERT_LIMITS: dict[AlertType, int] = {
    "monitor": MAX_ATTENTION_ITEMS,
    "shift": MAX_ATTENTION_ITEMS,
    "silence": MAX_ATTENTION_ITEMS,
    "run": 200,
}


def get_health_stat(jobs: JobsHealth, problems: Sequence[HealthProblem] = ()) -> Stat:
    if jobs.failing:
        job_labels = ", ".join(jobs.failing).replace("_", " ")
        return Stat("System", "Degraded", f"failing: {truncate_text(job_labels, 40)}")
    if jobs.fresh and problems:
        return Stat("System", "Degraded", problems[0].code.replace("_", " "))
    if jobs.fresh:
        return Stat("System", "Healthy", f"{format_count(jobs.waiting_runs, 'run')} waiting")
    if jobs.seconds_since_run is None:
        return Stat("System", "Degraded", "jobs have never run")
    return Stat("System", "Degraded", f"no job for {format_duration(jobs.seconds_since_run * 1000)}")


def compute_trend_bars(trend: list[TrendPoint]) -> list[SparklineBar]:
    """Return a bar for each of the latest days of `trend`. The API omits days without runs."""
    counts_by_day = {
        point.period.astimezone(get_time_zone()).date(): (point.runs, point.flagged) for point in trend
    }
    bars = []
    for day in list_sparkline_days(counts_by_day):
        run_count, flagged_count = counts_by_day.get(day, (0, 0))
        tooltip = f"{format_date(day)}: {format_count(run_count, 'run')}, {flagged_count:,} flagged"
        bars.append(SparklineBar(run_count, compute_ratio(flagged_count, run_count), tooltip))
    return bars


def _build_deployment_stats(
    workflows: list[WorkflowSummary], pending_approvals: Page[ApprovalRequest], health: Health
) -> Markup:
    return build_stats(
        Stat("Workflows", format_number(len(workflows))),
        Stat("Runs", format_number(sum(workflow.runs for workflow in workflows))),
        Stat("Open alerts", format_number(sum(workflow.open_alerts for workflow in workflows)), "now"),
        Stat(
            "Waiting approvals",
            f"{len(pending_approvals.items):,}{'+' if pending_approvals.next else ''}",
            "now",
        ),
        get_health_stat(health.jobs, health.problems),
    )


def _build_failed_traces_notice(traces: Page[PendingTrace]) -> Markup | None:
    if not (errors := [trace.error for trace in traces.items if trace.error]):
        return None
    count_text = ("At least " if traces.next else "") + format_count(len(errors), "trace")
    return build_notice(f"{count_text} could not be stored: {errors[0]}", "warning")


def _build_workflow_row(workflow: WorkflowSummary) -> tuple[object, ...]:
    link = build_row_link(workflow.workflow_id, build_url("workflow", workflow))
    alerts_link = build_link(
        build_badge(f"{workflow.open_alerts:,}", "danger"), build_url("alerts", workflow, period=None)
    )
    cost_usd = workflow.usage.cost_usd if workflow.usage else None
    is_partly_priced = cost_usd is not None and workflow.usage and workflow.usage.unpriced_calls
    return (
        build_two_line_cell(link, [workflow.tenant_id, workflow.simulated and " · simulated"]),
        alerts_link if workflow.open_alerts else build_tag("span.muted", "none"),
        build_sparkline(compute_trend_bars(workflow.trend)),
        format_number(workflow.runs),
        format_percent(workflow.success_rate),
        format_duration(workflow.mean_latency_ms),
        ("≥ " if is_partly_priced else "") + format_usd(cost_usd),
        format_relative_time(workflow.last_seen_at),
    )


def _build_workflows_table(context: PageContext, workflows: list[WorkflowSummary]) -> list[Markup | None]:
    """List the workflows with the most open alerts first, then the most recently active."""
    if not workflows:
        return [build_empty_state("No workflow matches")]
    never = datetime.min.replace(tzinfo=UTC)
    ranked = sorted(
        workflows, key=lambda workflow: (workflow.open_alerts, workflow.last_seen_at or never), reverse=True
    )
    columns = {"Workflow": "main", "Alerts": ""}
    columns |= dict.fromkeys(("Trend", "Runs", "Success", "Mean latency", "Cost", "Last seen"), "number")
    page = slice_page(context, ranked, WORKFLOWS_PER_PAGE, "workflows")
    return [build_table(columns, map(_build_workflow_row, page.items)), page.links]


def _fetch_open_runs_section(context: PageContext) -> list[Markup | None]:
    page = fetch_page(context, context.api.list_open_runs, OPEN_RUNS_PER_PAGE, "open_runs")
    rows = [
        (
            build_two_line_cell(run.run_id, f"{run.tenant_id} / {run.workflow_id}"),
            build_tag("div.truncate.name", run.last_step),
            format_number(run.step_count),
            format_relative_time(run.started_at),
        )
        for run in page.items
    ]
    columns = {"Run": "main", "Last step": "", "Steps": "number", "Started": "number"}
    return [build_heading("Not finished yet"), build_table(columns, rows), page.links] if rows else []


def render_page(context: PageContext) -> None:
    api, workflows = context.api, context.workflows
    health = api.get_health()
    problem_notices = [build_notice(f"System: {problem.detail}", "warning") for problem in health.problems]
    if not workflows:
        if problem_notices:
            render_html(*problem_notices)
        onboarding.render_onboarding(context)
        return
    open_alerts = [
        alert
        for alert_type, limit in ALERT_LIMITS.items()
        for alert in api.list_all_alerts(state="open", type=alert_type, limit=limit).items
    ]
    pending_approvals = api.list_approvals(state="pending", limit=COUNT_LIMIT)
    block_incidents = api.list_all_incidents(verdict="block", limit=MAX_COUNTED_BLOCKS).items
    attention_items = collect_attention_items(
        workflows, open_alerts, pending_approvals.items, block_incidents
    )
    omitted_alert_count = sum(workflow.open_alerts for workflow in workflows) - len(open_alerts)
    render_title("Overview")
    render_time_range(context)
    workflows = api.list_workflows(limit=MAX_WORKFLOWS, usage=True, **context.series_range).items
    render_html(
        _build_deployment_stats(workflows, pending_approvals, health),
        *problem_notices,
        len(context.workflows) >= MAX_WORKFLOWS and build_notice(WORKFLOW_LIMIT_NOTE),
        _build_failed_traces_notice(api.list_pending_traces(limit=COUNT_LIMIT)),
        build_attention_list(context, attention_items, omitted_alert_count),
        build_heading("Workflows", "Trend: runs a day, with the flagged share marked"),
    )
    if len(workflows) > MAX_WORKFLOWS_WITHOUT_SEARCH:
        search_text = controls.render_text_input(context, "find", "Find a workflow")
        workflows = [
            workflow
            for workflow in workflows
            if search_text.lower() in f"{workflow.tenant_id}/{workflow.workflow_id}".lower()
        ]
        if not workflows and len(context.workflows) >= MAX_WORKFLOWS:
            workflows = api.list_workflows(
                workflow_id=search_text[:MAX_ID_LENGTH], usage=True, **context.series_range
            ).items
    render_html(_build_workflows_table(context, workflows), _fetch_open_runs_section(context))
