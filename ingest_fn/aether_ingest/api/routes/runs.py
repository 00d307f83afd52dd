"""Reading workflows and their runs."""

from typing import Annotated, Any, TypedDict

from fastapi import Depends, Query
from pydantic import ValidationError

from aether.wire.assessment import Severity, Verdict
from aether.wire.history import (
    AdjacentRuns,
    HistoryTotals,
    RunDetail,
    RunSummary,
    RunWithText,
    parse_stored_run,
)
from aether.wire.response import CountedPage, Page
from aether.wire.run import Run, Status
from aether.wire.workflows import (
    Timeline,
    TimelineGrain,
    UsageGrouping,
    UsageReport,
    WorkflowOpenRun,
    WorkflowSummary,
)
from aether_ingest.api.auth import Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, PathId, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.api.score_filters import ScoreCondition, parse_score_filters
from aether_ingest.api.time_zones import TimeZone
from aether_ingest.archive.reading import resolve_body
from aether_ingest.database import Operation
from aether_ingest.extraction import metrics
from aether_ingest.extraction.search_terms import build_search_query
from aether_ingest.operations import (
    PageArguments,
    RunKey,
    TimeRangeArguments,
    WorkflowKey,
    WorkflowScopePageArguments,
)
from aether_ingest.run_search import TextFilters, add_full_texts, add_snippets, build_text_filters

router = create_router("runs")

AnyOf = Annotated[tuple[str, ...], Query(max_length=50)]


class _HistoryFilters(TextFilters, TimeRangeArguments):
    severities: tuple[Severity, ...] | None
    verdicts: tuple[Verdict, ...] | None
    scores: list[ScoreCondition] | None
    terms: str | None
    """A tsquery over the runs' search terms."""


class _TotalsArguments(WorkflowKey, _HistoryFilters):
    pass


class _HistoryArguments(_TotalsArguments, PageArguments):
    pass


class _RunArguments(RunKey):
    payloads: bool


class _AdjacentRunsArguments(RunKey, _HistoryFilters):
    pass


class _RunRow(TypedDict):
    """The parts of a `RunDetail` as stored JSON, before the derived measures are added."""

    run: dict[str, Any]
    attempt_id: str
    attempts: object
    assessment: object
    decisions: object
    scores: object
    score_comments: dict[str, str]
    measures: dict[str, Any]


class _SeriesRange(TimeRangeArguments):
    time_zone: str


class _WorkflowListArguments(WorkflowScopePageArguments, _SeriesRange):
    usage: bool


class _RollupScope(WorkflowKey, _SeriesRange):
    environment: str | None


class _TimelineArguments(_RollupScope):
    grain: TimelineGrain | None


class _UsageArguments(_RollupScope, PageArguments):
    by: UsageGrouping


LIST_WORKFLOWS = Operation[_WorkflowListArguments, Page[WorkflowSummary]]("workflows")
LIST_OPEN_RUNS = Operation[WorkflowScopePageArguments, CountedPage[WorkflowOpenRun]]("open_runs")
LIST_RUNS = Operation[_HistoryArguments, Page[RunSummary]]("history")
GET_HISTORY_TOTALS = Operation[_TotalsArguments, HistoryTotals]("history_totals")
GET_RUN = Operation[_RunArguments, _RunRow]("run")
GET_ADJACENT_RUNS = Operation[_AdjacentRunsArguments, AdjacentRuns]("adjacent_runs")
GET_TIMELINE = Operation[_TimelineArguments, Timeline]("timeline")
GET_USAGE = Operation[_UsageArguments, UsageReport]("usage")


async def _get_filters(
    time_range: TimeRange,
    status: Annotated[tuple[Status, ...], Query()] = (),
    severity: Annotated[tuple[Severity, ...], Query()] = (),
    verdict: Annotated[tuple[Verdict, ...], Query()] = (),
    environment: AnyOf = (),
    tool: AnyOf = (),
    model: AnyOf = (),
    prompt: AnyOf = (),
    version: AnyOf = (),
    tag: AnyOf = (),
    session_id: AnyOf = (),
    user_id: AnyOf = (),
    metadata: Annotated[tuple[str, ...], Query(max_length=50, description="key=value")] = (),
    score: Annotated[
        tuple[str, ...], Query(max_length=20, description="name, !name, name=label or name<0.5")
    ] = (),
    search: Annotated[str, Query(max_length=500, description="Words in ids, names and errors")] = "",
    text: Annotated[str, Query(max_length=500, description='Words and "phrases" in the content')] = "",
    q: Annotated[str, Query(max_length=500, description="Matches as either `search` or `text` does")] = "",
) -> _HistoryFilters:
    fields = {"status": status, "environment": environment, "tool": tool, "model": model, "prompt": prompt}
    fields |= {"version": version, "tag": tag, "session": session_id, "user": user_id}
    terms = build_search_query([*fields.items(), *(("metadata", [pair]) for pair in metadata)], search)
    return {
        **build_text_filters(text, q, terms),
        **time_range,
        "severities": severity or None,
        "verdicts": verdict or None,
        "scores": parse_score_filters(score),
        "terms": terms,
    }


Filters = Annotated[_HistoryFilters, Depends(_get_filters)]


async def _get_series_range(time_range: TimeRange, time_zone: TimeZone = "UTC") -> _SeriesRange:
    return {**time_range, "time_zone": time_zone}


SeriesRange = Annotated[_SeriesRange, Depends(_get_series_range)]


@router.get("/workflows")
def list_workflows(
    caller: Viewer,
    db: Db,
    paging: Paging,
    series_range: SeriesRange,
    tenant_id: str | None = None,
    workflow_id: str | None = None,
    usage: Annotated[bool, Query(description="Add each workflow's tokens and cost")] = False,
) -> JsonResponse[Page[WorkflowSummary]]:
    """Every workflow that the key may access, with its queued, open and lost records.

    Its totals and trend cover the runs that started in the range.
    """
    arguments: _WorkflowListArguments = {
        "tenant_id": caller.authorize_tenant(tenant_id),
        "workflow_id": workflow_id,
        "usage": usage,
        **series_range,
        **paging,
    }
    return respond_with(db, LIST_WORKFLOWS, arguments)


@router.get("/open-runs")
def list_open_runs(
    caller: Viewer, db: Db, paging: Paging, tenant_id: str | None = None, workflow_id: str | None = None
) -> JsonResponse[CountedPage[WorkflowOpenRun]]:
    """The runs that an SDK reported as in progress and that have not finished, newest first."""
    arguments: WorkflowScopePageArguments = {
        "tenant_id": caller.authorize_tenant(tenant_id),
        "workflow_id": workflow_id,
        **paging,
    }
    return respond_with(db, LIST_OPEN_RUNS, arguments)


@router.get(WORKFLOW_PATH + "/history")
def list_runs(
    _: Viewer, db: Db, workflow: Workflow, paging: Paging, filters: Filters
) -> JsonResponse[Page[RunSummary]]:
    """Runs by start time. A repeated filter matches any value; every `metadata` and `score` must match."""
    page = db.execute_unvalidated(LIST_RUNS, {**workflow, **paging, **filters})
    if filters["snippet_query"]:
        add_snippets(db, workflow, page["items"], filters["snippet_query"])
    return JsonResponse(page)


@router.get(WORKFLOW_PATH + "/history/texts")
def list_run_texts(
    _: Viewer, db: Db, workflow: Workflow, paging: Paging, filters: Filters
) -> JsonResponse[Page[RunWithText]]:
    """The history with each run's opening message and answer in full, and no snippet. It reads every run."""
    page = db.execute_unvalidated(LIST_RUNS, {**workflow, **paging, **filters})
    add_full_texts(db, workflow, page["items"])
    return JsonResponse(page)


@router.get(WORKFLOW_PATH + "/history/totals")
def get_history_totals(
    _: Viewer, db: Db, workflow: Workflow, filters: Filters
) -> JsonResponse[HistoryTotals]:
    """Totals over the newest 10,000 runs that match the filters."""
    return respond_with(db, GET_HISTORY_TOTALS, {**workflow, **filters})


def _remove_payloads(body: dict[str, Any]) -> None:
    for name in ("input_payload", "output_payload"):
        body.pop(name, None)
    for step in body.get("steps", ()):
        for name in ("input_payload", "output_payload", "prompt_text", "metadata"):
            step.pop(name, None)


@router.get(WORKFLOW_PATH + "/runs/{run_id}")
def get_run(
    _: Viewer, db: Db, workflow: Workflow, run_id: PathId, payloads: bool = True
) -> JsonResponse[RunDetail]:
    """One run with its assessment, decisions, scores and measures.

    `payloads=false` omits every input and output, and the steps' `prompt_text` and `metadata`.
    """
    row = db.execute(GET_RUN, {**workflow, "run_id": run_id, "payloads": payloads})
    row["run"] = resolve_body(db, row["run"])
    if not payloads:
        _remove_payloads(row["run"])
    try:
        run = Run.model_validate(row["run"])
        row["run"] = run.model_dump(mode="json")  # adds the defaults that storage omits
    except ValidationError:  # stored under earlier constraints, so the body is returned as stored
        run = parse_stored_run(row["run"])
    measures = row["measures"]
    measures["step_latencies_ms"] = [metrics.compute_latency_ms(step) for step in run.steps]
    measures["status"] = metrics.get_metric_statuses(run, measures)
    return JsonResponse(row)


@router.get(WORKFLOW_PATH + "/runs/{run_id}/adjacent")
def get_adjacent_runs(
    _: Viewer, db: Db, workflow: Workflow, run_id: PathId, filters: Filters
) -> JsonResponse[AdjacentRuns]:
    """The runs before and after this one in the history with these filters, which it need not match."""
    return respond_with(db, GET_ADJACENT_RUNS, {**workflow, "run_id": run_id, **filters})


@router.get(WORKFLOW_PATH + "/timeline")
def get_timeline(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    series_range: SeriesRange,
    grain: TimelineGrain | None = None,
    environment: str | None = None,
) -> JsonResponse[Timeline]:
    """Totals by hour, or by day when more than seven days have runs. The latest 1,000 periods."""
    return respond_with(
        db, GET_TIMELINE, {**workflow, **series_range, "grain": grain, "environment": environment}
    )


@router.get(WORKFLOW_PATH + "/usage")
def get_usage(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    series_range: SeriesRange,
    by: UsageGrouping = "model",
    environment: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    cursor: str | None = None,
) -> JsonResponse[UsageReport]:
    """Tokens and cost. Calls without a known price are counted separately."""
    arguments: _UsageArguments = {
        **workflow,
        **series_range,
        "by": by,
        "environment": environment,
        "limit": limit,
        "cursor": cursor or None,
    }
    return respond_with(db, GET_USAGE, arguments)
