"""Monitors, their previews, and scores over time."""

from typing import Annotated, Any

from fastapi import Path

from aether.wire.monitors import Monitor, MonitorDefinition, MonitorPreview, ScoreTimeline
from aether.wire.response import Page
from aether.wire.workflows import TimelineGrain
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.api.time_zones import TimeZone
from aether_ingest.database import Operation
from aether_ingest.operations import ActorArgument, TimeRangeArguments, WorkflowKey, WorkflowPageArguments

router = create_router("monitors")

MONITORS_PATH = WORKFLOW_PATH + "/monitors"
MonitorId = Annotated[int, Path(ge=1, lt=2**63)]


class _MonitorKey(WorkflowKey):
    id: int


class _DefinitionArguments(WorkflowKey):
    definition: dict[str, Any]


class _PreviewArguments(_DefinitionArguments, TimeRangeArguments):
    pass


class _CreateArguments(_DefinitionArguments, ActorArgument):
    pass


class _ReplaceArguments(_CreateArguments):
    id: int


class _DeleteArguments(_MonitorKey, ActorArgument):
    pass


class _ScoreTimelineArguments(WorkflowPageArguments, TimeRangeArguments):
    grain: TimelineGrain
    time_zone: str
    environment: str | None


LIST_MONITORS = Operation[WorkflowPageArguments, Page[Monitor]]("monitors")
GET_MONITOR = Operation[_MonitorKey, Monitor]("monitor")
CREATE_MONITOR = Operation[_CreateArguments, Monitor]("create_monitor")
REPLACE_MONITOR = Operation[_ReplaceArguments, Monitor]("replace_monitor")
DELETE_MONITOR = Operation[_DeleteArguments, Monitor]("delete_monitor")
PREVIEW_MONITOR = Operation[_PreviewArguments, MonitorPreview]("preview_monitor")
LIST_SCORE_TIMELINES = Operation[_ScoreTimelineArguments, Page[ScoreTimeline]]("score_timelines")


@router.get(MONITORS_PATH)
def list_monitors(_: Viewer, db: Db, workflow: Workflow, paging: Paging) -> JsonResponse[Page[Monitor]]:
    """Each monitor with the result of its last evaluation."""
    return respond_with(db, LIST_MONITORS, {**workflow, **paging})


@router.post(MONITORS_PATH)
def create_monitor(
    caller: Operator, db: Db, workflow: Workflow, definition: MonitorDefinition
) -> JsonResponse[Monitor]:
    """Create a monitor, and evaluate it on the runs that are already stored."""
    return respond_with(
        db, CREATE_MONITOR, {**workflow, "actor": caller.actor, "definition": definition.model_dump()}
    )


@router.post(MONITORS_PATH + "/preview")
def preview_monitor(
    _: Viewer, db: Db, workflow: Workflow, time_range: TimeRange, definition: MonitorDefinition
) -> JsonResponse[MonitorPreview]:
    """When a monitor would have fired in the range, within the last two weeks. Nothing is stored."""
    return respond_with(
        db, PREVIEW_MONITOR, {**workflow, **time_range, "definition": definition.model_dump()}
    )


@router.get(MONITORS_PATH + "/{monitor_id}")
def get_monitor(_: Viewer, db: Db, workflow: Workflow, monitor_id: MonitorId) -> JsonResponse[Monitor]:
    return respond_with(db, GET_MONITOR, {**workflow, "id": monitor_id})


@router.put(MONITORS_PATH + "/{monitor_id}")
def replace_monitor(
    caller: Operator, db: Db, workflow: Workflow, monitor_id: MonitorId, definition: MonitorDefinition
) -> JsonResponse[Monitor]:
    """Edit, pause or resume a monitor. Any change but one of `name` resolves its alert."""
    arguments: _ReplaceArguments = {
        **workflow,
        "id": monitor_id,
        "actor": caller.actor,
        "definition": definition.model_dump(),
    }
    return respond_with(db, REPLACE_MONITOR, arguments)


@router.delete(MONITORS_PATH + "/{monitor_id}")
def delete_monitor(
    caller: Operator, db: Db, workflow: Workflow, monitor_id: MonitorId
) -> JsonResponse[Monitor]:
    """Delete a monitor, and resolve its alert."""
    return respond_with(db, DELETE_MONITOR, {**workflow, "id": monitor_id, "actor": caller.actor})


@router.get(WORKFLOW_PATH + "/timeline/scores")
def list_score_timelines(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    paging: Paging,
    time_range: TimeRange,
    grain: TimelineGrain = "day",
    time_zone: TimeZone = "UTC",
    environment: str | None = None,
) -> JsonResponse[Page[ScoreTimeline]]:
    """Each score's count and mean by the period in which it was given, in the order of their names."""
    arguments: _ScoreTimelineArguments = {
        **workflow,
        **paging,
        "grain": grain,
        **time_range,
        "time_zone": time_zone,
        "environment": environment,
    }
    return respond_with(db, LIST_SCORE_TIMELINES, arguments)
