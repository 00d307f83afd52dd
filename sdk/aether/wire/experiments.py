"""Experiments, and the result of each of their cases."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from aether.wire.comparison import GateOptions
from aether.wire.datasets import (
    MAX_BATCH_CASES,
    MAX_CASE_RUNS,
    DatasetDefinition,
    Recording,
    ResultUsage,
    SkippedCase,
    StoredCase,
)
from aether.wire.fields import Id, Name, Time
from aether.wire.policy import StrictModel
from aether.wire.response import Number, Page, ResponseModel, Timestamp
from aether.wire.run import Comment, ScoreValue

MAX_TRIALS = 100
MAX_RESULT_SCORES = 50

ResultStatus = Literal["success", "failed", "diverged", "stopped", "timeout"]
"""`diverged`: a tool call was not in the recording. `stopped`: replay could not contain a call."""
ChangeKind = Literal["regressed", "improved", "changed", "unchanged", "unpaired", "pending"]


class ExperimentDefinition(StrictModel):
    name: Id
    dataset: Id | None = Field(None, description="Its cases are copied. Without it, add cases afterwards.")
    baseline: Id | None = Field(None, description="An experiment. Defaults to the cases' recorded runs.")
    trials: int = Field(1, ge=1, le=MAX_TRIALS)
    metadata: dict[str, Any] = Field(default_factory=dict)
    gate_options: GateOptions = Field(default_factory=GateOptions, description="Defaults for its comparison.")


class Experiment(ResponseModel):
    name: str
    dataset: str | None
    baseline: str | None
    trials: int
    metadata: dict[str, Any]
    gate_options: dict[str, Any]
    created_by: str | None
    created_at: Timestamp
    case_count: int
    result_count: int = Field(description="It is complete at `case_count` times `trials`.")
    status_counts: dict[ResultStatus, int]
    cost_usd: Number | None

    @property
    def is_complete(self) -> bool:
        return 0 < self.case_count * self.trials <= self.result_count


class ExperimentPage(Page[Experiment]):
    total: int


class ResultScore(StrictModel):
    """A scorer's value, or its error."""

    value: ScoreValue | None = None
    reason: Comment = None
    error: Comment = None

    @model_validator(mode="after")
    def _require_value_or_error(self) -> Self:
        if (self.value is None) == (self.error is None):
            raise ValueError("a score needs either a value or an error")
        return self


_Scores = Annotated[dict[Id, ResultScore], Field(max_length=MAX_RESULT_SCORES)]


class CaseResult(ResultUsage):
    """One trial of one case. Sending it again replaces it. Its usage defaults to the sums over its runs."""

    case_id: Id
    trial: int = Field(0, ge=0, lt=MAX_TRIALS)
    status: ResultStatus = "success"
    output: Any = None
    error: Comment = None
    diverged_step_id: Id | None = None
    scores: _Scores = Field(default_factory=dict)
    recorded_scores: _Scores = Field(
        default_factory=dict, description="The same scorers' verdicts on the case's `source.output`."
    )
    runs: list[dict[str, Any]] = Field(
        default_factory=list, max_length=MAX_CASE_RUNS, description="Runs as /api/ingest accepts them."
    )
    recording: Recording | None = Field(None, description="An alternative to `runs`.")


class ResultBatch(StrictModel):
    results: list[CaseResult] = Field(max_length=MAX_BATCH_CASES)


class ResultAddition(ResponseModel):
    stored: int
    skipped: list[SkippedCase] = Field(default_factory=list)


class StoredResult(ResponseModel):
    case_id: str
    trial: int
    status: ResultStatus
    output: Any = None
    error: str | None = None
    diverged_step_id: str | None = None
    scores: dict[str, ResultScore]
    step_count: int | None = None
    latency_ms: Number | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: Number | None = None
    recording: Recording | None = Field(None, description="Only in the detail of one case.")


class ScoreChange(ResponseModel):
    """Means over trials, or the most frequent labels."""

    name: str
    baseline: Number | str | None
    candidate: Number | str | None
    direction: int = Field(0, description="1 if the candidate is better, -1 if it is worse, else 0.")
    error_count: int = 0


class CaseComparison(ResponseModel):
    case_id: str
    outcome: ChangeKind
    input_preview: str
    statuses: list[ResultStatus]
    baseline_statuses: list[ResultStatus]
    scores: list[ScoreChange]


class CaseComparisonPage(Page[CaseComparison]):
    total: int
    outcome_counts: dict[ChangeKind, int]


class CaseDetail(ResponseModel):
    case: StoredCase
    results: list[StoredResult]
    baseline_results: list[StoredResult]
    is_case_changed: bool = Field(description="The baseline experiment ran another version of the case.")


class ExportedCollection(StrictModel):
    """A record of an export that belongs to the dataset or experiment `name`."""

    tenant_id: Id
    workflow_id: Id
    name: Id


class ExportedDataset(ExportedCollection, DatasetDefinition):
    pass


class ExportedExperiment(ExportedCollection, ExperimentDefinition):
    created_by: Name | None = None
    created_at: Time


class ExportedCase(ExportedCollection):
    case: StoredCase


class ExportedResult(ExportedCollection):
    result: CaseResult
    recorded_scores: _Scores | None = None
