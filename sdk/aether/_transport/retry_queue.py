"""Deferred records: those of a batch that failed while the deployment accepted other requests.

Each is retried in a request of its own, so that a record which always fails delays no other. Its spool file
is named `retry-DUE-DEFERRED-INDEX-ORIGINAL_NAME`, so the schedule holds across processes.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aether._transport import backoff
from aether._transport.spool import RETRY_FILE_PREFIX, Batch, Spool, claim_file

MAX_RETRY_DELAY_SECONDS = 600
MAX_RETRY_AGE_SECONDS = 7 * 86_400


@dataclass(eq=False)
class DeferredRecord:
    """Times are Unix seconds. `source` is the record's file, or its line if the disk is unwritable."""

    due_at: float
    deferred_at: float
    source: Path | bytes

    @property
    def is_expired(self) -> bool:
        return time.time() - self.deferred_at > MAX_RETRY_AGE_SECONDS


class RetryQueue:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._memory_records: list[DeferredRecord] = []

    def defer_batch(self, batch: Batch) -> None:
        """Replace `batch` with one deferred record for each of its lines, due now."""
        now = time.time()
        for index, line in enumerate(batch.lines):
            single = self._spool.write_locked_batch([line], ignore_size_limit=True)
            if single.file:
                # The original name identifies the key that recorded the batch.
                original_name = Path((batch.file or single.file).name).name
                _rename_file(single, now, now, f"{index:04}-{original_name}")
                single.file.close()
            else:
                self._memory_records.append(DeferredRecord(now, now, line))
                self._spool.add_deferred_line(line)
        batch.delete()

    def list_due_records(self, within_seconds: float = 0) -> list[DeferredRecord]:
        records = list(self._memory_records)
        for path in self._spool.list_files():
            if path.name.startswith(RETRY_FILE_PREFIX):
                with suppress(ValueError):
                    _, due_ms, deferred_ms, _ = path.name.split("-", 3)
                    records.append(DeferredRecord(int(due_ms) / 1000, int(deferred_ms) / 1000, path))
        return [record for record in records if record.due_at <= time.time() + within_seconds]

    def claim_due_records(self) -> Iterator[tuple[DeferredRecord, Batch]]:
        """Schedules a record's next attempt first, because the process may exit during this one."""
        for record in self.list_due_records():
            now = time.time()
            # A delay that equals the record's age doubles with each attempt.
            delay = min(max(now - record.deferred_at, backoff.INITIAL_DELAY_SECONDS), MAX_RETRY_DELAY_SECONDS)
            record.due_at = now + delay
            if isinstance(record.source, bytes):
                yield record, Batch([record.source])
            elif file := claim_file(record.source):
                with file:
                    batch = Batch(file.readall().splitlines(keepends=True), file)
                    suffix = record.source.name.split("-", 3)[3]
                    if _rename_file(batch, record.due_at, record.deferred_at, suffix):
                        yield record, batch

    def delete_record(self, record: DeferredRecord, batch: Batch) -> None:
        batch.delete()
        if isinstance(record.source, bytes):
            self._memory_records.remove(record)
            self._spool.remove_deferred_line(record.source)


def _rename_file(batch: Batch, due_at: float, deferred_at: float, suffix: str) -> bool:
    assert batch.file
    name = f"{RETRY_FILE_PREFIX}{int(due_at * 1000)}-{int(deferred_at * 1000)}-{suffix}"
    path = str(Path(batch.file.name).with_name(name))
    try:
        Path(batch.file.name).rename(path)
    except OSError:
        return False
    batch.file.name = path
    return True
