"""Alerts, their state changes, and the pinned reference period."""

from datetime import datetime
from typing import Annotated, TypedDict

from fastapi import Depends, Path
from pydantic import Field

from aether.wire.alerts import (
    Alert,
    AlertAction,
    AlertState,
    AlertStateFilter,
    AlertType,
    PinnedReference,
    UnpinResult,
)
from aether.wire.fields import Id, Time
from aether.wire.policy import StrictModel
from aether.wire.response import Page
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import (
    ActorArgument,
    TimeRangeArguments,
    WorkflowKey,
    WorkflowScopePageArguments,
)

router = create_router("alerts")

AlertId = Annotated[int, Path(ge=1, lt=2**63)]
STATE_BY_ACTION: dict[AlertAction, AlertState] = {
    "acknowledge": "acknowledged",
    "snooze": "snoozed",
    "accept": "accepted",
    "resolve": "resolved",
    "reopen": "open",
}


class AlertChange(StrictModel):
    note: str | None = Field(None, max_length=2_000)
    hours: float = Field(24, gt=0, le=24 * 365, description="The duration of a snooze.")
    expected_history_length: int | None = Field(
        None, ge=0, lt=2**31, description="Fail with 409 unless the alert's `history` has this many entries."
    )


class ReferencePeriod(StrictModel):
    environment: Id | None = Field(None, description="Required when the workflow has several environments.")
    since: Time | None = Field(None, description="Without it, the period is the last 320 runs.")
    until: Time | None = None


class _AlertFilters(TypedDict):
    type: AlertType | None
    state: AlertStateFilter | None
    environment: str | None


class _ListArguments(WorkflowScopePageArguments, _AlertFilters, TimeRangeArguments):
    pass


class _AlertKey(WorkflowKey):
    id: int


class _UpdateArguments(_AlertKey, ActorArgument):
    action: AlertAction
    state: AlertState
    note: str | None
    hours: float
    expected_history_length: int | None


class _ReferenceKey(WorkflowKey):
    environment: str | None


class _UnpinArguments(_ReferenceKey, ActorArgument):
    pass


class _PinArguments(_ReferenceKey, ActorArgument):
    since: datetime | None
    until: datetime | None


LIST_ALERTS = Operation[_ListArguments, Page[Alert]]("alerts")
GET_ALERT = Operation[_AlertKey, Alert]("alert")
UPDATE_ALERT = Operation[_UpdateArguments, Alert]("change_alert")
LIST_REFERENCES = Operation[_ReferenceKey, Page[PinnedReference]]("references")
PIN_REFERENCE = Operation[_PinArguments, PinnedReference]("pin_reference")
UNPIN_REFERENCE = Operation[_UnpinArguments, UnpinResult]("unpin_reference")


async def _get_filters(
    type: AlertType | None = None, state: AlertStateFilter | None = None, environment: str | None = None
) -> _AlertFilters:
    return {"type": type, "state": state, "environment": environment}


Filters = Annotated[_AlertFilters, Depends(_get_filters)]


@router.get("/alerts")
def list_all_alerts(
    caller: Viewer,
    db: Db,
    paging: Paging,
    time_range: TimeRange,
    filters: Filters,
    tenant_id: str | None = None,
    workflow_id: str | None = None,
) -> JsonResponse[Page[Alert]]:
    """Alerts of every workflow that the key may access. The state `live` is open, acknowledged or snoozed."""
    tenant_id = caller.authorize_tenant(tenant_id)
    return respond_with(
        db,
        LIST_ALERTS,
        {"tenant_id": tenant_id, "workflow_id": workflow_id, **paging, **time_range, **filters},
    )


@router.get(WORKFLOW_PATH + "/alerts")
def list_alerts(
    _: Viewer, db: Db, workflow: Workflow, paging: Paging, time_range: TimeRange, filters: Filters
) -> JsonResponse[Page[Alert]]:
    """One workflow's alerts."""
    return respond_with(db, LIST_ALERTS, {**workflow, **paging, **time_range, **filters})


@router.get(WORKFLOW_PATH + "/alerts/{alert_id}")
def get_alert(_: Viewer, db: Db, workflow: Workflow, alert_id: AlertId) -> JsonResponse[Alert]:
    return respond_with(db, GET_ALERT, {**workflow, "id": alert_id})


@router.post(WORKFLOW_PATH + "/alerts/{alert_id}/{action}")
def update_alert(
    caller: Operator,
    db: Db,
    workflow: Workflow,
    alert_id: AlertId,
    action: AlertAction,
    change: AlertChange | None = None,
) -> JsonResponse[Alert]:
    """Accepting a shift makes the new behaviour the reference. Resolving one means that it has reverted.

    Reopening undoes either, and restores the reference.
    """
    change = change or AlertChange()
    arguments: _UpdateArguments = {
        **workflow,
        "id": alert_id,
        "actor": caller.actor,
        "action": action,
        "state": STATE_BY_ACTION[action],
        "note": change.note,
        "hours": change.hours,
        "expected_history_length": change.expected_history_length,
    }
    return respond_with(db, UPDATE_ALERT, arguments)


@router.get(WORKFLOW_PATH + "/reference")
def list_references(
    _: Viewer, db: Db, workflow: Workflow, environment: str | None = None
) -> JsonResponse[Page[PinnedReference]]:
    """The pinned reference period of each environment that has one."""
    return respond_with(db, LIST_REFERENCES, {**workflow, "environment": environment})


@router.put(WORKFLOW_PATH + "/reference")
def pin_reference(
    caller: Operator, db: Db, workflow: Workflow, period: ReferencePeriod | None = None
) -> JsonResponse[PinnedReference]:
    """Pin a period as normal behaviour, so that slow drift away from it raises a shift."""
    period = period or ReferencePeriod()
    arguments: _PinArguments = {
        **workflow,
        "actor": caller.actor,
        "environment": period.environment,
        "since": period.since,
        "until": period.until,
    }
    return respond_with(db, PIN_REFERENCE, arguments)


@router.delete(WORKFLOW_PATH + "/reference")
def unpin_reference(
    caller: Operator, db: Db, workflow: Workflow, environment: str | None = None
) -> JsonResponse[UnpinResult]:
    """Revert to the automatic reference period."""
    return respond_with(db, UNPIN_REFERENCE, {**workflow, "actor": caller.actor, "environment": environment})
