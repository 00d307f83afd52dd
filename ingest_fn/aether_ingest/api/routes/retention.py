"""Retention, deletion and export of a tenant's data."""

import time
from typing import Annotated, NotRequired, TypedDict

from fastapi import Query
from pydantic import Field

from aether.wire.error_codes import ErrorCode
from aether.wire.policy import StrictModel
from aether.wire.response import Page
from aether.wire.retention import (
    MAX_RETENTION_DAYS,
    DeletionProgress,
    ExportedRecord,
    ExportList,
    Retention,
    RetentionPreview,
)
from aether_ingest.api.auth import Admin, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, PathId, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.archive.reading import resolve_bodies
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.operations import ActorArgument, RunKey

router = create_router("data")

DELETION_BUDGET_SECONDS = 5
MAX_PREVIEW_RUNS = 1_000_000


class RetentionChange(StrictModel):
    days: int | None = Field(ge=1, le=MAX_RETENTION_DAYS, strict=True, description="null keeps everything.")


class _TenantKey(TypedDict):
    tenant_id: str


class _RetentionArguments(_TenantKey, ActorArgument):
    days: int | None


class _PreviewArguments(_TenantKey):
    days: int
    max_runs: int


class _RunDeletionArguments(RunKey, ActorArgument):
    pass


class _DeletionRequest(_TenantKey, ActorArgument):
    user_id: NotRequired[str]


class _DeletionKey(TypedDict):
    id: int


class _ExportArguments(_TenantKey):
    list: ExportList
    workflow_id: str | None
    cursor: str | None


GET_RETENTION = Operation[_TenantKey, Retention]("retention")
PREVIEW_RETENTION = Operation[_PreviewArguments, RetentionPreview]("preview_retention")
SET_RETENTION = Operation[_RetentionArguments, Retention]("set_retention")
DELETE_RUN = Operation[_RunDeletionArguments, DeletionProgress]("delete_run")
REQUEST_DELETION = Operation[_DeletionRequest, int]("request_deletion")
CONTINUE_DELETION = Operation[_DeletionKey, DeletionProgress]("continue_deletion")
EXPORT_RECORDS = Operation[_ExportArguments, Page[ExportedRecord]]("export")


def _run_deletion(db: Database, request: _DeletionRequest) -> DeletionProgress:
    """Delete in batches until the time limit. The jobs delete whatever remains."""
    deletion_id = db.execute(REQUEST_DELETION, request)
    total, deadline = DeletionProgress(deleted=0, remaining=1), time.monotonic() + DELETION_BUDGET_SECONDS
    while total.remaining and time.monotonic() < deadline:
        batch = db.execute(CONTINUE_DELETION, {"id": deletion_id})
        total = DeletionProgress(deleted=total.deleted + batch.deleted, remaining=batch.remaining)
    return total


@router.get("/tenants/{tenant_id}/retention")
def get_retention(_: Admin, db: Db, tenant_id: PathId) -> JsonResponse[Retention]:
    return respond_with(db, GET_RETENTION, {"tenant_id": tenant_id})


@router.get("/tenants/{tenant_id}/retention/preview")
def preview_retention(
    _: Admin, db: Db, tenant_id: PathId, days: Annotated[int, Query(ge=1, le=MAX_RETENTION_DAYS)]
) -> JsonResponse[RetentionPreview]:
    """How many runs a retention of `days` would delete, and when. Changes nothing."""
    return respond_with(
        db, PREVIEW_RETENTION, {"tenant_id": tenant_id, "days": days, "max_runs": MAX_PREVIEW_RUNS}
    )


@router.put("/tenants/{tenant_id}/retention")
def set_retention(
    caller: Admin, db: Db, tenant_id: PathId, change: RetentionChange
) -> JsonResponse[Retention]:
    """From now on, delete every record that started more than `days` ago."""
    return respond_with(
        db, SET_RETENTION, {"tenant_id": tenant_id, "days": change.days, "actor": caller.actor}
    )


@router.delete(WORKFLOW_PATH + "/runs/{run_id}")
def delete_run(caller: Admin, db: Db, workflow: Workflow, run_id: PathId) -> JsonResponse[DeletionProgress]:
    """Delete a run permanently. Its id cannot be used again."""
    return respond_with(db, DELETE_RUN, {**workflow, "run_id": run_id, "actor": caller.actor})


@router.delete("/tenants/{tenant_id}/users/{user_id}")
def delete_user(caller: Admin, db: Db, tenant_id: PathId, user_id: PathId) -> DeletionProgress:
    """Delete every run that this user started until now, including those that have not arrived yet."""
    return _run_deletion(db, {"tenant_id": tenant_id, "user_id": user_id, "actor": caller.actor})


@router.delete("/tenants/{tenant_id}")
def delete_tenant(caller: Admin, db: Db, tenant_id: PathId, confirm: str) -> DeletionProgress:
    """Delete all of a tenant's data and revoke its keys. `confirm` must equal `tenant_id`."""
    if confirm != tenant_id:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, "confirm: must repeat the tenant's id")
    return _run_deletion(db, {"tenant_id": tenant_id, "actor": caller.actor})


@router.get("/tenants/{tenant_id}/export")
def export_records(
    _: Viewer,
    db: Db,
    tenant_id: PathId,
    list: ExportList = "runs",
    workflow_id: str | None = None,
    cursor: str | None = None,
) -> JsonResponse[Page[ExportedRecord]]:
    """Records in the format of `/api/ingest`. Follow `next` until it is null; a page may be empty."""
    page = db.execute_unvalidated(
        EXPORT_RECORDS, {"tenant_id": tenant_id, "list": list, "workflow_id": workflow_id, "cursor": cursor}
    )
    if list == "runs":
        page["items"] = [*resolve_bodies(db, page["items"])]
    return JsonResponse(page)
