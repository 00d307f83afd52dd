"""Shared argument types, and the database operations of ingestion and the jobs.

Each route module declares the operations that only routes use.
"""

from datetime import datetime
from typing import Any, NotRequired, TypedDict

from aether.wire.assessment import Assessment
from aether.wire.response import Page
from aether.wire.system import PendingTrace
from aether.wire.webhooks import WebhookFormat
from aether_ingest.database import Operation


class NoArguments(TypedDict):
    pass


class WorkflowKey(TypedDict):
    tenant_id: str
    workflow_id: str


class RunKey(WorkflowKey):
    run_id: str


class AttemptKey(RunKey):
    started_at: datetime


class TenantScope(TypedDict):
    tenant_id: str | None
    """None selects every tenant."""


class WorkflowScope(TenantScope):
    workflow_id: str | None
    """None selects every workflow."""


class PageArguments(TypedDict):
    limit: int
    cursor: str | None


class TimeRangeArguments(TypedDict):
    since: datetime | None
    until: datetime | None


class TenantPageArguments(TenantScope, PageArguments):
    pass


class WorkflowPageArguments(WorkflowKey, PageArguments):
    pass


class WorkflowScopePageArguments(WorkflowScope, PageArguments):
    pass


class ActorArgument(TypedDict):
    actor: str
    """The caller's name in the audit log."""


# Ingestion. The argument of a batch operation is the document that `ingestion.pipeline` encodes.


class UnstoredRecord(TypedDict):
    index: int
    reason: str | None
    """None for a duplicate."""
    code: NotRequired[str | None]


class AssessmentArguments(TypedDict):
    runs: list[AttemptKey]
    wait: NotRequired[bool]
    """False returns the current state of each run, and assesses none."""


STORE_RUNS = Operation[bytes, list[UnstoredRecord]]("store_runs")
STORE_DECISIONS = Operation[bytes, list[UnstoredRecord]]("store_decisions")
STORE_SCORES = Operation[bytes, list[UnstoredRecord]]("store_scores")
STORE_OPEN_RUNS = Operation[bytes, list[UnstoredRecord]]("store_open_runs")
STORE_DROP_REPORTS = Operation[bytes, list[UnstoredRecord]]("store_losses")
STORE_TRACE_PARTS = Operation[bytes, list[UnstoredRecord]]("store_trace_parts")
STORE_TRACES = Operation[bytes, list[UnstoredRecord]]("store_traces")
REJECT_DELETED_RECORDS = Operation[bytes, list[UnstoredRecord]]("turn_away")
LINK_DECISIONS = Operation[NoArguments, int]("settle_decisions")
AWAIT_ASSESSMENTS = Operation[AssessmentArguments, list[Assessment] | None]("await_assessments")
"""Assesses one batch and returns None while any of the runs is still queued."""

# Jobs. An `int` result is the amount of remaining work.

JOB_TIMEOUT_SECONDS = 40  # the same as in aether.cancel_overdue_jobs, for pg_cron

ASSESS_QUEUED_RUNS = Operation[NoArguments, int]("assess_waiting", JOB_TIMEOUT_SECONDS)
RUN_DUE_JOB = Operation[NoArguments, int]("work", JOB_TIMEOUT_SECONDS)

# Traces


class TraceLease(TypedDict):
    home: int
    """The key of the workflow row under which the trace is staged."""
    run_id: str
    lease: str


class SdkRun(TypedDict):
    workflow: int
    run_id: str
    step_count: int
    body: dict[str, Any]


class ClaimedTrace(TraceLease):
    tenant_id: str
    stored: dict[str, Any] | None
    """The run that earlier spans of this trace produced."""
    sdk_run: SdkRun | None
    """The run that an SDK recorded in this trace."""
    digests: list[str]
    parts: list[Any]
    shared_values: list[Any]
    """Objects of the values that `parts` refer to, by digest."""


class ClaimedTraces(TypedDict):
    items: list[ClaimedTrace]
    remaining: int


class TraceFailure(TraceLease):
    error: str


CLAIM_TRACES = Operation[NoArguments, ClaimedTraces]("claim_traces")
MARK_TRACE_FAILED = Operation[TraceFailure, bool | None]("set_trace_aside")
RETRY_FAILED_TRACES = Operation[TenantScope, int]("retry_traces")
LIST_PENDING_TRACES = Operation[TenantPageArguments, Page[PendingTrace]]("pending_traces")

# Webhook deliveries


class ClaimedEvent(TypedDict):
    summary: str
    run_id: str | None
    detail: dict[str, Any]
    occurred_at: str


class ClaimedDelivery(TypedDict):
    id: int
    tenant_id: str
    workflow_id: str
    kind: str
    events: list[ClaimedEvent]
    event_count: int
    created_at: str
    url: str
    format: WebhookFormat
    secret: str
    headers: dict[str, str]
    routing_key: str | None


class DeliveryClaim(TypedDict):
    message_version: int
    tenant_id: NotRequired[str]
    workflow_id: NotRequired[str]


class ClaimedDeliveries(TypedDict):
    items: list[ClaimedDelivery]
    remaining: int


class DeliveryOutcome(TypedDict):
    delivered: bool
    status: NotRequired[int]
    error: NotRequired[str]


class DeliveryCompletion(TypedDict):
    id: int
    outcome: DeliveryOutcome


CLAIM_DELIVERIES = Operation[DeliveryClaim, ClaimedDeliveries]("claim_deliveries")
"""With a workflow, claims only that workflow's new approval requests."""
FINISH_DELIVERY = Operation[DeliveryCompletion, str | None]("finish_delivery")
