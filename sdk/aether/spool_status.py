"""Inspects the spool, the directory in which records wait for delivery."""

from pathlib import Path
from typing import NamedTuple

from aether._runtime import runtime
from aether._transport.spool import Spool, count_file_records
from aether.client import ApiError
from aether.settings import Settings

__all__ = ["SpoolStatus", "get_spool_status"]


class SpoolStatus(NamedTuple):
    directory: Path
    is_writable: bool
    pending_count: int
    """Undelivered records, excluding those that another live process is sending."""
    delivery_error: ApiError | None
    """The error of this process's latest delivery attempt, if it failed."""
    other_deployment_counts: dict[Path, int]
    """The record count of each non-empty spool directory that belongs to another deployment."""


def get_spool_status(settings: Settings) -> SpoolStatus:
    """Return the status of the spool for `settings`. Creates its directory, to test that it is writable."""
    spool = Spool(settings)
    probe = spool.write_locked_batch([], ignore_size_limit=True)
    probe.delete()
    if probe.file is None:
        return SpoolStatus(spool.directory, False, 0, None, {})
    worker = runtime.workers.get(settings)
    other_counts = {
        directory: record_count
        for directory in sorted(set(spool.directory.parent.iterdir()) - {spool.directory})
        if (record_count := sum(map(count_file_records, directory.glob("*.jsonl"))))
    }
    delivery_error = worker.backoff.last_error if worker else None
    return SpoolStatus(spool.directory, True, spool.count_pending_records(), delivery_error, other_counts)
