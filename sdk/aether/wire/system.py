"""The state of a deployment: health, background jobs, pending traces and demo seeding."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from aether.wire.assessment import Assessment, Rejection
from aether.wire.response import ResponseModel, Timestamp


class JobsHealth(ResponseModel):
    seconds_since_run: int | None
    fresh: bool
    failing: list[str]
    waiting_runs: int


class ProblemCode(StrEnum):
    DISK_FULL = "disk_full"
    JOBS_FAILING = "jobs_failing"
    JOBS_STALE = "jobs_stale"
    ASSESSMENT_STALLED = "assessment_stalled"
    WEBHOOKS_STALLED = "webhooks_stalled"
    TRACES_STALLED = "traces_stalled"
    ARCHIVE_FAILING = "archive_failing"


class HealthProblem(ResponseModel):
    code: str = Field(description=f"One of {', '.join(ProblemCode)}. A newer server may add one.")
    detail: str


class Health(ResponseModel):
    status: Literal["ok", "degraded"]
    database: Literal["ok"]
    schema_version: str | None
    jobs: JobsHealth
    problems: list[HealthProblem] = Field(default=[], description="Why the status is `degraded`.")


class Outage(ResponseModel):
    """The 503 response of `GET /health`."""

    status: Literal["down"]
    database: Literal["unavailable"]
    detail: str
    code: str


class JobsResult(ResponseModel):
    remaining: int


class PendingTrace(ResponseModel):
    """A trace that is not yet a run: it is assembled at `due_at`, unless that failed with `error`."""

    id: str
    tenant_id: str
    trace_id: str
    span_count: int
    received_at: Timestamp
    due_at: Timestamp
    error: str | None


class SeedResult(ResponseModel):
    accepted: int
    duplicates: int
    rejected: list[Rejection]
    drifted_run: Assessment = Field(description="The assessment of the last run, which violates the policy.")
