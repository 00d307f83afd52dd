"""Converts a stored run to observations, and a service's journal to witnesses."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import islice
from typing import Any
from uuid import UUID

from pydantic import ValidationError

from aether._tracing.event_ids import derive_id, has_run_prefix, is_sdk_event_id
from aether.evidence._input import MAX_LABEL_LENGTH, MAX_RECORDS, Evidence, EvidenceError, Observation
from aether.evidence._order import get_corrected_time
from aether.settings import DEFAULT_TENANT
from aether.wire.fields import format_validation_error, normalize_id
from aether.wire.run import Run, Step

# Maps the status of a step or journal entry. Any other status has the outcome `unknown`.
_OUTCOME_BY_STATUS = {
    **dict.fromkeys(["success", "succeeded", "ok", "completed", "warning"], "success"),
    **dict.fromkeys(["failure", "failed", "error", "declined", "blocked"], "failure"),
}
_FIELD_BY_NORMALIZED_NAME = {
    name.replace("_", ""): name for name in (*Observation.model_fields, "run_id", "status")
}
_RUN_TIME_MARGIN = timedelta(minutes=5)


def evidence_of_run(
    run: Run | Mapping[str, Any],
    journal: Iterable[Mapping[str, Any]] = (),
    *,
    uncertainty_ms: float | None = None,
) -> Evidence:
    """Build evidence from the run's steps that have an `event_id` and the journal's entries for that run.

    `uncertainty_ms` states that both clocks are within that bound of true time. Without it they are
    uncalibrated, unless a journal entry has its own calibration fields.
    """
    try:
        run = Run.model_validate(run)
        execution_id = derive_id(run.tenant_id, run.workflow_id, run.run_id)
        shared_fields: dict[str, Any] = {"trace_id": execution_id, "execution_id": execution_id}
        if uncertainty_ms is not None:
            shared_fields |= {"clock_offset_ms": 0, "uncertainty_ms": uncertainty_ms}
        observations = [
            Observation(**shared_fields | _build_observation_fields(run, step))
            for step in run.steps
            if step.event_id
        ]
        witnesses = list(
            islice(_select_witnesses(run, observations, journal, shared_fields), MAX_RECORDS + 1)
        )
        return Evidence(
            tenant_id=run.tenant_id, run_id=execution_id, observations=observations, witnesses=witnesses
        )
    except ValidationError as error:
        raise EvidenceError(format_validation_error(error)) from None


def _to_event_uuid(event_id: object) -> UUID:
    """Map an id that is not a UUID, such as an idempotency key, to the same UUID on both sides."""
    text = normalize_id(str(event_id))
    try:
        return UUID(text)
    except ValueError:
        return derive_id(text)


def _build_observation_fields(run: Run, step: Step) -> dict[str, Any]:
    """Omits `parent_event_id`: a parent step encloses its child, so its own effect may occur later."""
    fields = {
        "event_id": _to_event_uuid(step.event_id),
        "source_id": "agent",
        "layer": "agent",
        "signal": (step.tool_name or step.name)[:MAX_LABEL_LENGTH],
        "outcome": _OUTCOME_BY_STATUS.get(step.status, "unknown"),
        "timestamp": step.started_at or run.started_at,
    }
    # The run's start time is only a fallback for a missing timestamp, so its uncertainty is unknown.
    return fields if step.started_at else fields | {"uncertainty_ms": None}


def _select_witnesses(
    run: Run,
    observations: list[Observation],
    journal: Iterable[Mapping[str, Any]],
    shared_fields: dict[str, Any],
) -> Iterator[Observation]:
    """Yield the journal's entries, except those whose id, `run_id` or time implies another run."""
    execution_id = shared_fields["execution_id"]
    # An SDK run that names no tenant derives its event ids from the default one.
    id_prefixes = (execution_id, derive_id(DEFAULT_TENANT, run.workflow_id, run.run_id))
    signals = {observation.event_id: observation.signal for observation in observations}
    timestamps = [
        run.started_at,
        run.finished_at,
        *(step.finished_at or step.started_at for step in run.steps),
    ]
    window_start, window_end = (
        min(filter(None, timestamps)) - _RUN_TIME_MARGIN,
        max(filter(None, timestamps)) + _RUN_TIME_MARGIN,
    )
    for entry_number, entry in enumerate(journal, 1):
        entry_fields = _normalize_entry(entry, entry_number)
        # An entry with an empty event_id, such as a manual refund, still records an effect.
        event_id = _to_event_uuid(entry_fields.get("event_id", f"journal entry {entry_number}"))
        entry_run_id = normalize_id(str(entry_fields.get("run_id", "")))
        belongs_to_run = (
            event_id in signals
            or any(has_run_prefix(prefix, event_id) for prefix in id_prefixes)
            or entry_run_id == run.run_id
        )
        if not belongs_to_run and (
            entry_run_id or is_sdk_event_id(str(entry_fields.get("event_id")).strip())
        ):
            continue
        fields = {"source_id": "journal", "layer": "runtime", **shared_fields}
        fields["outcome"] = _OUTCOME_BY_STATUS.get(
            str(entry_fields.get("status", "success")).strip().lower(), "unknown"
        )
        fields["signal"] = signals.get(event_id, "an effect")
        fields |= {name: entry_fields[name] for name in Observation.model_fields if name in entry_fields}
        fields |= {"event_id": event_id, "trace_id": execution_id, "execution_id": execution_id}
        if "parent_event_id" in entry_fields:
            fields["parent_event_id"] = _to_event_uuid(entry_fields["parent_event_id"])
        try:
            witness = Observation(**fields)
        except ValidationError as error:
            raise EvidenceError(f"journal entry {entry_number}: {format_validation_error(error)}") from None
        if belongs_to_run or window_start <= (get_corrected_time(witness) or witness.timestamp) <= window_end:
            yield witness


def resolve_field_name(name: object) -> str | None:
    """Return the field for a journal key or column. `Event ID` and `eventId` both give `event_id`."""
    return _FIELD_BY_NORMALIZED_NAME.get(re.sub(r"[\W_]", "", str(name)).lower())


def _normalize_entry(entry: Mapping[str, Any], entry_number: int) -> dict[str, Any]:
    """Return the entry's known, non-empty fields under their canonical names."""
    fields = {resolve_field_name(name): value for name, value in entry.items()}
    if "event_id" not in fields:
        raise EvidenceError(f"journal entry {entry_number}: no event_id among the fields {list(entry)[:10]}")
    return {name: value for name, value in fields.items() if name and value not in (None, "")}
