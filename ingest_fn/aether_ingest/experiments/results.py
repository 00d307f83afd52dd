"""Adding results to an experiment."""

from collections.abc import Iterable
from typing import Any

from aether.wire.datasets import ResultUsage
from aether.wire.experiments import CaseResult, ResultAddition, ResultScore
from aether_ingest.database import Database, Operation
from aether_ingest.experiments import recordings
from aether_ingest.experiments.collections import NamedKey
from aether_ingest.extraction.metrics import compute_metrics
from aether_ingest.ingestion.rows import build_score_columns
from aether_ingest.operations import WorkflowKey


class _AdditionArguments(NamedKey):
    results: list[dict[str, Any]]


ADD_RESULTS = Operation[_AdditionArguments, ResultAddition]("add_results")


def _build_score_rows(scores: dict[str, ResultScore]) -> list[dict[str, Any]]:
    return [
        {"name": name, "reason": score.reason, "error": score.error}
        | ({} if score.value is None else build_score_columns(score.value))
        for name, score in scores.items()
    ]


def _encode_result(workflow: WorkflowKey, result: CaseResult) -> dict[str, Any]:
    records = recordings.list_recorded_runs(result.recording) if result.recording else result.runs
    runs, recording = recordings.record_runs(workflow, records) if records else ([], None)
    row = result.model_dump(include={"case_id", "trial", "status", "diverged_step_id"})
    metrics = [compute_metrics(run) for run in runs]
    for name in ResultUsage.model_fields:
        amounts = [columns[name] for columns in metrics if columns.get(name) is not None]
        given = getattr(result, name)
        row[name] = sum(amounts) if given is None and amounts else given
    fields = {"output": result.output, "error": result.error}
    fields |= {"score_rows": [_build_score_rows(result.scores), _build_score_rows(result.recorded_scores)]}
    masked = recordings.mask_fields(fields)
    row["error"], (row["scores"], row["recorded_scores"]) = masked["error"], masked["score_rows"]
    return row | recordings.encode_json_columns({"output": masked["output"], "recording": recording})


def store_results(db: Database, key: NamedKey, results: Iterable[CaseResult]) -> ResultAddition:
    """Add or replace `results`. An invalid one is skipped."""
    workflow: WorkflowKey = {"tenant_id": key["tenant_id"], "workflow_id": key["workflow_id"]}
    rows, skipped = [], []
    for result in results:
        try:
            rows.append(_encode_result(workflow, result))
        except recordings.CONTENT_ERRORS as error:
            skipped.append(recordings.describe_skipped_case(result.case_id, error))
    addition = db.execute(ADD_RESULTS, {**key, "results": rows})
    addition.skipped += skipped
    return addition
