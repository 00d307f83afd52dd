"""LLM judges, the evaluators that apply them to production runs, and model-written explanations."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, StringConstraints, model_validator

from aether.limits import MAX_AMOUNT
from aether.wire.feedback import LABEL_SCORE, THUMBS_SCORE
from aether.wire.fields import Id
from aether.wire.policy import StrictModel
from aether.wire.response import Number, Page, ResponseModel, Timestamp
from aether.wire.run import Run

MAX_PROMPT_LENGTH = 8_000
MAX_LABELS = 20
MAX_DAILY_BUDGET_USD = 10_000
TRIAL_RUN_COUNT = 10

OutputType = Literal["boolean", "number", "label"]
EvaluationState = Literal["pending", "scored", "failed", "skipped"]
_Bound = Annotated[FiniteFloat, Field(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]


class EvaluatorDefinition(StrictModel):
    name: Id = Field(description="Also the name of its score.")
    prompt: Annotated[str, StringConstraints(strip_whitespace=True)] = Field(
        max_length=MAX_PROMPT_LENGTH, description="What to judge. The transcript is sent separately."
    )
    output_type: OutputType = "boolean"
    labels: list[Id] = Field(default_factory=list, max_length=MAX_LABELS, description="For a label.")
    min_value: _Bound = Field(0, description="For a number.")
    max_value: _Bound = 1
    sample_rate: float = Field(0.1, ge=0, le=1, description="The share of new runs that it scores.")
    environment: Id | None = Field(None, description="Defaults to all environments.")
    daily_budget_usd: float = Field(5, gt=0, le=MAX_DAILY_BUDGET_USD, description="For each UTC day.")
    paused: bool = False

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.name in (THUMBS_SCORE, LABEL_SCORE):
            raise ValueError(f"the name {self.name!r} is reserved for people's feedback")
        if not self.prompt:
            raise ValueError("the prompt is empty")
        if self.output_type != "label" and self.labels:
            raise ValueError("labels need the output type label")
        distinct_count = len({label.casefold() for label in self.labels})
        if self.output_type == "label" and not 2 <= distinct_count == len(self.labels):
            raise ValueError("a label judge needs at least two labels, all different")
        if self.min_value >= self.max_value:
            raise ValueError("the lowest value must be less than the highest")
        return self


class Agreement(ResponseModel):
    """The current judge's answers against one of people's scores, on the runs that have both."""

    feedback_name: str
    run_count: int
    agreed_count: int
    kappa: Number | None = Field(description="Cohen's kappa. null if both always gave one same answer.")


class Evaluator(ResponseModel):
    name: str
    prompt: str
    output_type: OutputType
    labels: list[str]
    min_value: Number
    max_value: Number
    sample_rate: Number
    environment: str | None
    daily_budget_usd: Number
    paused: bool
    updated_by: str
    updated_at: Timestamp
    spent_today_usd: Number = Field(description="Includes the maximum cost of calls in progress.")
    budget_exhausted: bool = Field(description="It skips runs until the next UTC day.")
    counts: dict[EvaluationState, int] = Field(description="Among its latest 10,000 sampled runs.")
    agreements: list[Agreement]

    def build_definition(self, **changes: Any) -> EvaluatorDefinition:
        return EvaluatorDefinition(**self.model_dump(include=set(EvaluatorDefinition.model_fields)) | changes)


class JudgeModel(ResponseModel):
    name: str
    is_priced: bool = Field(description="If false, budgets count its tokens at an assumed high price.")


class EvaluatorList(Page[Evaluator]):
    model: JudgeModel | None = Field(None, description="null if the function has no model endpoint.")


class Judgment(ResponseModel):
    value: bool | Number | str
    reason: str


class JudgmentRequest(StrictModel):
    run: Run
    expected_output: Any = None


class JudgedRun(ResponseModel):
    """Has a value and a reason, or an error."""

    run_id: str = Field(description="An attempt id.")
    value: bool | Number | str | None = None
    reason: str | None = None
    error: str | None = None
    feedback: dict[str, Number | str] = Field(default_factory=dict, description="People's scores.")


class Evaluation(JudgedRun):
    id: int
    state: EvaluationState
    attempt_count: int
    updated_at: Timestamp


class RetryResult(ResponseModel):
    queued: int


class AlertExplanation(ResponseModel):
    text: str = Field(description="Plain text that a model wrote. It may be wrong.")
    model: str
    run_ids: list[str] = Field(description="The alert's example runs that the model read.")
    before_run_ids: list[str] = Field(description="The earlier runs that it read for comparison.")
