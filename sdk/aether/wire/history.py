"""Stored runs: history pages, their totals, and one run in full."""

from copy import deepcopy
from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from aether.wire.assessment import Assessment, Severity, Verdict
from aether.wire.response import Number, ResponseModel, Timestamp
from aether.wire.run import MeasureStatuses, Run, Status
from aether.wire.stored_decisions import StoredDecision

_REQUIRED_FIELDS = ("tenant_id", "workflow_id", "run_id", "started_at")


def _remove_field(document: Any, location: tuple[int | str, ...]) -> bool:
    """Remove the innermost object key on the path `location`. Returns whether there was one."""
    if not location or not isinstance(document, dict | list):
        return False
    try:
        child = document[location[0]]  # type: ignore[index]
    except LookupError, TypeError:
        return False
    if _remove_field(child, location[1:]):
        return True
    if isinstance(document, dict):
        del document[location[0]]
        return True
    return False


def parse_stored_run(document: Any) -> Run:
    """Validate a run that may predate the current constraints, omitting the fields that now fail."""
    while True:
        try:
            return Run.model_validate(document)
        except ValidationError as error:
            if not isinstance(document, dict):
                raise
            document = deepcopy(document)
            locations = [problem["loc"] for problem in error.errors()]
            optional_locations = [
                location for location in locations if location and location[0] not in _REQUIRED_FIELDS
            ]
            if not [location for location in optional_locations if _remove_field(document, location)]:
                return _construct_run(document)


def _construct_run(document: dict[str, Any]) -> Run:
    """The fallback when a required field or the whole run fails: only the required fields, unvalidated."""
    fields = {name: document[name] for name in _REQUIRED_FIELDS}
    fields["started_at"] = datetime.fromisoformat(fields["started_at"])
    return Run.model_construct(**fields)


class Snippet(ResponseModel):
    text: str = Field(description="Plain text around the matches.")
    matches: list[tuple[int, int]] = Field(
        description="Each match's start and exclusive end, in code points."
    )


class RunSummary(ResponseModel):
    run_id: str
    attempt_id: str | None = Field(None, description="Names this attempt wherever a route takes a `run_id`.")
    started_at: Timestamp
    environment: str
    status: Status
    agent_name: str | None
    workflow_version: str | None
    session_id: str | None
    user_id: str | None
    tags: list[str]
    step_count: int
    latency_ms: Number | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: Number | None
    incomplete: bool
    simulated: bool
    assessed: bool
    risk_score: Number | None
    severity: Severity | None
    signal_kinds: list[str]
    guardrail_verdict: Verdict | None
    guardrail_stopped: bool | None = Field(description="Whether its worst violation was stopped, if any.")
    input_preview: str | None = Field(None, description="The start of the opening message.")
    output_preview: str | None = Field(None, description="The start of the answer.")
    snippet: Snippet | None = Field(None, description="Where `text` or `q` matched the run's content.")
    scores: dict[str, Number | str] = Field(default_factory=dict, description="Its value of each score.")


class RunWithText(RunSummary):
    input: str | None = Field(description="The opening message, in full.")
    output: str | None = Field(description="The last answer, in full.")


class AdjacentRuns(ResponseModel):
    """Attempt ids in a list of runs, which is newest first. null marks an end of the list."""

    previous: str | None
    next: str | None


class HistoryTotals(ResponseModel):
    runs: int
    capped: bool = Field(description="More than 10,000 runs match; the totals cover the newest.")
    successes: int
    flagged: int
    violating: int
    stopped: int = Field(description="The violating runs that were stopped.")
    median_latency_ms: Number | None
    p95_latency_ms: Number | None
    cost_usd: Number | None = Field(description="The cost of the priced calls, as in `usage`.")
    priced_runs: int = Field(description="The runs whose whole cost is known.")
    unpriced_calls: int


class ModelUsage(ResponseModel):
    model: str
    calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cost_usd: Number


class RunMeasures(ResponseModel):
    step_count: int
    latency_ms: Number | None
    payload_bytes: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: Number | None
    step_costs: list[Number | None] | None
    step_latencies_ms: list[Number | None]
    model_usage: list[ModelUsage]
    status: MeasureStatuses = Field(description="The provenance of the latency, token and cost totals.")


class Attempt(ResponseModel):
    attempt_id: str
    started_at: Timestamp
    status: Status
    guardrail_verdict: Verdict | None
    guardrail_stopped: bool | None = Field(description="Whether its worst violation was stopped, if any.")


class RunDetail(ResponseModel):
    run: Annotated[Run, BeforeValidator(parse_stored_run)]
    attempt_id: str | None = Field(None, description="Names this attempt wherever a route takes a `run_id`.")
    attempts: list[Attempt] = Field(
        default_factory=list, description="All of the run's attempts, oldest first."
    )
    assessment: Assessment
    decisions: list[StoredDecision]
    scores: dict[str, Number | str]
    score_comments: dict[str, str] = Field(default_factory=dict, description="By score name.")
    measures: RunMeasures
