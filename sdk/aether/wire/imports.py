"""Records that an export contains besides runs, scores and decisions, and that `/api/ingest` imports."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from aether.wire.decision import HandlerReplay
from aether.wire.fields import Count, Id, Name, Record, Time


class ExportedApproval(Record):
    """An approval request. Once imported, it is history: it authorises no call."""

    tenant_id: Id
    workflow_id: Id
    id: Count = Field(description="Its id in the deployment that created it.")
    environment: Id = "default"
    run_id: Id | None = Field(None, description="The run that made the request.")
    run_started_at: Time | None = None
    outcome_run_id: Id | None = Field(None, description="The run that used it, was denied or timed out.")
    outcome_run_started_at: Time | None = None
    user_id: Id | None = None
    action: str
    arguments: dict[str, Any]
    used_arguments: dict[str, Any] | None = None
    policy_version: int | None = None
    state: Literal["pending", "approved", "denied", "timed_out", "used"]
    requested_at: Time
    expires_at: Time
    decided_at: Time | None = None
    decided_by: str | None = None
    note: str | None = None
    reason: str | None = None
    used_at: Time | None = None
    notified_at: Time | None = None


class AppliedWaiver(BaseModel):
    id: Count
    rule: str
    reason: str
    expires_at: Time


class ExportedWaivedRules(Record):
    """The waivers that applied to one run. Once imported, they apply to that run's evaluation only."""

    tenant_id: Id
    workflow_id: Id
    run_id: Id
    run_started_at: Time | None = None
    waivers: list[AppliedWaiver] = Field(min_length=1)


class ExportedReplay(BaseModel):
    """A handler's replay of a stored decision."""

    tenant_id: Id
    replay: HandlerReplay
    replayed_at: Time
    replayed_by: Name = Field(description="Replaced with the sender's name unless that is an admin.")
