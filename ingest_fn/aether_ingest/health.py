"""Diagnosis of a deployment from the state of its database and queues."""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

from aether.wire.system import Health, HealthProblem, JobsHealth, ProblemCode
from aether_ingest.database import READ_ONLY_SQLSTATE, Database, Operation, convert_database_error
from aether_ingest.operations import NoArguments

# Jobs run at least once a minute, so this tolerates two missed runs.
STALE_AFTER_SECONDS = 180
_SCHEDULE_HINT = "check that a scheduler calls POST /jobs/run every minute"
_QUEUE_PROBLEMS = {
    "runs": (ProblemCode.ASSESSMENT_STALLED, "a run has waited {} s for its assessment, so alerts are late"),
    "webhooks": (ProblemCode.WEBHOOKS_STALLED, f"a webhook has been due for {{}} s; {_SCHEDULE_HINT}"),
    "traces": (ProblemCode.TRACES_STALLED, f"a trace has been due for assembly for {{}} s; {_SCHEDULE_HINT}"),
}


class _JobsRow(TypedDict):
    seconds_since_run: int | None
    failing: list[str]
    waiting_runs: int


class _HealthRow(TypedDict):
    """A database that needs a migration omits the optional keys, and must still report its version."""

    schema_version: str | None
    jobs: _JobsRow
    is_read_only: NotRequired[bool]
    disk_error: NotRequired[str | None]
    is_archive_failing: NotRequired[bool]
    seconds_waited: NotRequired[dict[str, int | None]]


GET_HEALTH = Operation[NoArguments, _HealthRow]("health")


def diagnose_health(db: Database) -> Health:
    """Raises a 503 if the database is unreachable or read-only: every authentication writes to it."""
    row = db.execute(GET_HEALTH, {})
    if row.get("is_read_only"):
        raise convert_database_error(READ_ONLY_SQLSTATE, "transaction_read_only is on")
    age_seconds = row["jobs"]["seconds_since_run"]
    jobs = JobsHealth(**row["jobs"], fresh=age_seconds is not None and age_seconds <= STALE_AFTER_SECONDS)
    problems = [HealthProblem(code=code, detail=detail) for code, detail in _find_problems(db, row, jobs)]
    return Health(
        status="degraded" if problems else "ok",
        database="ok",
        schema_version=row["schema_version"],
        jobs=jobs,
        problems=problems,
    )


def _find_problems(db: Database, row: _HealthRow, jobs: JobsHealth) -> Iterator[tuple[ProblemCode, str]]:
    if disk_error := row.get("disk_error"):
        yield ProblemCode.DISK_FULL, f"the database cannot write to its disk: {disk_error}"
    elif db.has_recent_disk_full_error():
        yield ProblemCode.DISK_FULL, "a write failed in the last minute because the database's disk is full"
    if jobs.failing:
        yield ProblemCode.JOBS_FAILING, f"these jobs failed: {', '.join(jobs.failing)}"
    if not jobs.fresh:
        yield ProblemCode.JOBS_STALE, f"no job has run in the last {STALE_AFTER_SECONDS} s"
    if row.get("is_archive_failing"):
        yield ProblemCode.ARCHIVE_FAILING, "the last upload to the archive, or erasure from it, failed"
    for queue, (code, template) in _QUEUE_PROBLEMS.items():
        if (seconds := row.get("seconds_waited", {}).get(queue) or 0) > STALE_AFTER_SECONDS:
            yield code, template.format(seconds)
