"""The result of a comparison."""

from datetime import datetime
from typing import Literal, get_args
from uuid import UUID

from pydantic import BaseModel, computed_field

from aether.evidence._input import Observation

Side = Literal["observations", "witnesses"]
Status = Literal["consistent", "inconsistent", "inconclusive"]
ConflictKind = Literal[
    "missing",
    "duplicate",
    "conflicting_identity",
    "conflicting_outcome",
    "conflicting_value",
    "broken_link",
    "cycle",
    "reversed_order",
]
InconclusiveKind = Literal[
    "no_evidence", "unwitnessed", "unconfirmed", "same_source", "uncalibrated", "uncertain_order"
]


class Finding(BaseModel):
    kind: ConflictKind | InconclusiveKind
    side: Side | None = None
    """The array that lacks the event or contains the error; None for a mismatch between the two."""
    event_ids: list[UUID] = []
    summary: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def conflict(self) -> bool:
        """True if the records contradict each other; false if they are only inconclusive."""
        return self.kind in get_args(ConflictKind)


class TimelineEntry(Observation):
    """A record on the reference clock. The corrected times are None where its calibration is unknown."""

    side: Side
    corrected_at: datetime | None
    earliest: datetime | None
    latest: datetime | None
    findings: list[ConflictKind | InconclusiveKind]


class Report(BaseModel):
    status: Status
    summary: str
    tenant_id: str
    run_id: UUID
    input_sha256: str
    observations: int
    witnesses: int
    matched: int
    """Events that each side records exactly once, in the same trace and execution."""
    missing: int
    order_conflicts: int
    findings: list[Finding]
    timeline: list[TimelineEntry]
