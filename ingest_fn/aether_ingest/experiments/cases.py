"""Adding cases to a collection, which is a dataset or an experiment."""

from collections.abc import Iterable
from typing import NotRequired

from aether.normalization.messages import Message, get_previews, parse_messages
from aether.normalization.messages.plain_payloads import format_turn
from aether.wire.datasets import (
    MAX_CASE_BYTES,
    MAX_CASES,
    Case,
    CaseAddition,
    CaseChange,
    CaseSource,
    SkippedCase,
    StoredCase,
)
from aether.wire.error_codes import ErrorCode
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.experiments import recordings
from aether_ingest.experiments.collections import CollectionKey
from aether_ingest.operations import WorkflowKey


class CaseKey(CollectionKey):
    case_id: str


class _AdditionArguments(CollectionKey):
    cases: list[dict[str, str | None]]
    max_cases: int
    must_exist: NotRequired[bool]


ADD_CASES = Operation[_AdditionArguments, CaseAddition]("add_cases")
GET_CASE = Operation[CaseKey, StoredCase]("case")


def _build_input_preview(case: Case) -> str:
    texts = [format_turn(case.input, "user"), *case.turns[:1]]
    return get_previews([*parse_messages(case.input), *(Message("user", text) for text in texts)])[0] or ""


def _encode_case(case: Case) -> dict[str, str | None]:
    columns = recordings.encode_json_columns(
        {name: getattr(case, name) for name in Case.model_fields if name != "case_id"}
    )
    return columns | {"case_id": case.compute_case_id(), "input_preview": _build_input_preview(case)}


def _mask_case(key: CollectionKey, case: Case) -> Case:
    fields = recordings.mask_fields(
        case.model_dump(include={"input", "expected_output", "turns", "metadata"})
    )
    if case.source:
        masked_outcome = recordings.mask_fields(case.source.model_dump(include={"output", "error", "scores"}))
        fields["source"] = case.source.model_copy(update=masked_outcome)
    if case.recording:
        workflow: WorkflowKey = {"tenant_id": key["tenant_id"], "workflow_id": key["workflow_id"]}
        runs, fields["recording"] = recordings.record_runs(
            workflow, recordings.list_recorded_runs(case.recording)
        )
        # Deletion finds a case by its source, which therefore names every run and user of the recording.
        source = fields.get("source") or CaseSource(run_ids=[runs[0].run_id], started_at=runs[0].started_at)
        user_ids = sorted({*source.user_ids, *(run.user_id for run in runs if run.user_id)})
        other_run_ids = [run.run_id for run in runs if run.run_id not in source.run_ids]
        fields["source"] = source.model_copy(
            update={"run_ids": source.run_ids + other_run_ids, "user_ids": user_ids}
        )
    return Case(case_id=case.compute_case_id(), **fields)


def store_cases(
    db: Database, key: CollectionKey, cases: Iterable[Case | SkippedCase], *, is_masked: bool = False
) -> CaseAddition:
    """Add or replace `cases` in statements of bounded size. An invalid case is skipped."""
    total = CaseAddition(added=0, updated=0, unchanged=0, skipped=[], next=None)
    rows: list[dict[str, str | None]] = []
    byte_count = 0
    for case in cases:
        if isinstance(case, SkippedCase):
            total.skipped.append(case)
            continue
        try:
            rows.append(_encode_case(case if is_masked else _mask_case(key, case)))
        except recordings.CONTENT_ERRORS as error:
            total.skipped.append(recordings.describe_skipped_case(case.compute_case_id(), error))
            continue
        byte_count += sum(len(value or "") for value in rows[-1].values())
        if byte_count > MAX_CASE_BYTES:
            total.merge_counts(db.execute(ADD_CASES, {**key, "cases": rows, "max_cases": MAX_CASES}))
            rows, byte_count = [], 0
    total.merge_counts(db.execute(ADD_CASES, {**key, "cases": rows, "max_cases": MAX_CASES}))
    return total


def update_case(db: Database, key: CollectionKey, case_id: str, change: CaseChange) -> CaseAddition:
    stored = db.execute(GET_CASE, {**key, "case_id": case_id})
    row = _encode_case(
        stored.model_copy(update=recordings.mask_fields(change.model_dump(exclude_unset=True)))
    )
    result = db.execute(ADD_CASES, {**key, "cases": [row], "max_cases": MAX_CASES, "must_exist": True})
    for skipped in result.skipped:
        raise ApiException(410, ErrorCode.RECORD_DELETED, f"case_id: {skipped.reason}")
    return result
