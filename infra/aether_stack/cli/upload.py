"""Upload records in bounded batches, by list and oldest first, without keeping them in memory."""

import json
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import batched
from typing import IO, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from aether import settings, shapes
from aether.client import ApiError
from aether.masking import mask_json
from aether.normalization.sharing.expansion import expand_run
from aether.typed_client import DeploymentApi
from aether.wire.assessment import IngestResult, Rejection
from aether.wire.fields import Time
from aether.wire.retention import ExportList
from aether_stack.cli.large_runs import convert_to_shared_form

MAX_BATCH_RECORDS = 200
MAX_BATCH_BYTES = 3_000_000
LIST_NAMES: tuple[ExportList, ...] = (
    "approvals",
    "waived_rules",
    "runs",
    "scores",
    "feedback",
    "decisions",
    "replays",
    "datasets",
    "dataset_cases",
    "experiments",
    "experiment_cases",
    "experiment_results",
)
"""The lists of an `/api/ingest` body, in upload order. A run's assessment reads those before it."""
RETRY_DELAYS_SECONDS = (1, 2, 4, 8)
MAX_RETRY_DELAY_SECONDS = 60
# HTTP statuses instead of error codes, because a proxy or the hosting platform can also return them.
RETRYABLE_STATUS_CODES = (429, 502, 503, 504)
INVALID_BATCH_STATUS_CODES = (400, 403, 413, 422)
BODY_DEPENDENT_STATUS_CODES = (None, 408, 500, 502, 503, 504)
"""A timeout or a server error, which one record or the size of a batch can cause."""
MAX_CONSECUTIVE_FAILURES = 5
_SHAPE_CONVERTERS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "approvals": shapes.convert_approval_to_shapes,
    "runs": shapes.convert_run_to_shapes,
    "decisions": shapes.convert_decision_to_shapes,
    "replays": shapes.convert_replay_to_shapes,
}
_TIME_ADAPTER: TypeAdapter[datetime] = TypeAdapter(Time)


class SourceLocation(NamedTuple):
    """The position of a record in the input. The field names are keys of the `--json` output."""

    file: str
    line: int | None = None
    column: int | None = None
    item: str | None = None
    """The position in a batch, such as `runs[3]`."""

    def __str__(self) -> str:
        parts = (self.file, self.line and f"line {self.line}", self.column and f"column {self.column}")
        return ", ".join(part for part in (*parts, self.item) if part)


class QueuedRecord(NamedTuple):
    list_name: str
    started_at: datetime
    file_offset: int
    byte_count: int
    location: SourceLocation


class UploadQueue:
    """Masked records in a temporary file, with an index in memory."""

    def __init__(self, temporary_file: IO[bytes]) -> None:
        self._file = temporary_file
        self._shapes_only = settings.load_settings().shapes_only
        self._records: list[QueuedRecord] = []
        self._consecutive_failure_count = 0

    def __len__(self) -> int:
        return len(self._records)

    def add_record(self, list_name: str, record: dict[str, Any], location: SourceLocation) -> None:
        try:
            started_at = _TIME_ADAPTER.validate_python(record.get("started_at"))
        except ValidationError:
            started_at = datetime.min.replace(tzinfo=UTC)  # only a sort key; the API reports an invalid value
        if self._shapes_only and list_name in _SHAPE_CONVERTERS:
            record = _SHAPE_CONVERTERS[list_name](expand_run(record))
        text = json.dumps(record, ensure_ascii=False, separators=(",", ":"), default=str)
        masked_json = mask_json(text.encode(errors="backslashreplace"))
        if list_name == "runs" and len(masked_json) > MAX_BATCH_BYTES:
            masked_json = convert_to_shared_form(masked_json)
        self._records.append(
            QueuedRecord(list_name, started_at, self._file.tell(), len(masked_json), location)
        )
        self._file.write(masked_json)

    def upload_batches(self, api: DeploymentApi) -> Iterator[tuple[list[QueuedRecord], IngestResult]]:
        """Store and assess every record, and yield each batch with its result."""
        for batch in self._build_batches():
            yield from self._upload_batch(api, batch)

    def _build_batches(self) -> Iterator[list[QueuedRecord]]:
        batch: list[QueuedRecord] = []
        batch_bytes = 0
        for record in sorted(self._records, key=_get_upload_order):
            is_full = len(batch) == MAX_BATCH_RECORDS or batch_bytes + record.byte_count > MAX_BATCH_BYTES
            if batch and (is_full or record.list_name != batch[0].list_name):
                yield batch
                batch, batch_bytes = [], 0
            batch.append(record)
            batch_bytes += record.byte_count
        if batch:
            yield batch

    def _upload_batch(
        self, api: DeploymentApi, batch: list[QueuedRecord]
    ) -> Iterator[tuple[list[QueuedRecord], IngestResult]]:
        """If the whole request fails because of its body, split the batch to isolate the cause."""
        body = b'{"%b":[%b]}' % (batch[0].list_name.encode(), b",".join(map(self._read_record, batch)))
        try:
            result = _ingest_with_retries(api, body)
            self._consecutive_failure_count = 0
        except ApiError as error:
            is_invalid = error.status in INVALID_BATCH_STATUS_CODES
            self._consecutive_failure_count += not is_invalid
            if (
                not (is_invalid or error.status in BODY_DEPENDENT_STATUS_CODES)
                or self._consecutive_failure_count > MAX_CONSECUTIVE_FAILURES
                or not _accepts_empty_batch(api)
            ):
                raise
            if len(batch) > 1:
                # Bisecting would wait for a timeout at every level.
                part_size = (len(batch) + 1) // 2 if is_invalid else 1
                for part in batched(batch, part_size, strict=False):
                    yield from self._upload_batch(api, list(part))
                return
            reason = error.message if is_invalid else f"not confirmed, so send it again: {error.message}"
            result = IngestResult(rejected=[Rejection(index=0, id=None, reason=reason, code=error.code)])
        yield batch, result

    def _read_record(self, record: QueuedRecord) -> bytes:
        self._file.seek(record.file_offset)
        return self._file.read(record.byte_count)


def _get_upload_order(record: QueuedRecord) -> tuple[int, datetime]:
    return LIST_NAMES.index(record.list_name), record.started_at


def _accepts_empty_batch(api: DeploymentApi) -> bool:
    try:
        api.ingest_batch(b"{}")
    except ApiError:
        return False
    return True


def _ingest_with_retries(api: DeploymentApi, body: bytes) -> IngestResult:
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            return api.ingest_batch(body, assess=True)
        except ApiError as error:
            if error.status not in RETRYABLE_STATUS_CODES:
                raise
            time.sleep(min(error.retry_after or delay_seconds, MAX_RETRY_DELAY_SECONDS))
    return api.ingest_batch(body, assess=True)
