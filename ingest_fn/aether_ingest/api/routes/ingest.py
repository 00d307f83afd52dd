"""Batch ingestion of runs, decisions, scores, open runs and drop reports."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import BaseModel, TypeAdapter

from aether.limits import MAX_BATCH_RECORDS
from aether.wire.assessment import Assessment, IngestResult
from aether.wire.decision import DecisionRecord
from aether.wire.error_codes import ErrorCode
from aether.wire.feedback import ExportedFeedback
from aether.wire.fields import Time, normalize_id
from aether.wire.imports import ExportedApproval, ExportedReplay, ExportedWaivedRules
from aether.wire.run import DropReport, OpenRun, Run, Score
from aether_ingest import operations
from aether_ingest.api.auth import AgentOrOperator
from aether_ingest.api.dependencies import Db, RawBody
from aether_ingest.api.openapi import describe_json_body, register_schema
from aether_ingest.api.responses import create_router
from aether_ingest.caller import Caller
from aether_ingest.database import Database, StatementTimeoutError
from aether_ingest.errors import ApiException
from aether_ingest.experiments.imports import COLLECTION_LISTS
from aether_ingest.ingestion import decisions, imports, pipeline
from aether_ingest.ingestion.tenants import TenantResolver
from aether_ingest.json_parsing import LazyRecordList, parse_batch
from aether_ingest.operations import AttemptKey

router = create_router("ingest")

ASSESSMENT_TIMEOUT_SECONDS = 20  # The SDK waits 30 seconds for a response.

OPERATOR_LISTS = {"approvals", "waived_rules", *COLLECTION_LISTS}
_TIME_ADAPTER: TypeAdapter[datetime] = TypeAdapter(Time)
# In storage order: a run's assessment reads the lists before it, and the lists after it refer to runs.
RECORD_LISTS: dict[str, tuple[type[BaseModel], Callable[[Database, Caller, Sequence[Any]], IngestResult]]] = {
    "approvals": (ExportedApproval, imports.import_approvals),
    "waived_rules": (ExportedWaivedRules, imports.import_waived_rules),
    "runs": (Run, pipeline.store_records),
    "decisions": (DecisionRecord, decisions.store_decisions),
    "replays": (ExportedReplay, imports.import_replays),
    "scores": (Score, partial(pipeline.store_records, record_type=pipeline.SCORES)),
    "feedback": (ExportedFeedback, imports.import_feedback),
    "open_runs": (OpenRun, partial(pipeline.store_records, record_type=pipeline.OPEN_RUNS)),
    "losses": (DropReport, partial(pipeline.store_records, record_type=pipeline.DROP_REPORTS)),
    **COLLECTION_LISTS,
}
BATCH_SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "array", "items": register_schema(model)} for name, (model, _) in RECORD_LISTS.items()
    },
}


def _get_record_lists(batch: Any) -> dict[str, Sequence[Any]]:
    match batch:
        case {"record": {"observation": {"run": run}}}:  # The format of aether-observer 0.1.1.
            return {"runs": [run]}
        case dict():
            record_lists = {name: records for name, records in batch.items() if records is not None}
        case _:
            raise ApiException(
                422, ErrorCode.INVALID_REQUEST, 'body: expected an object such as {"runs": [...]}'
            )
    for name, records in record_lists.items():
        if name not in RECORD_LISTS:
            raise ApiException(
                422,
                ErrorCode.INVALID_REQUEST,
                f"{name[:50]}: unknown field; a batch has {', '.join(RECORD_LISTS)}",
            )
        if not isinstance(records, list | LazyRecordList):
            raise ApiException(422, ErrorCode.INVALID_REQUEST, f"{name}: expected an array")
        if len(records) > MAX_BATCH_RECORDS:
            raise ApiException(
                413, ErrorCode.PAYLOAD_TOO_LARGE, f"{name}: more than {MAX_BATCH_RECORDS:,} in one batch"
            )
    return record_lists


def _get_run_key(run: dict[str, Any]) -> AttemptKey:
    return {
        "tenant_id": normalize_id(str(run["tenant_id"])),
        "workflow_id": normalize_id(str(run["workflow_id"])),
        "run_id": normalize_id(str(run["run_id"])),
        "started_at": _TIME_ADAPTER.validate_python(run["started_at"]),
    }


def _wait_for_assessments(
    db: Database, caller: Caller, runs: Sequence[Any], result: IngestResult
) -> list[Assessment]:
    rejected_indexes = {rejection.index for rejection in result.rejected if rejection.list == "runs"}
    assign_tenant = TenantResolver(db, caller).assign_tenant
    run_keys = [
        _get_run_key(assign_tenant(run)) for index, run in enumerate(runs) if index not in rejected_indexes
    ]
    deadline = time.monotonic() + ASSESSMENT_TIMEOUT_SECONDS
    with suppress(StatementTimeoutError):
        while (timeout_seconds := deadline - time.monotonic()) > 0:  # Each call assesses one batch.
            operation = operations.AWAIT_ASSESSMENTS.copy_with_timeout(timeout_seconds)
            if (assessments := db.execute(operation, {"runs": run_keys})) is not None:
                return assessments
    # The runs are stored, so the jobs assess those that remain.
    return db.execute(operations.AWAIT_ASSESSMENTS, {"runs": run_keys, "wait": False}) or []


@router.post("/api/ingest", openapi_extra=describe_json_body(BATCH_SCHEMA), response_model_exclude_unset=True)
def ingest_batch(caller: AgentOrOperator, db: Db, body: RawBody, assess: bool = False) -> IngestResult:
    """Commit a batch. An invalid record is rejected individually, and resending a record is idempotent."""
    batch = parse_batch(body)
    record_lists = _get_record_lists(batch)
    if not record_lists or record_lists.keys() - OPERATOR_LISTS:
        caller.require_role("agent")
    total = IngestResult(accepted=0, duplicates=0, rejected=[])
    for name, (_, store_records) in RECORD_LISTS.items():
        result = store_records(db, caller, record_lists.get(name, []))
        total.accepted += result.accepted
        total.duplicates += result.duplicates
        total.rejected += result.rejected
    if total.rejected and batch.get("record"):  # aether-observer 0.1.1 reads only the status code.
        rejection = total.rejected[0]
        raise ApiException(422, rejection.code or ErrorCode.INVALID_REQUEST, rejection.reason)
    if assess:
        total.assessments = _wait_for_assessments(db, caller, record_lists.get("runs", []), total)
    return total
