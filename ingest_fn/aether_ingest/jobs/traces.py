"""Assemble traces whose idle timeout has elapsed into runs, and add spans to stored runs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError

from aether.wire.error_codes import ErrorCode
from aether_ingest import operations
from aether_ingest.archive.late_spans import has_archived_run, resolve_traces
from aether_ingest.database import Database
from aether_ingest.errors import ApiException
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.adapters.otlp.decoding import TracePart
from aether_ingest.ingestion.adapters.otlp.joining import join_steps, remove_recorded_spans
from aether_ingest.ingestion.adapters.otlp.runs import assemble_run, is_agent_trace
from aether_ingest.ingestion.adapters.otlp.staged_parts import expand_parts
from aether_ingest.ingestion.rows import RUN_STAGES, Row, Stage
from aether_ingest.operations import ClaimedTrace

log = logging.getLogger("aether.ingest")


@dataclass(slots=True)
class _Assembly:
    trace: ClaimedTrace
    value: Any = None
    """The run, and then the result of each of RUN_STAGES. None if the trace changes no run."""
    columns: dict[str, Any] = field(default_factory=dict)


def _assemble_trace(assembly: _Assembly) -> None:
    trace = assembly.trace
    stored_run, sdk_run = trace["stored"], trace["sdk_run"]
    # A trace has no parts if it was staged again because its SDK run arrived.
    empty_part: TracePart = {"trace_id": trace["run_id"], "resource": {}, "spans": []}
    parts = remove_recorded_spans(expand_parts(trace["parts"], trace["shared_values"])) or [empty_part]
    if not (stored_run or (any(part["spans"] for part in parts) if sdk_run else is_agent_trace(parts))):
        # The database only deletes the staged parts.
        assembly.columns = {"tenant_id": trace["tenant_id"], "run_id": trace["run_id"], "change": "none"}
        return
    run = assemble_run(trace["tenant_id"], parts, stored_run)
    if sdk_run:
        claimed_run = {name: value for name, value in sdk_run.items() if name != "body"}
        assembly.value = join_steps(sdk_run["body"], run["steps"])
        assembly.columns = {"change": "joined", "trace_id": trace["run_id"], "sdk_run": claimed_run}
    else:
        assembly.value, assembly.columns = run, {"change": _classify_change(run, stored_run)}


def _apply_run_stage(stage: Stage, assembly: _Assembly) -> None:
    if assembly.value is not None:
        assembly.value = stage(assembly.value)


def _create_stage(update_assembly: Callable[[_Assembly], None]) -> Stage:
    """An unexpected error rejects only its own trace."""

    def apply_update(assembly: _Assembly) -> _Assembly:
        try:
            update_assembly(assembly)
        except ValidationError:
            raise
        except Exception as error:
            log.exception("trace %s could not be assembled", assembly.trace["run_id"])
            raise ApiException(
                422, ErrorCode.INVALID_REQUEST, f"assembling failed with {type(error).__name__}"
            ) from error
        return assembly

    return apply_update


def _build_trace_row(assembly: _Assembly) -> Row:
    trace = assembly.trace
    row: Row = assembly.value or Row((), {}, b"{}")
    row.columns |= assembly.columns
    row.columns |= {"home": trace["home"], "lease": trace["lease"], "digests": trace["digests"]}
    row.key = (trace["tenant_id"], trace["run_id"])  # Lock rows in the same order as span staging.
    return row


def _classify_change(run: dict[str, Any], stored_run: dict[str, Any] | None) -> str:
    if not stored_run:
        return "new"
    has_new_steps = len(run["steps"]) > len(stored_run["steps"])
    return "extended" if has_new_steps or _count_payloads(run) > _count_payloads(stored_run) else "none"


def _count_payloads(run: dict[str, Any]) -> int:
    """Late log events add payloads to existing steps."""
    return sum(("input_payload" in step) + ("output_payload" in step) for step in run["steps"])


def _get_start_time(trace: ClaimedTrace) -> int:
    return next((span["start"] for part in trace["parts"] for span in part["spans"]), 0)


_UPDATES: list[Callable[[_Assembly], None]] = [
    _assemble_trace,
    *(partial(_apply_run_stage, stage) for stage in RUN_STAGES),
]
TRACES = pipeline.RecordType(
    "traces", operations.STORE_TRACES, [_Assembly, *map(_create_stage, _UPDATES), _build_trace_row]
)


def _store_traces(db: Database, traces: list[ClaimedTrace]) -> None:
    for rejection in pipeline.store_records(db, None, traces, TRACES).rejected:
        trace, reason = traces[rejection.index], rejection.reason
        log.warning("trace %s was marked as failed: %s", trace["run_id"], reason)
        db.execute(
            operations.MARK_TRACE_FAILED,
            {"home": trace["home"], "run_id": trace["run_id"], "lease": trace["lease"], "error": reason},
        )


def process_batch(db: Database) -> int:
    claimed = db.execute(operations.CLAIM_TRACES, {})
    traces = sorted(claimed["items"], key=_get_start_time)
    _store_traces(db, [trace for trace in traces if not has_archived_run(trace)])
    # One at a time, because the claim's size limit did not count their runs.
    for trace in resolve_traces(db, [trace for trace in traces if has_archived_run(trace)]):
        _store_traces(db, [trace])
    return claimed["remaining"]
