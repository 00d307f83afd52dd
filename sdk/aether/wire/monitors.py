"""Monitors, their previews, and scores over time."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from aether.limits import MAX_NAME_LENGTH
from aether.wire.fields import Id, Name, describe_unknown_name
from aether.wire.policy import StrictModel
from aether.wire.response import Number, ResponseModel, Timestamp

SCORE_PREFIX = "score:"
MAX_WINDOW_SECONDS = 86_400
MAX_THRESHOLD = 1e12

RunMetric = Literal["error_rate", "tool_error_rate", "latency_p95_ms", "cost_usd", "run_count"]
MonitorOperator = Literal[">", "<"]
MonitorSeverity = Literal["low", "medium", "high", "critical"]
MonitorState = Literal["ok", "firing", "no_data", "paused"]


def is_rate_metric(metric: str, label: str | None) -> bool:
    """Whether a monitor's value is a fraction from 0 to 1."""
    return metric in ("error_rate", "tool_error_rate") or label is not None


def _validate_metric(metric: str) -> str:
    if metric not in get_args(RunMetric) and not (metric.startswith(SCORE_PREFIX) and metric != SCORE_PREFIX):
        raise ValueError(describe_unknown_name("metric", metric, [*get_args(RunMetric), "score:NAME"]))
    return metric


class MonitorDefinition(StrictModel):
    name: Id
    metric: Annotated[str, AfterValidator(_validate_metric)] = Field(
        max_length=len(SCORE_PREFIX) + MAX_NAME_LENGTH,
        description=f"{', '.join(get_args(RunMetric))} or score:NAME.",
    )
    operator: MonitorOperator
    threshold: float = Field(ge=-MAX_THRESHOLD, le=MAX_THRESHOLD, description="A rate is from 0 to 1.")
    window_seconds: int = Field(ge=60, le=MAX_WINDOW_SECONDS, multiple_of=60)
    min_count: int = Field(
        0, ge=0, le=10**9, description="A window with fewer runs, tool calls or scores does not fire."
    )
    severity: MonitorSeverity = "high"
    environment: Id | None = None
    version: Name | None = Field(None, min_length=1)
    model: Name | None = Field(None, min_length=1, description="Runs that used it; for spend, its calls.")
    tool: Id | None = Field(None, description="Only for `tool_error_rate`.")
    label: str | None = Field(
        None, min_length=1, max_length=200, description="For a score of labels: monitor this label's share."
    )
    paused: bool = False

    @model_validator(mode="after")
    def _validate_condition(self) -> Self:
        is_score = self.metric.startswith(SCORE_PREFIX)
        if self.tool is not None and self.metric != "tool_error_rate":
            raise ValueError("tool: applies only to the metric tool_error_rate")
        if self.label is not None and not is_score:
            raise ValueError("label: applies only to a metric score:NAME")
        if is_rate_metric(self.metric, self.label) and not 0 <= self.threshold <= 1:
            raise ValueError("threshold: a rate is a fraction from 0 to 1, such as 0.05 for 5%")
        if not is_score and self.threshold < 0:
            raise ValueError("threshold: must not be negative")
        if self.metric == "run_count" and self.operator == "<" and self.min_count:
            raise ValueError("min_count: must be 0 for run_count with <, which has to fire without runs")
        return self


class Monitor(ResponseModel):
    id: int
    name: str
    metric: str
    operator: MonitorOperator
    threshold: Number
    window_seconds: int
    min_count: int
    severity: MonitorSeverity
    environment: str | None
    version: str | None
    model: str | None
    tool: str | None
    label: str | None
    paused: bool
    created_at: Timestamp
    state: MonitorState = Field(description="`no_data`: the window has no value, or less than `min_count`.")
    evaluated_at: Timestamp | None
    value: Number | None
    sample_count: int | None = Field(description="The runs, tool calls or scores in the window.")
    alert_id: int | None = Field(description="Its alert, while it is firing.")

    def build_definition(self, **changes: object) -> MonitorDefinition:
        """Return the monitor's definition with `changes` applied."""
        fields = self.model_dump(include=set(MonitorDefinition.model_fields))
        return MonitorDefinition.model_validate(fields | changes)


class MonitorFiring(ResponseModel):
    fired_at: Timestamp
    resolved_at: Timestamp | None = Field(description="Null if it would still be firing.")


class MonitorPoint(ResponseModel):
    at: Timestamp
    value: Number


class MonitorPreview(ResponseModel):
    since: Timestamp
    until: Timestamp
    firings: list[MonitorFiring] = Field(description="Newest first.")
    points: list[MonitorPoint] = Field(description="The worst window of every two hours, or of every window.")


class ScorePoint(ResponseModel):
    period: Timestamp
    label: str | None = Field(description="Null for the scores that are numbers.")
    count: int
    mean: Number | None


class ScoreTimeline(ResponseModel):
    name: str
    points: list[ScorePoint]
