"""The exceptions that prevent an action from executing."""

from typing import Self

lazy from aether.wire.assessment import Assessment, GuardrailResult, Violation

_MAX_VIOLATIONS_IN_MESSAGE = 5


class WorkflowGuardrailStop(RuntimeError):
    """A policy in `block` mode rejected an action or a finished run, or an action could not be checked."""

    def __init__(self, message: str, result: GuardrailResult | None = None) -> None:
        super().__init__(message)
        self.result = result
        """None if the check got no response."""
        self.assessment: Assessment | None = None
        """Set if the policy rejected a finished run."""

    @property
    def violations(self) -> list[Violation]:
        return self.result.violations if self.result is not None else []

    @classmethod
    def from_result(cls, prefix: str, result: GuardrailResult | None) -> Self:
        """Create a stop whose message is `prefix` followed by the summaries of the blocking violations."""
        summaries = [
            violation.summary
            for violation in (result.violations if result is not None else [])
            if getattr(violation, "verdict", "block") == "block"
        ]
        return cls(f"{prefix}: {'; '.join(summaries[:_MAX_VIOLATIONS_IN_MESSAGE])}", result)

    @classmethod
    def from_assessment(cls, assessment: Assessment) -> Self:
        stop = cls.from_result(f"run {assessment.run_id} violated its policy", assessment.guardrail_result)
        stop.assessment = assessment
        return stop


class ApprovalPending(WorkflowGuardrailStop):
    """A tool with `wait=False` needs an approval. After the approval, call it with the same arguments."""


class ReplayError(RuntimeError):
    """A replay cannot start, or a tool was called in a process that a replay's handler started."""


class NotRecorded(ReplayError):
    """A replay's handler needs a value that the recording does not contain."""
