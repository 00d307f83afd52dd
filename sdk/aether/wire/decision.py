"""A decision with its discarded alternatives, and the diff from replaying one of them."""

import time
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, field_validator

from aether.limits import MAX_STEPS
from aether.wire.fields import Amount, Id, ListOf, MapOf, Name, Record, Time
from aether.wire.recorded_names import OptionalName, RecordedId, RecordedName

MAX_ALTERNATIVES = 1_000
MAX_DECISION_BYTES = 2_000_000
_MAX_COST = 10**15


def get_option_cost(option: Mapping[str, Any]) -> Decimal | None:
    """Return an option's exact cost, or None unless it is a finite number within `_MAX_COST`."""
    try:
        cost = Decimal(str(option.get("cost")))
    except InvalidOperation:
        return None
    return cost if cost.is_finite() and cost.copy_abs() <= _MAX_COST else None


def _to_json_number(amount: Decimal | None) -> int | float | None:
    if amount is None:
        return None
    return int(amount) if amount == int(amount) else float(amount)


def _validate_option(option: Any) -> Any:
    option = {"action": option} if isinstance(option, str) else option
    action = option.get("action") if isinstance(option, dict) else None
    if type(action) not in (str, int, bool):
        raise ValueError('needs an "action", which is a name')
    return {**option, "action": _NAME_ADAPTER.validate_python(str(action))}


Option = Annotated[dict[str, Any], BeforeValidator(_validate_option)]


class RecordedCall(Record):
    """One tool call of a `replay_payload`. An output of null differs from one that was not recorded."""

    name: RecordedName
    type: OptionalName = None
    inputs: Any = None
    outputs: Any = None
    user_masked: bool = Field(default=False, description="The user's mask changed its inputs or output.")
    earlier: bool = Field(
        default=False, description="The call precedes the last side effect or decision before this one."
    )

    @property
    def is_query(self) -> bool:
        return (self.type or "").strip().lower() == "query"


class _ReplayPayload(Record):
    tools: ListOf[RecordedCall] = Field(default_factory=list, max_length=MAX_STEPS)


def parse_recorded_calls(replay_payload: dict[str, Any]) -> list[RecordedCall]:
    """Parse either form: `{"tools": [...]}`, or one query as `{"tool", "inputs", "outputs"}`."""
    if replay_payload.get("tool") and not replay_payload.get("tools"):
        replay_payload = {"tools": [{"type": "query", **replay_payload, "name": replay_payload["tool"]}]}
    return _ReplayPayload.model_validate(replay_payload).tools


class DecisionRecord(Record):
    """One decision point: the chosen option, the discarded alternatives, and their costs."""

    decision_id: Id = Field(default_factory=lambda: str(uuid4()))
    tenant_id: Id | None = Field(None, description="Defaults to the key's tenant, or `default`.")
    workflow_id: Id | None = Field(
        None, description="Defaults to that of the tenant's only run with this id."
    )
    run_id: Id | None = None
    step_id: OptionalName = Field(
        None, description="The step of the run that already represents this decision."
    )
    name: RecordedId = Field("decision", description="The name of the decision point.")
    timestamp: float = Field(default_factory=time.time, description="Epoch seconds, or an ISO time.")
    context: Any = None
    chosen: Option
    alternatives: ListOf[Option] = Field(default_factory=list, max_length=MAX_ALTERNATIVES)
    latency_ms: Amount | None = None
    replay_payload: MapOf[Any] = Field(default_factory=dict)
    masked_fields: ListOf[str] = Field(
        default_factory=list, description="Fields of the options that the user's mask function changed."
    )
    schema_version: Literal[1] = 1

    @field_validator("timestamp", mode="before")
    @classmethod
    def _parse_epoch_seconds(cls, value: Any) -> float:
        return _TIME_ADAPTER.validate_python(value).timestamp()

    @field_validator("replay_payload")
    @classmethod
    def _validate_replay_payload(cls, replay_payload: dict[str, Any]) -> dict[str, Any]:
        parse_recorded_calls(replay_payload)
        return replay_payload

    def opportunity_costs(self) -> list[dict[str, Any]]:
        """For each alternative, its cost minus the chosen cost; None where either is missing."""
        chosen_cost = get_option_cost(self.chosen)
        return [
            {
                "action": alternative.get("action"),
                "cost": _to_json_number(cost := get_option_cost(alternative)),
                "opportunity_cost": None
                if cost is None or chosen_cost is None
                else _to_json_number(cost - chosen_cost),
            }
            for alternative in self.alternatives
        ]

    def to_step_fields(self) -> dict[str, Any]:
        """Return the fields of the step that represents this decision in drift detection and guardrails."""
        options = [self.chosen, *self.alternatives]
        return {
            "name": self.name,
            "decision_name": self.name,
            "decision_value": self.chosen["action"],
            "selected_action": self.chosen["action"],
            "candidate_actions": list(dict.fromkeys(option["action"] for option in options)),
            "latency_ms": self.latency_ms,
        }


_NAME_ADAPTER: TypeAdapter[str] = TypeAdapter(RecordedName, config=ConfigDict(defer_build=True))
_TIME_ADAPTER: TypeAdapter[datetime] = TypeAdapter(Time, config=ConfigDict(defer_build=True))


class FieldDiff(BaseModel):
    name: str
    chosen: Any = None
    alternative: Any = None
    status: Literal["SAME", "CHANGED", "UNKNOWN"]


class ToolReplay(BaseModel):
    name: RecordedName
    type: Literal["query", "side_effect"]
    status: Literal["RECORDED", "SIMULATED", "UNKNOWN"]
    inputs: Any = None
    outputs: Any = None
    reason: str | None = Field(default=None, description="Why the status is UNKNOWN.")


class ReplayDiff(BaseModel):
    """A diff of the chosen option and one alternative, from the record or from the user's handler."""

    decision_id: Id
    source: Literal["record", "handler"] = "record"
    action: Name
    index: int = Field(ge=0, lt=MAX_ALTERNATIVES, description="Index in the decision's alternatives.")
    chosen: Option
    alternative: Option
    opportunity_cost: int | float | None
    fields: list[FieldDiff]
    tools: list[ToolReplay]
    """The recorded calls, or those that the handler made."""


class HandlerReplay(ReplayDiff):
    source: Literal["handler"] = "handler"
    replay_id: Id = Field(default_factory=lambda: str(uuid4()))
    handler: Name
    result: Any = None
    error: str | None = Field(
        default=None, description="The exception that the handler raised; `result` is then null."
    )
    chosen_tools: list[ToolReplay] = []
    stored: bool = Field(default=False, exclude=True)
