"""Guardrail incidents, and the waivers that suspend a rule."""

from datetime import datetime
from typing import NotRequired

from aether.wire.assessment import Verdict
from aether.wire.fields import Time
from aether.wire.guardrails import Incident, RevokedWaiver, Waiver
from aether.wire.policy import StrictModel, Text
from aether.wire.response import Page
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import GUARDRAILS_PATH, Db, Paging, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import (
    ActorArgument,
    TenantPageArguments,
    TimeRangeArguments,
    WorkflowKey,
    WorkflowPageArguments,
)

router = create_router("guardrails")


class Note(StrictModel):
    note: Text | None = None


class NewWaiver(StrictModel):
    rule: Text
    reason: Text
    expires_at: Time


class _ListArguments(TenantPageArguments, TimeRangeArguments):
    workflow_id: NotRequired[str]
    verdict: Verdict | None
    run_id: NotRequired[str | None]


class _AcceptArguments(WorkflowKey, ActorArgument):
    id: int
    note: str | None


class _CreateWaiverArguments(WorkflowKey, ActorArgument):
    rule: str
    reason: str
    expires_at: datetime


class _RevokeWaiverArguments(WorkflowKey, ActorArgument):
    id: int


LIST_INCIDENTS = Operation[_ListArguments, Page[Incident]]("incidents")
ACCEPT_INCIDENT = Operation[_AcceptArguments, Incident]("accept_incident")
CREATE_WAIVER = Operation[_CreateWaiverArguments, Waiver]("create_waiver")
LIST_WAIVERS = Operation[WorkflowPageArguments, Page[Waiver]]("waivers")
REVOKE_WAIVER = Operation[_RevokeWaiverArguments, RevokedWaiver]("revoke_waiver")


@router.get("/incidents")
def list_all_incidents(
    caller: Viewer,
    db: Db,
    paging: Paging,
    time_range: TimeRange,
    tenant_id: str | None = None,
    verdict: Verdict | None = None,
) -> JsonResponse[Page[Incident]]:
    """Incidents of every workflow that the key may access."""
    tenant_id = caller.authorize_tenant(tenant_id)
    return respond_with(
        db, LIST_INCIDENTS, {"tenant_id": tenant_id, "verdict": verdict, **paging, **time_range}
    )


@router.get(GUARDRAILS_PATH + "/incidents")
def list_incidents(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    paging: Paging,
    time_range: TimeRange,
    verdict: Verdict | None = None,
    run_id: str | None = None,
) -> JsonResponse[Page[Incident]]:
    return respond_with(
        db, LIST_INCIDENTS, {**workflow, "verdict": verdict, "run_id": run_id, **paging, **time_range}
    )


@router.post(GUARDRAILS_PATH + "/incidents/{incident_id}/accept")
def accept_incident(
    caller: Operator, db: Db, workflow: Workflow, incident_id: int, body: Note | None = None
) -> JsonResponse[Incident]:
    """Accept the incident's run as normal, so that the learned lists allow what it did."""
    note = body.note if body else None
    return respond_with(
        db, ACCEPT_INCIDENT, {**workflow, "id": incident_id, "note": note, "actor": caller.actor}
    )


@router.post(GUARDRAILS_PATH + "/waivers")
def create_waiver(caller: Operator, db: Db, workflow: Workflow, waiver: NewWaiver) -> JsonResponse[Waiver]:
    """Stop one rule from warning or blocking until `expires_at`. Its violations are still recorded."""
    arguments: _CreateWaiverArguments = {
        **workflow,
        "rule": waiver.rule,
        "reason": waiver.reason,
        "expires_at": waiver.expires_at,
        "actor": caller.actor,
    }
    return respond_with(db, CREATE_WAIVER, arguments)


@router.get(GUARDRAILS_PATH + "/waivers")
def list_waivers(_: Viewer, db: Db, workflow: Workflow, paging: Paging) -> JsonResponse[Page[Waiver]]:
    return respond_with(db, LIST_WAIVERS, {**workflow, **paging})


@router.delete(GUARDRAILS_PATH + "/waivers/{waiver_id}")
def revoke_waiver(
    caller: Operator, db: Db, workflow: Workflow, waiver_id: int
) -> JsonResponse[RevokedWaiver]:
    return respond_with(db, REVOKE_WAIVER, {**workflow, "id": waiver_id, "actor": caller.actor})
