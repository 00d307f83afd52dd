"""Approval requests, and an operator's decisions on them."""

from typing import Annotated, Literal

from fastapi import Query

from aether.wire.fields import Count
from aether.wire.guardrails import ApprovalRequest, ApprovalRequestState
from aether.wire.response import Page
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import Db, Paging, TimeRange
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.api.routes.incidents import Note
from aether_ingest.caller import Caller
from aether_ingest.database import Database, Operation
from aether_ingest.operations import (
    ActorArgument,
    TenantScope,
    TimeRangeArguments,
    WorkflowScopePageArguments,
)

router = create_router("guardrails")

DecidedState = Literal["approved", "denied"]


class _ListArguments(WorkflowScopePageArguments, TimeRangeArguments):
    state: ApprovalRequestState | None
    ids: list[int] | None
    pending: bool | None


class _DecisionArguments(TenantScope, ActorArgument):
    id: int
    state: DecidedState
    note: str | None


LIST_APPROVALS = Operation[_ListArguments, Page[ApprovalRequest]]("approvals")
DECIDE_APPROVAL = Operation[_DecisionArguments, ApprovalRequest]("decide_approval")


@router.get("/approvals")
def list_approvals(
    caller: Viewer,
    db: Db,
    paging: Paging,
    time_range: TimeRange,
    tenant_id: str | None = None,
    workflow_id: str | None = None,
    state: ApprovalRequestState | None = None,
    ids: Annotated[list[Count] | None, Query(alias="id", max_length=200)] = None,
    pending: Annotated[bool | None, Query(description="False selects every other state.")] = None,
) -> JsonResponse[Page[ApprovalRequest]]:
    """Requests of every workflow that the key may access. Those that are `pending` await a decision."""
    arguments: _ListArguments = {
        "tenant_id": caller.authorize_tenant(tenant_id),
        "workflow_id": workflow_id,
        "state": state,
        "ids": ids,
        "pending": pending,
        **paging,
        **time_range,
    }
    return respond_with(db, LIST_APPROVALS, arguments)


@router.post("/approvals/{approval_id}/approve")
def approve_request(
    caller: Operator, db: Db, approval_id: int, body: Note | None = None
) -> JsonResponse[ApprovalRequest]:
    """Allow the call to run once, with exactly these arguments."""
    return _decide_request(caller, db, approval_id, "approved", body)


@router.post("/approvals/{approval_id}/deny")
def deny_request(
    caller: Operator, db: Db, approval_id: int, body: Note | None = None
) -> JsonResponse[ApprovalRequest]:
    """Deny the call, or revoke an approval that has not been used."""
    return _decide_request(caller, db, approval_id, "denied", body)


def _decide_request(
    caller: Caller, db: Database, approval_id: int, state: DecidedState, body: Note | None
) -> JsonResponse[ApprovalRequest]:
    arguments: _DecisionArguments = {
        "tenant_id": caller.tenant_id,
        "actor": caller.actor,
        "id": approval_id,
        "state": state,
        "note": body.note if body else None,
    }
    return respond_with(db, DECIDE_APPROVAL, arguments)
