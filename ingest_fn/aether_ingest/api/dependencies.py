"""FastAPI dependencies that many routes share."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Query, Request
from pydantic import AfterValidator

from aether.wire.fields import Time, normalize_id
from aether_ingest.database import Database
from aether_ingest.operations import PageArguments, TimeRangeArguments, WorkflowKey

WORKFLOW_PATH = "/workflows/{tenant_id}/{workflow_id}"
GUARDRAILS_PATH = WORKFLOW_PATH + "/guardrails"

PathId = Annotated[str, AfterValidator(unquote), AfterValidator(normalize_id)]
"""An id in a path. Routes match the percent-encoded path, so that an id may contain a slash."""


# These are async because FastAPI would run a synchronous dependency in its thread pool.
async def _get_database(request: Request) -> Database:
    db: Database = request.app.state.db
    return db


async def _get_workflow_key(tenant_id: PathId, workflow_id: PathId) -> WorkflowKey:
    return {"tenant_id": tenant_id, "workflow_id": workflow_id}


async def _get_page_arguments(
    limit: Annotated[int, Query(ge=1, le=1000)] = 50, cursor: str | None = None
) -> PageArguments:
    return {"limit": limit, "cursor": cursor or None}


async def _get_time_range(since: Time | None = None, until: Time | None = None) -> TimeRangeArguments:
    return {"since": since, "until": until}


async def _read_body(request: Request) -> bytes:
    return await request.body()


Db = Annotated[Database, Depends(_get_database)]
Workflow = Annotated[WorkflowKey, Depends(_get_workflow_key)]
Paging = Annotated[PageArguments, Depends(_get_page_arguments)]
TimeRange = Annotated[TimeRangeArguments, Depends(_get_time_range)]
"""`since` is inclusive, and `until` is exclusive."""
RawBody = Annotated[bytes, Depends(_read_body)]
"""The decompressed body. Declare it after the caller parameter, so that authorization comes first."""
