"""The ingestion pipeline: validate, mask, reduce and store records. An invalid one is rejected alone."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import batched, chain
from operator import itemgetter
from threading import Lock
from typing import Any, NamedTuple

import msgspec
from pydantic import ValidationError

from aether.limits import MAX_EXPANDED_BYTES
from aether.normalization.sharing.expansion import ExpansionError, expand_and_measure_run
from aether.wire.assessment import IngestResult, Rejection
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import format_validation_error
from aether_ingest import operations
from aether_ingest.archive.reading import retry_with_restored_bodies
from aether_ingest.caller import Caller
from aether_ingest.database import Database, Operation, StatementTimeoutError
from aether_ingest.errors import ApiException
from aether_ingest.ingestion.rows import (
    RUN_STAGES,
    Row,
    Stage,
    convert_expansion_error,
    reduce_drop_report,
    reduce_open_run,
    reduce_score,
)
from aether_ingest.ingestion.shared_values import encode_body_line
from aether_ingest.ingestion.tenants import TenantResolver
from aether_ingest.json_parsing import LazyRecordList
from aether_ingest.operations import UnstoredRecord

MAX_RECORDS_WITHOUT_LOCK, MAX_BYTES_WITHOUT_LOCK = 10, 500_000
MAX_GROUP_RECORDS, MAX_GROUP_BYTES = 25, 250_000
MAX_EXPANDED_GROUP_BYTES = 2_000_000
MAX_STATEMENT_BYTES = 4_000_000
# Short, so that a slow record is isolated within an OTLP exporter's default timeout of 10 seconds.
GROUP_TIMEOUT_SECONDS = 3
MAX_GROUP_TIMEOUTS = 4
TIMEOUT_SPLIT_FACTOR = 32
# Reduction is CPU-bound: concurrent batches finish no sooner, and each one delays checks by holding the GIL.
_bulk_ingest_lock = Lock()

type StoreOperation = Operation[bytes, list[UnstoredRecord]]


class RecordType(NamedTuple):
    """How records of one type are reduced to rows and stored."""

    name: str
    """The key of the list in a batch, which a rejection reports as `list`."""
    operation: StoreOperation
    stages: Sequence[Stage]
    has_tenant_field: bool = True
    """Whether a record has a `tenant_id`, which defaults to that of the key that recorded it."""
    has_shared_form: bool = False


RUNS = RecordType("runs", operations.STORE_RUNS, RUN_STAGES, has_shared_form=True)
SCORES = RecordType("scores", operations.STORE_SCORES, [reduce_score])
OPEN_RUNS = RecordType("open_runs", operations.STORE_OPEN_RUNS, [reduce_open_run])
DROP_REPORTS = RecordType("losses", operations.STORE_DROP_REPORTS, [reduce_drop_report])


class _EncodedRow(NamedTuple):
    """A row encoded as JSON, with the record's index in the submitted batch."""

    key: tuple[str, ...]
    record_index: int
    columns: bytes
    body: bytes | None


def _encode_row(row: Row, index: int) -> _EncodedRow:
    body = encode_body_line(row.body, row.shared) if row.body and row.shared else row.body
    return _EncodedRow(row.key, index, msgspec.json.encode(row.columns | {"index": index}), body)


def _join_rows(rows: Iterable[_EncodedRow]) -> bytes:
    rows = sorted(rows)
    columns = b"[%s]" % b",".join(row.columns for row in rows)
    return b"\n".join([columns, *(row.body for row in rows if row.body)])


def encode_rows(rows: list[Row]) -> bytes:
    """Encode a JSON array of columns in key order, each with its `index` in `rows`, then a line per body."""
    return _join_rows(_encode_row(row, index) for index, row in enumerate(rows))


def _write_rows(db: Database, operation: StoreOperation, rows: list[_EncodedRow]) -> list[UnstoredRecord]:
    """Return the records that were not stored. If Postgres rejects a value, bisect to find its record."""
    if not rows:
        return []
    document = _join_rows(rows)
    try:
        return retry_with_restored_bodies(db, lambda: db.execute(operation, document))
    except ApiException as error:
        if error.status_code != 422:
            raise
        has_deleted_record = error.code == ErrorCode.RECORD_DELETED
        if has_deleted_record and (deleted := db.execute(operations.REJECT_DELETED_RECORDS, document)):
            deleted_indexes = {record["index"] for record in deleted}
            remaining_rows = [row for row in rows if row.record_index not in deleted_indexes]
            return deleted + _write_rows(db, operation, remaining_rows)
        if len(rows) == 1:
            return [{"index": rows[0].record_index, "reason": error.detail, "code": error.code}]
        middle = len(rows) // 2
        return _write_rows(db, operation, rows[:middle]) + _write_rows(db, operation, rows[middle:])


def _split_by_size(rows: list[_EncodedRow]) -> Iterator[list[_EncodedRow]]:
    group: list[_EncodedRow] = []
    group_bytes = 0
    for row in rows:
        row_bytes = len(row.columns) + len(row.body or b"")
        if group and group_bytes + row_bytes > MAX_STATEMENT_BYTES:
            yield group
            group, group_bytes = [], 0
        group.append(row)
        group_bytes += row_bytes
    yield group


def _write_row_groups(
    db: Database, operation: StoreOperation, rows: list[_EncodedRow]
) -> list[UnstoredRecord]:
    """Write `rows` in statements of bounded size. Split one that times out, and write its slow rows last."""
    if len(rows) <= 1:
        return _write_rows(db, operation, rows)
    groups, timeout_count = deque(_split_by_size(rows)), 0
    slow_groups: list[list[_EncodedRow]] = []
    unstored: list[UnstoredRecord] = []
    group_operation = operation.copy_with_timeout(GROUP_TIMEOUT_SECONDS)
    while groups and timeout_count < MAX_GROUP_TIMEOUTS:
        group = groups.popleft()
        try:
            unstored += _write_rows(db, group_operation, group)
        except StatementTimeoutError:
            timeout_count += 1
            if len(group) == 1:
                slow_groups.append(group)
            else:
                parts = batched(group, math.ceil(len(group) / TIMEOUT_SPLIT_FACTOR), strict=False)
                groups.extendleft(reversed([list(part) for part in parts]))
    # These have the full timeout. If it expires, the 503 makes the sender keep its records.
    for group in (*groups, *slow_groups):
        unstored += _write_rows(db, operation, group)
    return unstored


def _get_record_id(record: Any) -> str | None:
    names = ("decision_id", "loss_id", "run_id") if isinstance(record, dict) else ()
    return next((str(record[name])[:200] for name in names if record.get(name) is not None), None)


def _split_into_groups(records: Sequence[Any], has_shared_form: bool) -> Iterator[Sequence[Any]]:
    """Split `records` into groups that fit in the CPU cache when parsed."""
    groups: Iterator[Sequence[Any]] = batched(records, MAX_GROUP_RECORDS, strict=False)
    if isinstance(records, LazyRecordList):
        groups = records.iterate_groups(MAX_GROUP_RECORDS, MAX_GROUP_BYTES)
    return chain.from_iterable(map(_expand_shared_runs, groups)) if has_shared_form else groups


def _expand_shared_runs(records: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """A small run can expand to MAX_EXPANDED_BYTES, so a group ends at MAX_EXPANDED_GROUP_BYTES."""
    group: list[Any] = []
    group_bytes = 0
    for record in records:
        try:
            record, expanded_bytes = expand_and_measure_run(record)
        except ExpansionError as error:
            record, expanded_bytes = convert_expansion_error(error), 0
        group.append(record)
        if (group_bytes := group_bytes + expanded_bytes) >= MAX_EXPANDED_GROUP_BYTES:
            yield group
            group, group_bytes = [], 0
    yield group


def _raise_parse_error(record: Any) -> Any:
    if isinstance(record, ApiException):
        raise record
    return record


def _apply_stage(
    stage: Stage, pending_records: dict[int, Any], rejections: list[UnstoredRecord]
) -> Iterator[tuple[int, Any]]:
    """Yield the index and result of `stage` for each record. Append failures to `rejections` instead."""
    for index, value in pending_records.items():
        try:
            yield index, stage(value)
        except ValidationError as error:
            reason = format_validation_error(error)
            rejections.append({"index": index, "reason": reason, "code": ErrorCode.INVALID_REQUEST})
        except ApiException as error:
            if error.status_code >= 500:  # The database failed, so the sender must retry the record.
                raise
            rejections.append({"index": index, "reason": error.detail, "code": error.code})


def _reduce_records(
    caller: Caller | None, groups: Iterable[Sequence[Any]], stages: Sequence[Stage]
) -> tuple[list[_EncodedRow], list[UnstoredRecord]]:
    """Return the rows of the valid records, and a rejection for each other record.

    Each stage processes a whole group before the next stage starts, which keeps its code in the CPU cache.
    That measured 20% faster than running all stages on one record at a time.
    """

    def check_tenant_access(row: Row) -> Row:
        if caller:
            caller.authorize_tenant(row.key[0])
        return row

    rows: list[_EncodedRow] = []
    rejections: list[UnstoredRecord] = []
    body_bytes = 0
    for group in groups:
        pending_records = dict(enumerate(group, len(rows) + len(rejections)))
        del group  # Free this group before the next one is parsed.
        for stage in (_raise_parse_error, *stages, check_tenant_access):
            pending_records = dict(_apply_stage(stage, pending_records, rejections))
        encoded_rows = [_encode_row(row, index) for index, row in pending_records.items()]
        body_bytes += sum([len(row.body or b"") for row in encoded_rows])
        rows += encoded_rows
        # A reference stays expanded in the row where it cannot be shared, as in a tool's arguments.
        if caller and len(rows) > 1 and body_bytes > MAX_EXPANDED_BYTES:
            message = f"{len(rows)} records expand to more than {MAX_EXPANDED_BYTES:,} bytes; send fewer"
            raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, message)
    return rows, rejections


def _is_bulk_batch(records: Sequence[Any]) -> bool:
    if len(records) > MAX_RECORDS_WITHOUT_LOCK:
        return True
    return isinstance(records, LazyRecordList) and records.count_bytes() > MAX_BYTES_WITHOUT_LOCK


def store_records(
    db: Database, caller: Caller | None, records: Sequence[Any], record_type: RecordType = RUNS
) -> IngestResult:
    """Commit the valid `records`. If `caller` is None, skip the tenant check."""
    stages = record_type.stages
    if record_type.has_tenant_field:
        stages = (TenantResolver(db, caller).assign_tenant, *stages)
    with _bulk_ingest_lock if _is_bulk_batch(records) else nullcontext():
        groups = _split_into_groups(records, record_type.has_shared_form)
        rows, unstored = _reduce_records(caller, groups, stages)
    unstored += _write_row_groups(db, record_type.operation, rows)
    rejections = [
        Rejection(
            id=_get_record_id(records[record["index"]]),
            list=record_type.name,
            index=record["index"],
            reason=record["reason"],
            code=record.get("code"),
        )
        for record in sorted(unstored, key=itemgetter("index"))
        if record["reason"]
    ]
    return IngestResult(
        accepted=len(records) - len(unstored), duplicates=len(unstored) - len(rejections), rejected=rejections
    )
