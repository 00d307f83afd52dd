"""Comparing evidence. These routes store nothing."""

from fastapi import Request

from aether.evidence import MAX_EVIDENCE_BYTES, Evidence, EvidenceError, Report, analyze, evidence_of_run
from aether.wire.error_codes import ErrorCode
from aether.wire.response import DataEnvelope
from aether_ingest.api.auth import Auditor
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, PathId, RawBody, Workflow
from aether_ingest.api.middleware import ORIGINAL_BODY_KEY
from aether_ingest.api.openapi import describe_json_body, register_schema
from aether_ingest.api.responses import create_router
from aether_ingest.api.routes.runs import GET_RUN
from aether_ingest.archive.reading import resolve_body
from aether_ingest.errors import ApiException

router = create_router("evidence")


@router.post("/v1/observability/analyze", openapi_extra=describe_json_body(register_schema(Evidence)))
def analyze_evidence(caller: Auditor, _: RawBody, request: Request) -> DataEnvelope[Report]:
    """Compare observations with witnesses. The result is in `data.status`, not in the HTTP status."""
    document = request.scope[ORIGINAL_BODY_KEY]  # the report contains the hash of the sender's file
    try:
        report = analyze(document)
    except EvidenceError as error:
        if len(document) > MAX_EVIDENCE_BYTES:
            raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, str(error)) from None
        raise ApiException(422, ErrorCode.INVALID_REQUEST, str(error)) from None
    caller.authorize_tenant(report.tenant_id)
    return DataEnvelope[Report](data=report)


@router.get(WORKFLOW_PATH + "/runs/{run_id}/observations")
def get_run_observations(_: Auditor, db: Db, workflow: Workflow, run_id: PathId) -> Evidence:
    """The run's steps that have an event id, as evidence without witnesses."""
    row = db.execute(GET_RUN, {**workflow, "run_id": run_id, "payloads": True})
    try:
        return evidence_of_run(resolve_body(db, row["run"]))
    except EvidenceError as error:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, str(error)) from None
