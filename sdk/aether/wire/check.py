"""The guardrail check that an agent requests before an action, and its result."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from aether.wire.assessment import GuardrailResult
from aether.wire.fields import Amount, Count, Id, Name, Time, normalize_id
from aether.wire.policy import Policy, StrictModel
from aether.wire.recorded_names import OptionalName, RecordedName
from aether.wire.response import ResponseModel
from aether.wire.run import Step

MAX_CALLS = 500
SourceName = Annotated[str, Field(pattern="^(input$|unreadable$|tool:|text:)"), AfterValidator(normalize_id)]


class Arguments(StrictModel):
    arguments: dict[str, Any] = Field(default_factory=dict)
    digest: Name = Field("", description="Digest of the arguments before the sender masked them.")


class ProposedCall(Arguments):
    action: Annotated[RecordedName, AfterValidator(normalize_id)]
    tool: OptionalName = Field(None, description="Defaults to the action.")
    function: OptionalName = Field(None, description="Defaults to the action.")
    decision_name: OptionalName = None
    decision_value: OptionalName = None
    step_id: OptionalName = None
    requested: Arguments | None = Field(
        None, description="The model's raw arguments, if `arguments` only converts them and adds defaults."
    )
    sources: dict[str, list[list[SourceName]]] | None = Field(
        None,
        description="By dotted argument path, the sources of each value in order: `input`, `tool:NAME` for a "
        "field of a result, or `text:NAME` for its prose. A value without an entry has an unknown source.",
    )
    counted: bool = Field(
        False,
        description="The check of the model's request has consumed this action's limits and approval. "
        "Ignored in a check of several calls.",
    )
    forced: bool = Field(
        False,
        description="The model had to call this, its only tool. It is structured output, which no rule "
        "applies to, unless a rule names it.",
    )


class CallTotals(StrictModel):
    """The totals of a run's completed calls to one action."""

    calls: Count = 0
    succeeded: bool = False
    sums: dict[str, Amount] = Field(default_factory=dict)


class Usage(StrictModel):
    """Steps with the same model, prompt and datasets, aggregated into one step."""

    step: Step
    count: int = Field(1, ge=1)


class Check(StrictModel):
    calls: list[ProposedCall] = Field(min_length=1, max_length=MAX_CALLS)
    run_id: Id | None = None
    run_started_at: Time | None = Field(
        None, description="The run's `started_at`, which identifies its attempt."
    )
    resumes_run_id: Id | None = None
    environment: Id = "default"
    user_id: Id | None = None
    session_id: Id | None = None
    step_count: Count = Field(0, description="The run's step count before these calls.")
    latency_ms: Amount = Field(0, description="The run's elapsed time, excluding waits for approval.")
    done: dict[Annotated[str, AfterValidator(normalize_id)], CallTotals] = Field(default_factory=dict)
    usage: list[Usage] = Field(default_factory=list, max_length=1_000)
    guardrail_policy: Policy | None = None
    observations_before_guardrails: Count | None = None
    max_observations: int | None = Field(None, ge=1, le=1_000_000)
    sliding_window_days: float | None = Field(None, gt=0, le=36_500)
    standalone: bool = Field(
        False, description="The run is one call without history, so budgets and limits per run are violated."
    )
    preview: bool = Field(False, description="Consume no limit or approval; each call will be checked again.")
    can_trace: bool = Field(
        False, description="If a rule needs `sources`, evaluate nothing and respond with `needs_sources`."
    )
    waiting_for: list[Count] = Field(
        default_factory=list, description="The approval request ids from the previous response."
    )
    wait_seconds: Amount | None = Field(
        None, description="How much longer the agent waits for an approval. Its request expires then."
    )
    give_up: bool = Field(
        False, description="Withdraw the pending approval requests, which denies the calls."
    )


class ApprovalState(ResponseModel):
    id: int
    action: str
    state: str
    expires_at: datetime


class CheckResult(GuardrailResult):
    """Truthy if the calls may run. While `pending` is true, the verdict is `block`."""

    check_id: str | None = None
    pending: bool = False
    approvals: list[ApprovalState] = Field(default_factory=list)
    stored_mode: str | None = None
    needs_sources: bool = False
    """Only for a check with `can_trace`, which must be repeated with the sources of its arguments."""
    assessed: bool = True
    """False if no response was received; `reason` then gives the cause."""
    reason: str | None = None

    @property
    def allowed(self) -> bool:
        return self.verdict != "block"

    def __bool__(self) -> bool:
        return self.allowed
