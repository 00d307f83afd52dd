"""A finished run and its steps."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, StrictBool, model_validator
from pydantic_core import from_json, to_json

from aether.json_text import sanitize_json
from aether.limits import MAX_COMMENT_LENGTH, MAX_STEPS, MAX_TRACE_IDS
from aether.masking import TRUNCATED
from aether.wire.fields import Amount, CaseInsensitiveEnum, Count, Id, ListOf, MapOf, Record, Time
from aether.wire.policy import Policy
from aether.wire.recorded_names import INVALID, Label, OptionalName, RecordedName


class StepKind(CaseInsensitiveEnum):
    LLM = "llm"
    TOOL = "tool"
    RETRIEVAL = "retrieval"
    HANDOFF = "handoff"
    GUARDRAIL = "guardrail"
    SYSTEM = "system"
    OTHER = "other"


class Status(CaseInsensitiveEnum):
    SUCCESS = "success"
    WARNING = "warning"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PAUSED = "paused"
    BLOCKED = "blocked"


class MeasureStatus(CaseInsensitiveEnum):
    """The source of a measurement. An `unavailable` one is stored as unknown, whatever its value."""

    MEASURED = "measured"
    REPORTED = "reported"
    ESTIMATED = "estimated"
    UNAVAILABLE = "unavailable"
    SYNTHETIC = "synthetic"


def _parse_arguments(arguments: Any) -> Any:
    """Model APIs return a call's arguments as a JSON string, which may be malformed or not an object."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(sanitize_json(arguments.strip().encode()) or b"{}")
    return arguments if arguments is None or isinstance(arguments, dict) else {INVALID: arguments}


def _coerce_to_string(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else to_json(value).decode()


def _convert_comment(value: Any) -> str | None:
    """A model often writes the comment, so an over-long one is truncated rather than rejected."""
    comment: str | None = _coerce_to_string(value)
    if comment and len(comment) > MAX_COMMENT_LENGTH:
        return comment[: MAX_COMMENT_LENGTH - len(TRUNCATED)] + TRUNCATED
    return comment or None


Comment = Annotated[str | None, BeforeValidator(_convert_comment)]
ScoreValue = StrictBool | Annotated[FiniteFloat, Field(strict=True, ge=-1e15, le=1e15)] | Label
MeasureStatuses = dict[Literal["latency", "tokens", "cost"], MeasureStatus]


class FunctionCall(Record):
    function_name: RecordedName
    arguments: Annotated[MapOf[Any], BeforeValidator(_parse_arguments)] = Field(default_factory=dict)


class Dataset(Record):
    name: RecordedName
    version: OptionalName = None
    schema_hash: OptionalName = None


class Activity(Record):
    """The fields that a run and a step share."""

    status: Status = Status.SUCCESS
    finished_at: Time | None = None
    latency_ms: Amount | None = Field(None, description="Defaults to finished_at minus started_at.")
    input_payload: Any = None
    output_payload: Any = None
    datasets: ListOf[Dataset] = Field(default_factory=list)
    error: Annotated[str | None, BeforeValidator(_coerce_to_string)] = None
    tags: ListOf[Label] = Field(default_factory=list)
    metadata: MapOf[Any] = Field(default_factory=dict)
    measure_status: MeasureStatuses = Field(default_factory=dict)


class Step(Activity):
    name: RecordedName
    step_id: OptionalName = Field(None, description="Defaults to s1, s2, ... by position.")
    parent_step_id: OptionalName = None
    kind: StepKind = StepKind.OTHER
    started_at: Time | None = None
    model: OptionalName = Field(None, description="The model that answered.")
    requested_model: OptionalName = Field(None, description="The name in the request, if it can differ.")
    service_tier: OptionalName = Field(None, description="As the provider names it, such as flex or batch.")
    provider: OptionalName = None
    prompt_name: OptionalName = None
    prompt_version: OptionalName = None
    prompt_text: str | None = None
    tool_name: OptionalName = None
    tool_type: Literal["query", "side_effect"] | None = None
    decision_name: OptionalName = None
    decision_value: Annotated[OptionalName, BeforeValidator(_coerce_to_string)] = None
    selected_action: OptionalName = None
    candidate_actions: ListOf[RecordedName] = Field(default_factory=list)
    function_calls: ListOf[FunctionCall] = Field(default_factory=list)
    input_tokens: Count | None = Field(None, description="Includes cached tokens.")
    output_tokens: Count | None = Field(None, description="Includes reasoning tokens.")
    cached_input_tokens: Count | None = None
    cache_write_tokens: Count | None = Field(None, description="Includes one-hour cache writes.")
    cache_write_1h_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    input_audio_tokens: Count | None = None
    output_audio_tokens: Count | None = None
    cost_usd: Amount | None = Field(None, description="Defaults to the model's price for these tokens.")
    finish_reason: OptionalName = Field(None, description="Why the model stopped, in the provider's terms.")
    time_to_first_token_ms: Amount | None = None
    event_id: OptionalName = Field(None, description="Shared with the service that the tool called.")
    check_id: OptionalName = Field(None, description="The check made before this step ran.")
    unchecked: bool = Field(False, description="The tool ran without a check, and is evaluated afterwards.")


class Run(Activity):
    tenant_id: Id
    workflow_id: Id
    run_id: Id
    started_at: Time
    agent_name: OptionalName = None
    environment: Id = "default"
    workflow_version: OptionalName = None
    session_id: Id | None = None
    user_id: Id | None = None
    steps: ListOf[Step] = Field(default_factory=list, max_length=MAX_STEPS)
    scores: dict[Id, ScoreValue] = Field(default_factory=dict)
    score_comments: dict[Id, Comment] = Field(default_factory=dict, description="By the name of a score.")
    checked_started_at: Time | None = Field(
        None, exclude=True, description="The run_started_at of its checks, if started_at has changed since."
    )
    incomplete: bool = Field(False, description="Some of the run's steps never arrived.")
    simulated: bool = Field(False, description="Demo traffic.")
    standalone: bool = Field(False, description="One instrumented call that was made outside any run.")
    trace_ids: ListOf[Id] = Field(
        default_factory=list, max_length=MAX_TRACE_IDS, description="Spans of these traces join this run."
    )
    resumes_run_id: Id | None = Field(None, description="The paused run that this one continues.")
    guardrail_policy: Policy | None = Field(None, description="Evaluated in addition to the stored policy.")
    observations_before_guardrails: int | None = Field(None, ge=0, le=1_000_000)
    max_observations: int | None = Field(None, ge=1, le=1_000_000)
    sliding_window_days: float | None = Field(None, gt=0, le=36_500)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and value != ""}

    @model_validator(mode="after")
    def _check_extra_fields_and_assign_step_ids(self) -> Self:
        for name in self.model_extra or ():
            if name.lower().startswith("guardrail"):
                raise ValueError(f"{name}: unknown field; an inline policy goes in guardrail_policy")
        for step_number, step in enumerate(self.steps, 1):
            if step.step_id is None:
                step.step_id = f"s{step_number}"
        return self


class RunReference(Record):
    tenant_id: Id
    workflow_id: Id
    run_id: Id


class Score(RunReference):
    """A number or label for a run. It may arrive before the run; a later value replaces an earlier one."""

    name: Id
    value: ScoreValue
    scored_at: Time | None = None
    run_started_at: Time | None = Field(None, description="Selects an attempt. Defaults to the latest.")
    comment: Comment = None


class OpenRun(RunReference):
    """A long-running run. It is listed as open until the finished run arrives."""

    started_at: Time
    environment: Id = "default"
    step_count: Count = 0
    last_step: OptionalName = None


class DropReport(Record):
    """A count of records that an SDK could not deliver. Idempotent by `loss_id`."""

    loss_id: Id
    tenant_id: Id
    workflow_id: Id
    reason: Id
    count: Count
