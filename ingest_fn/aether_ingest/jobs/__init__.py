"""Background jobs.

Each module has `process_batch(db)`, which processes one bounded batch and returns the remaining item count.
"""

import time
from types import ModuleType

from aether_ingest.database import Database
from aether_ingest.discovery import import_submodules

MAX_REPORTED_QUEUED_RUNS = 100  # the cap of aether.api_assess_waiting, which pauses by itself at that count


def is_blocked(remaining: int, previous_remaining: int | None) -> bool:
    """Whether two consecutive counts show that another worker has locked the remaining items."""
    return remaining == previous_remaining != MAX_REPORTED_QUEUED_RUNS


def run_jobs(db: Database, budget_seconds: float = 5) -> int:
    """Run the jobs round-robin until all are idle or `budget_seconds` elapse. Return the remaining count.

    A job that raises is skipped in later rounds, and its exception is raised after the last round.
    """
    deadline = time.monotonic() + budget_seconds
    jobs = import_submodules(__name__)
    failures: dict[ModuleType, Exception] = {}
    previous_remaining, was_idle = None, False
    while True:
        remaining = 0
        for job in jobs:
            try:
                remaining += 0 if job in failures else job.process_batch(db)
            except Exception as error:
                failures[job] = error
        # A job can enqueue work for an earlier one, so stop only after two consecutive idle rounds.
        if (remaining == 0 and was_idle) or (remaining and time.monotonic() >= deadline):
            for failure in failures.values():
                raise failure
            return remaining
        was_idle = remaining == 0
        if is_blocked(remaining, previous_remaining):
            time.sleep(0.02)
        previous_remaining = remaining
