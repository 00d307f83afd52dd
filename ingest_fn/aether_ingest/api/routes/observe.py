"""Storing and assessing one run synchronously."""

import secrets

from fastapi import Request
from pydantic import ValidationError

from aether.settings import build_dashboard_url
from aether.wire.assessment import Assessment
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import format_validation_error
from aether.wire.run import Run
from aether_ingest.api.auth import AgentOrOperator
from aether_ingest.api.dependencies import Db, RawBody
from aether_ingest.api.openapi import describe_json_body, register_schema
from aether_ingest.api.responses import create_router
from aether_ingest.archive.reading import retry_with_restored_bodies
from aether_ingest.caller import Caller
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.adapters import convert_documents
from aether_ingest.ingestion.rows import Row, reduce_run
from aether_ingest.ingestion.tenants import TenantResolver
from aether_ingest.json_parsing import parse_json
from aether_ingest.operations import REJECT_DELETED_RECORDS

router = create_router("ingest")

OBSERVE_RUN = Operation[bytes, Assessment]("observe")
DRY_RUN = Operation[bytes, Assessment]("dry_run")


def _build_row(body: bytes, adapter: str, db: Database, caller: Caller) -> Row:
    try:
        records = convert_documents(adapter, [parse_json(body)], caller.tenant_id)
        if len(records) != 1:
            raise ValueError(f"body: contains {len(records)} runs; /observe takes exactly one")
        return reduce_run(TenantResolver(db, caller).assign_tenant(records[0]))
    except ValueError as error:
        message = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise ApiException(422, ErrorCode.INVALID_REQUEST, message) from None


@router.post("/observe", openapi_extra=describe_json_body(register_schema(Run)))
def observe_run(
    caller: AgentOrOperator,
    db: Db,
    body: RawBody,
    request: Request,
    adapter: str = "native",
    dry_run: bool = False,
) -> Assessment:
    """Store a run and return its signals and verdict.

    A dry run stores nothing. With the id of a stored run, it is assessed in place of that run.
    """
    if not dry_run:
        caller.require_role("agent")
    row = _build_row(body, adapter, db, caller)
    tenant_id, workflow_id, run_id = row.key
    caller.authorize_tenant(tenant_id)
    if dry_run:
        # A temporary id lets a stored run be evaluated again with a changed step or policy.
        row.columns |= {"run_id": f"dry-run-{secrets.token_hex(8)}", "sent_run_id": run_id}
        return db.execute(DRY_RUN, pipeline.encode_rows([row])).model_copy(update={"run_id": run_id})
    batch = pipeline.encode_rows([row])
    try:
        assessment = retry_with_restored_bodies(db, lambda: db.execute(OBSERVE_RUN, batch))
    except ApiException as error:
        if error.code == ErrorCode.RECORD_DELETED:
            db.execute(REJECT_DELETED_RECORDS, batch)  # also deletes what the run's checks stored
        raise
    base_url = db.settings.ui_url or str(request.base_url)
    assessment.dashboard_url = build_dashboard_url(
        base_url, tenant_id=tenant_id, workflow_id=workflow_id, run_id=run_id
    )
    return assessment
