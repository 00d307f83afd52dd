"""The input format, `aos.observability-input/v1`."""

import json
from collections import Counter
from datetime import datetime
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import (
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    model_validator,
)

from aether.wire.fields import CaseInsensitiveEnum, Id, format_validation_error

MAX_EVIDENCE_BYTES = 1024 * 1024
MAX_RECORDS = 500
MAX_LABEL_LENGTH = 128
# Large enough for a clock that was reset to 1970, and small enough that corrected times are valid dates.
_MAX_MS = 1e13


class EvidenceError(ValueError):
    """The evidence is invalid. The message names the field and the cause."""


class Layer(CaseInsensitiveEnum):
    AGENT = "agent"
    MODEL = "model"
    RUNTIME = "runtime"
    NETWORK = "network"
    FIRMWARE = "firmware"
    HARDWARE = "hardware"
    PHYSICAL = "physical"


class Outcome(CaseInsensitiveEnum):
    OBSERVED = "observed"
    SUCCESS = "success"
    FAILURE = "failure"
    UNKNOWN = "unknown"


def _require_datetime_string(timestamp: Any) -> Any:
    """Reject a numeric timestamp, whose unit would be ambiguous."""
    if isinstance(timestamp, datetime) or (isinstance(timestamp, str) and ":" in timestamp):
        return timestamp
    raise ValueError("must be a date and time with a zone, such as 2026-04-12T07:58:00Z")


def _reject_boolean(number: Any) -> Any:
    if isinstance(number, bool):
        raise ValueError("must be a number, not true or false")
    return number


_Label = Annotated[Id, Field(max_length=MAX_LABEL_LENGTH)]
_Number = Annotated[FiniteFloat, BeforeValidator(_reject_boolean)]


class Observation(BaseModel):
    """One collector's record of one event."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    event_id: UUID
    trace_id: UUID
    execution_id: UUID
    source_id: _Label
    layer: Layer
    signal: _Label
    outcome: Outcome
    timestamp: Annotated[AwareDatetime, BeforeValidator(_require_datetime_string)]
    clock_offset_ms: Annotated[_Number, Field(ge=-_MAX_MS, le=_MAX_MS)] | None = Field(
        default=None, description="Source clock minus reference clock; null when uncalibrated."
    )
    uncertainty_ms: Annotated[_Number, Field(ge=0, le=_MAX_MS)] | None = Field(
        default=None, description="Bound on the corrected timestamp; null when unknown."
    )
    value: Annotated[int | FiniteFloat, BeforeValidator(_reject_boolean)] | None = None
    unit: Literal["ms", "s", "C", "W", "V", "percent", "count", "ratio"] | None = None
    parent_event_id: UUID | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.value is None) != (self.unit is None):
            raise ValueError("value and unit must be given together")
        if not 1900 <= self.timestamp.year <= 9000:
            raise ValueError("the timestamp's year is outside 1900 to 9000")
        return self


class Evidence(BaseModel):
    """The agent's observations and the witness's records for one run."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    schema_version: Literal["aos.observability-input/v1"] = "aos.observability-input/v1"
    tenant_id: Id
    run_id: UUID
    observations: list[Observation] = Field(max_length=MAX_RECORDS)
    witnesses: list[Observation] = Field(max_length=MAX_RECORDS)

    def to_bytes(self) -> bytes:
        """Serialize the evidence to the bytes that a report's `input_sha256` covers."""
        return self.model_dump_json(indent=1).encode() + b"\n"


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeping only the last value of a duplicate key would silently drop evidence."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} appears twice in one object")
    return fields


def read_evidence(document: bytes) -> Evidence:
    if len(document) > MAX_EVIDENCE_BYTES:
        raise EvidenceError(f"evidence is limited to 1 MiB ({MAX_EVIDENCE_BYTES:,} bytes)")
    try:
        return Evidence.model_validate(json.loads(document, object_pairs_hook=_reject_duplicate_keys))
    except ValidationError as error:
        raise EvidenceError(format_validation_error(error)) from None
    except RecursionError:
        raise EvidenceError("not valid evidence: nested too deeply") from None
    except ValueError as error:
        raise EvidenceError(f"not valid JSON: {error}") from None
