"""The input and the result of executing one case."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

type CaseStatus = Literal["completed", "diverged", "stopped", "failed", "timed_out"]


class ReplayCase(NamedTuple):
    case_id: str
    input: Any
    recording: Sequence[Mapping[str, Any]] = ()
    """The bodies of the recorded runs, oldest first."""
    turns: Sequence[str] = ()
    """The text of every user message, in order. Defaults to those of the recording."""


class CaseOutcome(NamedTuple):
    index: int  # type: ignore[assignment]
    """The case's index in the executed sequence."""
    case_id: str
    status: CaseStatus
    output: Any
    error: str | None
    step_id: str | None
    """The step of `run` at which the case diverged or was stopped."""
    step_number: int | None
    """The position of that step, from 1."""
    run: dict[str, Any]
    """What the task recorded, as a `wire.run.Run` without `tenant_id` and `workflow_id`."""
