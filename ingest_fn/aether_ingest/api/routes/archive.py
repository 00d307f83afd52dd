"""A tenant's archive setting and status."""

from typing import TypedDict

from pydantic import Field

from aether.wire.archive import MAX_COUNTED_BACKLOG, ArchiveStatus
from aether.wire.error_codes import ErrorCode
from aether.wire.policy import StrictModel
from aether.wire.retention import MAX_RETENTION_DAYS
from aether_ingest.api.auth import Admin
from aether_ingest.api.dependencies import Db, PathId
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.archive.format import build_tenant_prefix
from aether_ingest.archive.storage import get_storage
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.operations import ActorArgument

router = create_router("data")


class ArchiveChange(StrictModel):
    days: int | None = Field(ge=1, le=MAX_RETENTION_DAYS, strict=True, description="null stops archiving.")


class _StatusArguments(TypedDict):
    tenant_id: str
    key_prefix: str
    location: str | None
    max_backlog: int


class _ChangeArguments(_StatusArguments, ActorArgument):
    days: int | None


GET_STATUS = Operation[_StatusArguments, ArchiveStatus]("archive_status")
SET_ARCHIVE = Operation[_ChangeArguments, ArchiveStatus]("set_archive")


def _build_status_arguments(db: Database, tenant_id: str) -> _StatusArguments:
    storage = get_storage(db.settings)
    location = storage.location if storage else None
    return {
        "tenant_id": tenant_id,
        "key_prefix": build_tenant_prefix(tenant_id),
        "location": location,
        "max_backlog": MAX_COUNTED_BACKLOG,
    }


@router.get("/tenants/{tenant_id}/archive")
def get_archive(_: Admin, db: Db, tenant_id: PathId) -> JsonResponse[ArchiveStatus]:
    return respond_with(db, GET_STATUS, _build_status_arguments(db, tenant_id))


@router.put("/tenants/{tenant_id}/archive")
def set_archive(
    caller: Admin, db: Db, tenant_id: PathId, change: ArchiveChange
) -> JsonResponse[ArchiveStatus]:
    """From now on, move the content of runs that started more than `days` ago to the archive."""
    arguments = _build_status_arguments(db, tenant_id)
    if change.days is not None and arguments["location"] is None:
        detail = "this deployment has no archive; set AETHER_ARCHIVE_URL for the ingest function"
        raise ApiException(409, ErrorCode.ARCHIVE_NOT_CONFIGURED, detail)
    return respond_with(db, SET_ARCHIVE, {**arguments, "days": change.days, "actor": caller.actor})
