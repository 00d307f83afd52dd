"""Counts dropped records and steps by reason, for the log, `aether.losses` and the server."""

import os
from collections import Counter
from threading import RLock
from typing import Any

from aether._logging import warn_once
from aether._runtime import runtime

_WARNINGS_BY_REASON = {
    "no_run": "a step, score or finish() call had no open run. Open one for each request, with "
    "`with aether.run(...)` or `async with aether.arun(...)`, rather than calling init() once; "
    "give a threading.Thread the target aether.bind(function)",
    "forked": "a forked process logged a step on its parent's run; open a run in the child",
    "too_many_steps": "a run reached the step limit; it is sent without the later steps",
    "spool_full": "the spool is full, so new records are dropped; run `aether-observer doctor`",
    "spool_unwritable": "the spool is not writable and the memory buffer is full, so new records are dropped",
    "sdk_fault": "a run or step was dropped because of an internal error in the SDK",
    "rejected": "the server rejected a record, so it was dropped",
}


def losses() -> dict[str, int]:
    """Return how many records and steps this process has dropped, by reason."""
    return dict(runtime.drop_counts)


def record_local_drop(reason: str) -> None:
    """Count and log a drop without reporting it to the server."""
    runtime.drop_counts[reason] += 1
    warn_once(reason, _WARNINGS_BY_REASON[reason])


class DroppedRecordCounter:
    """The drops that have not yet been reported to one deployment."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._counts: Counter[tuple[str | None, str, str]] = Counter()

    @property
    def has_unreported_drops(self) -> bool:
        return bool(self._counts)

    def record_drop(self, tenant_id: str | None, workflow_id: str, reason: str) -> None:
        record_local_drop(reason)
        with self._lock:
            self._counts[tenant_id, workflow_id, reason] += 1

    def pop_loss_records(self) -> list[dict[str, Any]]:
        """Return the counts as `losses` records of `/api/ingest`, and reset them."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return [
            {
                "loss_id": os.urandom(16).hex(),
                "tenant_id": tenant_id,
                "workflow_id": workflow_id,
                "reason": reason,
                "count": count,
            }
            for (tenant_id, workflow_id, reason), count in counts.items()
        ]
