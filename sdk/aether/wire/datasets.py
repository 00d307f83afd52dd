"""Datasets, and the cases that they and experiments hold."""

from hashlib import sha256
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from aether.limits import MAX_STEPS
from aether.normalization.sharing.pooling import unpack_runs
from aether.wire.fields import Amount, Count, Id, Name, Time
from aether.wire.history import parse_stored_run
from aether.wire.policy import StrictModel
from aether.wire.response import Number, Page, ResponseModel, Timestamp
from aether.wire.run import Run, Status

MAX_CASES = 10_000
"""In one dataset or experiment."""
MAX_BATCH_CASES = 200
"""Cases or results in one request."""
MAX_CASE_RUNS = 200
MAX_CASE_BYTES = 3_000_000
"""The JSON of one case or result, with its recording."""
_DEFAULT_ID_LENGTH = 12


class Recording(StrictModel):
    """Consecutive runs, oldest first, with each message once. docs/datasets.md describes the format."""

    values: list[Any] = Field(default_factory=list)
    runs: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_CASE_RUNS)

    def expand_runs(self) -> list[Run]:
        return [parse_stored_run(run) for run in unpack_runs(self.values, self.runs)]


class ResultUsage(StrictModel):
    """Sums over runs."""

    step_count: int | None = Field(None, ge=0, le=MAX_CASE_RUNS * MAX_STEPS)
    latency_ms: Amount | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None


class CaseSource(ResultUsage):
    """The production runs that a case was copied from, and their outcome at that time."""

    run_ids: list[Id] = Field(min_length=1, max_length=MAX_CASE_RUNS, description="Oldest first.")
    user_ids: list[Id] = Field(default_factory=list, max_length=MAX_CASE_RUNS)
    session_id: Id | None = None
    started_at: Time
    status: Status = Status.SUCCESS
    output: Any = Field(None, description="The last run's output, or else its last answer.")
    scores: dict[Id, Number | str] = Field(default_factory=dict, description="The last run's scores.")
    error: str | None = None


class Case(StrictModel):
    case_id: Id | None = Field(None, description="Defaults to a digest of `input` and `turns`.")
    input: Any = None
    expected_output: Any = None
    turns: list[str] = Field(default_factory=list, description="Every user message, in order.")
    metadata: dict[str, Any] = Field(default_factory=dict)
    source: CaseSource | None = None
    recording: Recording | None = None

    def __getitem__(self, field_name: str) -> Any:
        """A scorer can read a case that was given as a dict in the same way."""
        return self.__dict__[field_name]

    def compute_case_id(self) -> str:
        """Return `case_id`, or else its default."""
        encoded = to_json([self.input, self.turns], inf_nan_mode="strings", fallback=str)
        return self.case_id or sha256(encoded).hexdigest()[:_DEFAULT_ID_LENGTH]

    def expand_runs(self) -> list[Run]:
        """Return the recorded runs, oldest first. The list is empty if the case has no recording."""
        return self.recording.expand_runs() if self.recording else []


class StoredCase(Case, ResponseModel):
    model_config = ResponseModel.model_config

    case_id: Id
    has_recording: bool = Field(False, description="Also true if the request omitted `recording`.")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, fields: Any) -> Any:
        return fields


class CasePage(Page[StoredCase]):
    total: int


class CaseBatch(StrictModel):
    cases: list[Case] = Field(max_length=MAX_BATCH_CASES)


class CaseChange(StrictModel):
    """A key that is absent keeps its value."""

    input: Any = None
    expected_output: Any = None
    turns: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)


class RunSelection(StrictModel):
    run_ids: Annotated[list[Id], Field(max_length=MAX_BATCH_CASES)] | None = Field(
        None, description="Without it, the runs that match the query's filters are added, newest first."
    )
    expected_output: Any = None
    expect_recorded_output: bool = Field(False, description="Each run's own output is its expected output.")
    include_session: bool = Field(True, description="A case includes the earlier runs of its run's session.")

    @model_validator(mode="after")
    def _check_expectation(self) -> Self:
        if self.expect_recorded_output and self.expected_output is not None:
            raise ValueError("expected_output and expect_recorded_output are mutually exclusive")
        return self


class SkippedCase(ResponseModel):
    case_id: str
    code: str
    reason: str


class CaseAddition(ResponseModel):
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    skipped: list[SkippedCase] = Field(default_factory=list)
    next: str | None = Field(None, description="The `cursor` that continues a search.")

    def merge_counts(self, other: CaseAddition) -> None:
        self.added += other.added
        self.updated += other.updated
        self.unchanged += other.unchanged
        self.skipped += other.skipped


class DatasetDefinition(StrictModel):
    name: Id
    description: Name | None = None


class DatasetSummary(ResponseModel):
    name: str
    description: str | None
    case_count: int
    created_at: Timestamp
    updated_at: Timestamp


class DatasetPage(Page[DatasetSummary]):
    total: int
