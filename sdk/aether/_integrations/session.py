"""State that the framework integrations share: an invocation's run, its checks and its guardrail stop."""

import asyncio
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

from aether._guardrails import policy_cache
from aether._guardrails.check_flow import CheckFlow, run_check_flow
from aether._guardrails.check_request import APPROVAL_TIMEOUT_SECONDS, ActionCall
from aether._guardrails.enforcement import (
    build_step_fields,
    check_model_turn,
    check_tool_call,
)
from aether._guardrails.policy_scope import PolicyScope, resolve_policy_scopes
from aether._guardrails.requested_calls import get_requested_calls, standalone_run_variable
from aether._guardrails.run_state import get_guardrail_state
from aether._guardrails.tool_identity import identify_tool
from aether._integrations import registry
from aether._integrations.instrumented_run import DEFAULT_WORKFLOW_ID, create_instrumented_run
from aether._logging import log_internal_error
from aether._runtime import runtime
from aether._tracing import context, finalization
from aether._tracing.api import create_run
from aether._tracing.origin import list_governing_runs
from aether._tracing.replay_state import get_case_playback, is_contained
from aether._tracing.run import Run, current_run, get_latest_run
from aether._tracing.scope import Scope
from aether._tracing.step import Step
from aether.exceptions import ApprovalPending, WorkflowGuardrailStop
from aether.wire.check import CheckResult
from aether.wire.run import Run as WireRun

_RUN_OPTIONS = (*WireRun.model_fields, "open_browser")


@contextmanager
def bind_context_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def suppress_internal_errors() -> Iterator[None]:
    """Log an error from reading a framework's objects, so that it does not reach the application."""
    try:
        yield
    except Exception as error:
        log_internal_error(error)


def build_action_call(name: str, arguments: Mapping[str, Any], function: object = None) -> ActionCall:
    """Build the call to check. An `aether.tool` is checked under its own name, not the framework's."""
    if declaration := getattr(function, "__aether_tool__", None):
        name = declaration.name or name
    if isinstance(function, partial):
        with suppress(TypeError):  # The framework supplies other arguments, such as its context.
            arguments = identify_tool(function).bind_arguments((), dict(arguments))
        arguments = function.keywords | dict(arguments)
    return ActionCall(name, arguments, bool(declaration and declaration.is_query))


def is_aether_tool(function: object) -> bool:
    """An `aether.tool` function performs its own check and records its own step."""
    return hasattr(function, "__aether_tool__")


def _list_outer_scopes(run: Run) -> list[PolicyScope]:
    """Return the policies, other than that of `run`, of code that has no open run.

    Those are the policies of the runs that it outlived or, if no workflow was named, of any run it may serve.
    """
    if outer_runs := list_governing_runs() or tuple(filter(None, [get_latest_run()])):
        scopes = [PolicyScope.from_run(outer_run) for outer_run in outer_runs]
    else:
        scopes = resolve_policy_scopes(None, None) if run.workflow_id == DEFAULT_WORKFLOW_ID else []
    return [scope for scope in scopes if scope[:3] != PolicyScope.from_run(run)[:3]]


class IntegrationSession:
    """One invocation of a framework within a run.

    Frameworks catch and retry exceptions, so the first guardrail stop is stored in `stop_error` and raised
    again before each later node, model call or tool.
    """

    def __init__(self, run: Run, wait: float = APPROVAL_TIMEOUT_SECONDS, owns_run: bool = False) -> None:
        self.run, self.wait, self._owns_run = run, wait, owns_run
        self._is_instrumented = False
        self._outer_scopes: list[PolicyScope] = []
        """The other policies that apply to a run that `instrument` opened."""
        self.scope = run if owns_run else context.get_current_scope()
        self.stop_error: WorkflowGuardrailStop | None = None
        self._is_paused = False
        self._approved_calls: list[tuple[ActionCall, int]] = []
        """Each approved call of an uninstrumented action, with the run's step count at approval."""

    @classmethod
    def from_options(cls, options: dict[str, Any], **defaults: Any) -> Self:
        """Pop Aether's options and open a run, or join the current run if `workflow_id` is absent."""
        fields = {name: options.pop(name) for name in _RUN_OPTIONS if name in options}
        wait = options.pop("wait", APPROVAL_TIMEOUT_SECONDS)
        if "workflow_id" in fields:
            registry.install_if_enabled()
            return cls(create_run(**defaults | fields), wait, owns_run=True)
        run = current_run()
        if run is None or fields:
            raise TypeError(
                "pass workflow_id to open a run, or omit all run fields to join the current aether.run"
            )
        registry.install_if_enabled()
        return cls._join_run(run, wait, defaults)

    @classmethod
    def from_instrumentation(cls, standalone: bool = False, **defaults: Any) -> Self | None:
        """Join the current run, or open one of the instrumented workflow. None if `instrument` is undone."""
        if runtime.instrumented_workflow is None:
            return None
        registry.install_if_enabled()
        if run := current_run():
            # The input of a run that the application opened is not that of its first invocation.
            defaults.pop("input_payload", None)
            session = cls._join_run(run, APPROVAL_TIMEOUT_SECONDS, defaults)
        elif run := create_instrumented_run(**defaults, standalone=standalone or None):
            session = cls(run, owns_run=True)
            session._outer_scopes = _list_outer_scopes(run)
            if standalone and (model_run := standalone_run_variable.get()):
                # The check of a model call outside a run may have counted this call.
                get_requested_calls(run).extend(get_requested_calls(model_run))
        else:
            return None
        session._is_instrumented = True
        return session

    @classmethod
    def _join_run(cls, run: Run, wait: float, defaults: dict[str, Any]) -> Self:
        if defaults.get("resumes_run_id") == run.run_id:  # paused and resumed within one run
            del defaults["resumes_run_id"]
            run.clear_pause()
        run.set(**{name: value for name, value in defaults.items() if run.get(name) is None})
        return cls(run, wait)

    def open_step(self, name: str, kind: str, parent_scope: Scope | None, **fields: Any) -> Step:
        parent = parent_scope if parent_scope is not None and parent_scope.run is self.run else self.scope
        step = self.run.open_step(name, kind, parent_step_id=getattr(parent, "step_id", None), **fields)
        step.outer_scope = parent
        return step

    def open_tool_step(self, call: ActionCall, parent_scope: Scope | None, is_proxy: bool = False) -> Step:
        """`is_proxy` means that the tool only forwards its call, for example to an MCP server."""
        step = self.open_step(call.action, "tool", parent_scope, **build_step_fields(call))
        if self._is_instrumented:
            get_guardrail_state(self.run).instrumented_actions[step.step_id] = call.action
        if is_proxy:
            get_guardrail_state(self.run).proxy_step_ids.add(step.step_id)
        return step

    def check_tool(self, step: Step, call: ActionCall) -> CheckFlow[None]:
        """Like `check_tool_call`, with this session's approval timeout and behaviour in an outage."""
        return check_tool_call(step, self._apply_failure_mode(call), self.wait, None, self._outer_scopes)

    def _apply_failure_mode(self, call: ActionCall) -> ActionCall:
        """Under `instrument`, as for a query, a mode that was never learned does not stop the call."""
        return call._replace(is_query=True) if self._is_instrumented else call

    def mark_paused(self) -> None:
        self._is_paused = True
        self.run.mark_status("paused")

    def record_stop(self, stop: WorkflowGuardrailStop) -> None:
        self.stop_error = self.stop_error or stop
        self.run.mark_status("paused" if isinstance(stop, ApprovalPending) else "blocked")

    def raise_if_stopped(self) -> None:
        if self.stop_error:
            raise self.stop_error

    def check_turn(
        self, calls: list[ActionCall], uninstrumented_actions: Container[str] = ()
    ) -> CheckFlow[CheckResult | None]:
        """Check a model's tool calls together. Returns the result if an approval is pending, else None.

        `uninstrumented_actions` may be executed by plain functions, which perform no check of their own.
        """
        self.raise_if_stopped()
        if playback := get_case_playback():
            playback.require_contained(
                [call.action for call in calls if call.action in uninstrumented_actions]
            )
        try:
            yield from self._consume_approvals({call.action for call in calls})
            result = yield from check_model_turn(
                self.run, list(map(self._apply_failure_mode, calls)), self.wait
            )
        except WorkflowGuardrailStop as stop:
            self.record_stop(stop)
            raise
        if result is None or result.pending:
            return result
        approved_actions = {
            approval.action for approval in result.approvals if approval.action in uninstrumented_actions
        }
        self._approved_calls += [
            (call, self.run.step_count) for call in calls if call.action in approved_actions
        ]
        return None

    def _consume_approvals(self, actions: set[str]) -> CheckFlow[None]:
        """Consume the approvals of plain functions, which perform no check and could otherwise reuse them."""
        due_approvals = [entry for entry in self._approved_calls if entry[0].action in actions]
        self._approved_calls = [entry for entry in self._approved_calls if entry[0].action not in actions]
        unchecked_calls = [
            call
            for call, step_count in due_approvals
            if all(step.get("selected_action") != call.action for step in self.run.get_steps(step_count))
        ]
        for call in unchecked_calls:
            step = self.open_step(call.action, "guardrail", None, **build_step_fields(call))
            yield from check_tool_call(step, call, wait=False)
            step.end()

    def end_session(self, error: BaseException | None, output: Any = None) -> None:
        """Close the run if this session opened it. Raises `stop_error`, even if the framework caught it."""
        if isinstance(error, Exception | None) and self.stop_error:
            error = self.stop_error
        if error is None and not self._is_paused:
            with suppress(WorkflowGuardrailStop):  # Already executed; the run's verdict reports it.
                run_check_flow(self._consume_approvals({call.action for call, _ in self._approved_calls}))
        if self._owns_run and not self.run.closed:
            # `instrument` stops tool calls, but does not withhold the result of a finished run.
            needs_verdict = isinstance(error, ApprovalPending | None) and (
                self._is_paused or not self._is_instrumented
            )
            if needs_verdict and (self._is_block_mode() or self.run.open_browser):
                # Wait for a paused run too, since its calls count toward the limits of the run that resumes
                # it.
                assessment = finalization.RunFinalizer(
                    self.run, {"output_payload": output}
                ).request_assessment()
                if error is None and not self._is_paused:
                    finalization.enforce_verdict(assessment)
            else:
                self.run.close(error, output_payload=output)
        if error is self.stop_error:
            self.raise_if_stopped()

    async def aend_session(self, error: BaseException | None, output: Any = None) -> None:
        if (self._owns_run or self._approved_calls) and isinstance(error, Exception | None):
            # Shielded, so that the run is closed even if the task is cancelled before the thread starts.
            await asyncio.shield(
                asyncio.get_running_loop().run_in_executor(None, self.end_session, error, output)
            )
        else:
            self.end_session(error)

    def _is_block_mode(self) -> bool:
        """The run's verdict affects the caller only in block mode, so no other mode waits for it."""
        run = self.run
        if run.worker is None or is_contained():
            return False
        mode_cache = policy_cache.get_mode_cache(run.worker, run.explicit_tenant_id, run.workflow_id)
        if mode_cache.is_stale:
            mode_cache.refresh_mode()
        return mode_cache.get_effective_mode(run.policy) == "block"
