"""Decision ingestion: validate and mask each decision, and extract the columns used in queries."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw
from pydantic_core import to_json

from aether.masking import mask_json
from aether.wire.assessment import IngestResult
from aether.wire.decision import MAX_DECISION_BYTES, DecisionRecord, get_option_cost
from aether.wire.error_codes import ErrorCode
from aether.wire.run import Run
from aether_ingest import operations
from aether_ingest.caller import Caller
from aether_ingest.database import Database
from aether_ingest.errors import ApiException
from aether_ingest.extraction.facts import extract_facts
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.rows import Row


def encode_and_mask_record(record: Any) -> bytes:
    encoded = to_json(record, inf_nan_mode="strings")
    if len(encoded) > MAX_DECISION_BYTES:
        raise ApiException(
            413,
            ErrorCode.PAYLOAD_TOO_LARGE,
            f"a decision or replay is limited to {MAX_DECISION_BYTES:,} bytes",
        )
    return mask_json(encoded)


def _reduce_decision(record: Any) -> Row:
    decision = DecisionRecord.model_validate_json(encode_and_mask_record(record))
    priced_alternatives = [
        (cost, alternative["action"])
        for alternative in decision.alternatives
        if (cost := get_option_cost(alternative)) is not None
    ]
    cheapest_cost, cheapest_action = min(priced_alternatives, default=(None, None))
    columns = decision.model_dump(include={"tenant_id", "workflow_id", "run_id", "decision_id", "name"}) | {
        "decided_at": datetime.fromtimestamp(decision.timestamp, UTC),
        "chosen_action": decision.chosen["action"],
        "chosen_cost": get_option_cost(decision.chosen),
        "cheapest_alternative": cheapest_action,
        "cheapest_cost": cheapest_cost,
        "opportunity_costs": decision.opportunity_costs(),
    }
    if decision.run_id and not decision.step_id:
        run = {"tenant_id": "-", "workflow_id": "-", "run_id": "-", "started_at": columns["decided_at"]}
        columns["facts"] = list(
            extract_facts(Run.model_validate(run | {"steps": [decision.to_step_fields()]}))
        )
    # Omit a defaulted timestamp, so that a resent decision has the same body and counts as a duplicate.
    body = decision.model_dump_json(exclude={"timestamp"} - decision.model_fields_set)
    return Row((str(decision.tenant_id), decision.decision_id), columns | {"body": Raw(body)})


def store_decisions(db: Database, caller: Caller | None, records: Sequence[Any]) -> IngestResult:
    record_type = pipeline.RecordType("decisions", operations.STORE_DECISIONS, [_reduce_decision])
    result = pipeline.store_records(db, caller, records, record_type)
    if result.accepted:
        with suppress(ApiException):  # The decisions are committed, and a periodic job retries this.
            db.execute(operations.LINK_DECISIONS, {})
    return result
