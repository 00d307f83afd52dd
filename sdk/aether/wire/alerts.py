"""Alerts and pinned reference periods."""

from typing import Literal

from pydantic import Field

from aether.wire.assessment import Severity
from aether.wire.response import Number, ResponseModel, Timestamp

AlertType = Literal["shift", "run", "silence", "monitor"]
AlertState = Literal["open", "acknowledged", "snoozed", "resolved", "accepted"]
AlertStateFilter = Literal["live", AlertState]
"""`live` matches open, acknowledged and snoozed."""
AlertAction = Literal["acknowledge", "snooze", "accept", "resolve", "reopen"]


class ShiftChange(ResponseModel):
    """A feature whose rate changed at a shift."""

    dimension: str
    subject: str
    value: str
    level: int | None
    label: str
    before: Number = Field(description="The share of runs with the feature before the shift.")
    after: Number
    before_runs: Number
    after_runs: Number
    before_value: Number | None = Field(description="For a numeric measure, its typical value.")
    after_value: Number | None
    p_value: Number
    error_text: str | None = Field(None, description="For a failing tool, its commonest error message.")


class ShiftCause(ResponseModel):
    """A model, prompt, dataset, workflow version or input mix that changed at the onset of a shift."""

    kind: str
    name: str | None
    before: Number | None
    after: Number | None
    first_run_id: str | None
    summary: str


class AlertHistoryEntry(ResponseModel):
    action: AlertAction
    actor: str | None = Field(description="null if Aether resolved the alert or ended its snooze.")
    note: str | None
    snoozed_until: Timestamp | None
    created_at: Timestamp


class Alert(ResponseModel):
    tenant_id: str
    workflow_id: str
    environment: str
    id: int
    type: AlertType
    state: AlertState
    severity: Severity
    summary: str
    onset_run_id: str | None
    onset_at: Timestamp
    detected_run_id: str | None
    detected_at: Timestamp
    last_seen_at: Timestamp
    run_count: int
    signal_kind: str | None
    compared_with: Literal["preceding", "reference", "pinned", "concurrent"] | None
    changes: list[ShiftChange]
    causes: list[ShiftCause]
    imported: bool = Field(description="Detected in imported history, so no webhook was called.")
    snoozed_until: Timestamp | None
    changed_by: str | None
    note: str | None
    created_at: Timestamp
    closed_at: Timestamp | None
    example_run_ids: list[str]
    before_run_ids: list[str]
    monitor_id: int | None = None
    history: list[AlertHistoryEntry] = Field(default_factory=list, description="Oldest first.")


class PinnedReference(ResponseModel):
    environment: str
    since: Timestamp
    until: Timestamp
    runs: int
    pinned_by: str
    pinned_at: Timestamp


class UnpinResult(ResponseModel):
    removed: int
