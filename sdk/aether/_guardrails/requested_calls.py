"""The tool calls that a model client has returned to the application, and whose results are outstanding.

Their check consumed their limits and approvals, so an `aether.tool` that executes one must not do so again.
"""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from aether._runtime import runtime
from aether._serialization.serializer import snapshot_value
from aether._tracing.run import Run
from aether._tracing.tool_registry import find_binder
from aether.normalization.arguments import matches_requested_arguments
from aether.normalization.model_apis.base import ToolCall

standalone_run_variable: ContextVar[Run | None] = ContextVar("aether_standalone_run", default=None)
"""The run of this context's latest model call outside a run. It ends before its tool calls execute."""


@dataclass
class PassedCheck:
    check_id: str | None
    workflows: list[tuple[str | None, str]]
    """The tenant id and workflow id of each policy that counted the call."""
    arguments: Any
    """A copy of the checked arguments."""
    is_forced: bool
    """Whether the call may have passed as structured output, without its rules being evaluated."""

    def covers(self, arguments: Mapping[str, Any]) -> bool:
        """Whether a check of `arguments` would only repeat this one."""
        return not self.is_forced and bool(snapshot_value(dict(arguments)) == self.arguments)


@dataclass(eq=False)
class RequestedCall:
    call: ToolCall
    parent_step_id: str | None
    step_index: int
    """The run's step count when the application received the call."""
    received_at: float
    check: PassedCheck | None
    is_unchecked: bool
    _executions: list[object] = field(default_factory=list)

    def claim(self) -> bool:
        """Return True to the first caller only, in any thread."""
        self._executions.append(execution := object())
        return self._executions[0] is execution


def get_requested_calls(run: Run) -> list[RequestedCall]:
    """Return the run's mutable list, oldest first."""
    calls: list[RequestedCall] = runtime.requested_calls.setdefault(run, [])
    return calls


def apply_tool_defaults(call: ToolCall) -> Mapping[str, Any]:
    """Return the arguments of `call`, with the defaults of any `aether.tool` of that name."""
    if bind_arguments := find_binder(call.name):
        with suppress(TypeError):  # The dispatcher adds or converts arguments.
            return {**bind_arguments((), call.arguments), **call.arguments}
    return call.arguments


def claim_passed_check(run: Run | None, action: str, arguments: Mapping[str, Any]) -> PassedCheck | None:
    """Return the check of the requested call that is about to execute. Each is returned once."""
    run = run or standalone_run_variable.get()
    requested_calls: list[RequestedCall] = runtime.requested_calls.get(run, []) if run else []
    if not requested_calls:
        return None
    actual = snapshot_value(dict(arguments))
    # A tool can take the model's arguments as one object.
    forms = [actual, *(value for value in actual.values() if isinstance(value, dict))]
    matches = [
        (requested, requested.check)
        for requested in requested_calls.copy()
        if requested.check
        and requested.call.name == action
        and any(matches_requested_arguments(form, requested.check.arguments) for form in forms)
    ]
    matches.sort(key=lambda match: -len(match[1].arguments))
    return next((check for requested, check in matches if requested.claim()), None)
