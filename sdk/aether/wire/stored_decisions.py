"""Decisions as the API returns them, and their opportunity costs."""

from datetime import date
from typing import Any, Literal

from pydantic import Field

from aether.wire.decision import FieldDiff, ToolReplay
from aether.wire.response import Number, ResponseModel, Timestamp


class DecisionReceipt(ResponseModel):
    decision_id: str
    duplicate: bool


class ReplayReceipt(ResponseModel):
    replay_id: str


class AlternativeCost(ResponseModel):
    action: str
    cost: Number | None
    opportunity_cost: Number | None = Field(description="`cost` minus the cost of the chosen option.")


class StoredDecision(ResponseModel):
    """A `DecisionRecord` without its input constraints. Options are the agent's own JSON objects."""

    decision_id: str
    tenant_id: str
    workflow_id: str | None
    run_id: str | None = None
    step_id: str | None = None
    name: str
    timestamp: Number
    decided_at: Timestamp
    context: Any = None
    chosen: dict[str, Any]
    alternatives: list[dict[str, Any]] = Field(default_factory=list)
    latency_ms: Number | None = None
    replay_payload: dict[str, Any] = Field(default={}, description="Absent from `GET /decisions`.")
    masked_fields: list[str] = Field(default_factory=list)
    schema_version: int = 1
    opportunity_costs: list[AlternativeCost]
    replay_count: int


class DecisionListItem(StoredDecision):
    cursor: str


class StoredReplay(ResponseModel):
    """A `HandlerReplay`, with who stored it and when."""

    replay_id: str
    decision_id: str
    source: Literal["handler"]
    handler: str
    action: str
    index: int
    chosen: dict[str, Any]
    alternative: dict[str, Any]
    opportunity_cost: Number | None
    fields: list[FieldDiff]
    tools: list[ToolReplay]
    chosen_tools: list[ToolReplay]
    result: Any
    error: str | None
    replayed_at: Timestamp
    replayed_by: str


class DecisionDetail(StoredDecision):
    replays: list[StoredReplay] = Field(description="The latest 20, newest first.")


class DailyOpportunityCost(ResponseModel):
    day: date
    decisions: int
    left_on_table: Number | None


class OpportunityCost(ResponseModel):
    """Totals for one chosen action of one decision name."""

    tenant_id: str
    workflow_id: str | None
    name: str
    chosen_action: str
    decisions: int
    priced_decisions: int
    chosen_cost: Number | None
    left_on_table: Number | None = Field(description="The saving if the cheapest option was always chosen.")
    cheapest_alternative: str | None
    days: list[DailyOpportunityCost] = Field(description="Outside UTC, only the page's latest two weeks.")
