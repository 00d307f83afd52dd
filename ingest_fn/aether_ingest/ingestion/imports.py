"""Importing the approvals, waived rules, replays and feedback of an export."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from aether.masking import mask_json
from aether.wire.assessment import IngestResult
from aether.wire.feedback import ExportedFeedback
from aether.wire.imports import ExportedApproval, ExportedReplay, ExportedWaivedRules
from aether_ingest.caller import Caller
from aether_ingest.database import Database, Operation
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.decisions import encode_and_mask_record
from aether_ingest.ingestion.rows import Row
from aether_ingest.operations import UnstoredRecord

IMPORT_APPROVALS = Operation[bytes, list[UnstoredRecord]]("import_approvals")
IMPORT_WAIVED_RULES = Operation[bytes, list[UnstoredRecord]]("import_waived_rules")
IMPORT_REPLAYS = Operation[bytes, list[UnstoredRecord]]("import_replays")
IMPORT_FEEDBACK = Operation[bytes, list[UnstoredRecord]]("import_feedback")


def _reduce_operator_record(
    model: type[ExportedApproval | ExportedWaivedRules], caller: Caller, record: Any
) -> Row:
    # These records turn a violation into a pass, so an agent must not be able to write them.
    caller.require_role("operator")
    parsed = model.model_validate_json(mask_json(to_json(record, inf_nan_mode="strings")))
    columns = parsed.model_dump(mode="json", exclude=set(parsed.model_extra or ()))
    return Row((parsed.tenant_id, parsed.workflow_id), columns | {"actor": caller.actor})


def _reduce_replay(caller: Caller, record: Any) -> Row:
    exported = ExportedReplay.model_validate(record)
    # Masked separately, so that the size limit and the unmasked fields are those of a new replay.
    exported.replay = exported.replay.model_validate_json(encode_and_mask_record(record["replay"]))
    if caller.role != "admin":
        exported.replayed_by = caller.actor
    return Row((exported.tenant_id, exported.replay.decision_id), exported.model_dump(mode="json"))


def _reduce_feedback(caller: Caller, record: Any) -> Row:
    caller.require_role("admin")  # The record names its author.
    feedback = ExportedFeedback.model_validate_json(mask_json(to_json(record)))
    columns = feedback.model_dump(mode="json", exclude=set(feedback.model_extra or ()))
    columns["actor"] = caller.actor
    return Row((feedback.tenant_id, feedback.workflow_id, feedback.run_id, feedback.author), columns)


def import_feedback(db: Database, caller: Caller, records: Sequence[Any]) -> IngestResult:
    stages = [lambda record: _reduce_feedback(caller, record)]
    return pipeline.store_records(
        db, caller, records, pipeline.RecordType("feedback", IMPORT_FEEDBACK, stages)
    )


def import_approvals(db: Database, caller: Caller, records: Sequence[Any]) -> IngestResult:
    stages = [lambda record: _reduce_operator_record(ExportedApproval, caller, record)]
    return pipeline.store_records(
        db, caller, records, pipeline.RecordType("approvals", IMPORT_APPROVALS, stages)
    )


def import_waived_rules(db: Database, caller: Caller, records: Sequence[Any]) -> IngestResult:
    stages = [lambda record: _reduce_operator_record(ExportedWaivedRules, caller, record)]
    return pipeline.store_records(
        db, caller, records, pipeline.RecordType("waived_rules", IMPORT_WAIVED_RULES, stages)
    )


def import_replays(db: Database, caller: Caller, records: Sequence[Any]) -> IngestResult:
    stages = [lambda record: _reduce_replay(caller, record)]
    return pipeline.store_records(db, caller, records, pipeline.RecordType("replays", IMPORT_REPLAYS, stages))
