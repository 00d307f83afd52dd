"""A job's exclusive, expiring right to write one object."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

from aether_ingest.archive.storage import ArchiveError
from aether_ingest.database import Database, Operation

MAX_WRITE_DELAY_SECONDS = 60
"""Half of `aether.get_archive_lease_duration`, so that a write ends before its lease does."""
log = logging.getLogger("aether.ingest")


class LocationArgument(TypedDict):
    location: str


class Lease(LocationArgument):
    id: str
    lease: str
    workflow: int
    key: str


class _FailureArguments(Lease):
    error: str


FAIL_TASK = Operation[_FailureArguments, bool]("fail_archive_task")


def check_lease_age(claimed_at: float) -> None:
    """`claimed_at` is from `time.time`, which also advances while the machine is suspended."""
    if time.time() - claimed_at > MAX_WRITE_DELAY_SECONDS:
        raise ArchiveError(f"the job took more than {MAX_WRITE_DELAY_SECONDS} seconds to prepare an object")


@contextmanager
def record_failure(db: Database, lease: Lease) -> Iterator[None]:
    """Report an ArchiveError in the tenant's status instead of raising it, and retry the object later."""
    try:
        yield
    except ArchiveError as error:
        log.warning("%s", error.detail)
        db.execute(FAIL_TASK, {**lease, "error": error.detail})
