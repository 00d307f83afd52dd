"""The assessment of a run, and the result of ingesting a batch."""

from typing import Annotated, Any

from pydantic import Field

from aether.wire.fields import CaseInsensitiveEnum
from aether.wire.response import ResponseModel, Timestamp

_OMIT_NULL = Field(exclude_if=lambda value: value is None)


class Severity(CaseInsensitiveEnum):
    INFO = "info"
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    CRITICAL = "critical"
    UNKNOWN = "unknown"  # only on a run that was not assessed


class Verdict(CaseInsensitiveEnum):
    PASS = "pass"
    WARN = "warn"
    BLOCK = "block"


def describe_outcome(stopped: bool | None) -> str | None:
    """The label for the field `stopped`, which is None when there is no violation."""
    if stopped is None:
        return None
    return "stopped" if stopped else "violated, not stopped"


class Signal(ResponseModel):
    kind: str
    severity: Severity
    score: float
    summary: str
    step_id: str | None = None
    subject: str | None = None
    source_step_id: str | None = Field(None, description="The step whose result an argument came from.")


class Explanation(ResponseModel):
    signal_kind: str
    current_state: Any = None
    baseline_state: Any = None
    graph_facts: list[str] = Field(default_factory=list)


class ViolationWaiver(ResponseModel):
    id: int
    reason: str
    expires_at: Timestamp


class Violation(ResponseModel):
    kind: str
    summary: str
    step_id: str | None = None
    rule: Annotated[str | None, _OMIT_NULL] = None
    value: Annotated[str | None, _OMIT_NULL] = None
    expected: Annotated[Any, _OMIT_NULL] = None
    """The rule's settings in the policy; a truncated string when they exceed 1,000 characters."""
    fact: Annotated[str | None, _OMIT_NULL] = None
    source: Annotated[str | None, _OMIT_NULL] = None
    """Whether the rule is in the `stored` or the `inline` policy."""
    policy_id: Annotated[str | None, _OMIT_NULL] = None
    policy_version: Annotated[int | None, _OMIT_NULL] = None
    mode: Annotated[str | None, _OMIT_NULL] = None
    verdict: Annotated[Verdict | None, _OMIT_NULL] = None
    stopped: Annotated[bool | None, _OMIT_NULL] = None
    waived: Annotated[bool | None, _OMIT_NULL] = None
    waiver: Annotated[ViolationWaiver | None, _OMIT_NULL] = None


class GuardrailResult(ResponseModel):
    policy_id: str | None = None
    policy_version: int | None = None
    mode: str
    verdict: Verdict
    stopped: Annotated[bool | None, _OMIT_NULL] = None
    """Whether the worst violation was stopped before it ran; None if there is no violation."""
    violations: list[Violation] = Field(default_factory=list)
    graph_explanations: list[Explanation] = Field(default_factory=list)


class Assessment(ResponseModel):
    """When `assessed` is false, `reason` says why, and there is no score and no verdict."""

    tenant_id: Annotated[str | None, _OMIT_NULL] = None
    workflow_id: Annotated[str | None, _OMIT_NULL] = None
    run_id: str | None = None
    assessed: bool = False
    reason: str | None = None
    risk_score: float | None = None
    severity: Severity = Severity.UNKNOWN
    baseline_run_count: int = 0
    lag: int = 0
    """The number of runs that arrived earlier and were not yet in the baseline."""
    signals: list[Signal] = Field(default_factory=list)
    graph_explanations: list[Explanation] = Field(default_factory=list)
    guardrail_result: GuardrailResult | None = None
    """None when the workflow has no policy."""
    dashboard_url: str | None = None


class Rejection(ResponseModel):
    id: str | None
    reason: str
    code: str | None = None
    """An `ErrorCode`; None from a server that predates error codes."""
    list: str = "runs"
    index: int
    """The index of the record in the batch's list `list`."""


class IngestResult(ResponseModel):
    accepted: int = 0
    duplicates: int = 0
    rejected: list[Rejection] = Field(default_factory=list)
    assessments: list[Assessment] | None = None
    """With `?assess=true`: one for each run that was not rejected."""
