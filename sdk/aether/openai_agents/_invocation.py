"""One invocation of Runner: its open steps, and the checks before its tools."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agents import Agent, ModelResponse, Tool
from agents.models import get_default_model
from agents.tool import default_tool_error_function

from aether._guardrails.check_flow import arun_check_flow
from aether._guardrails.check_request import ActionCall
from aether._guardrails.enforcement import get_latest_stop
from aether._integrations.layers import ModelClaim, model_claim_variable, omit_client_fields
from aether._integrations.session import (
    IntegrationSession,
    bind_context_variable,
    is_aether_tool,
    suppress_internal_errors,
)
from aether._tracing.context import scope_variable
from aether._tracing.scope import Scope
from aether._tracing.step import Step
from aether.exceptions import ApprovalPending, WorkflowGuardrailStop
from aether.openai_agents._calls import (
    extract_hosted_calls,
    extract_requested_calls,
    extract_usage,
    get_tool_function,
    resolve_call,
)

current_invocation: ContextVar[RunnerInvocation | None] = ContextVar("aether_openai_agents", default=None)


@contextmanager
def bind_invocation(invocation: RunnerInvocation | None) -> Iterator[None]:
    """Make `invocation` current, and claim its model calls, which a hook cannot do from its own task."""
    claim = ModelClaim(invocation.get_model_step) if invocation else None
    scope: Scope | None = invocation.scope if invocation and invocation.scope else scope_variable.get()
    with (
        bind_context_variable(current_invocation, invocation),
        bind_context_variable(model_claim_variable, claim),
        bind_context_variable(scope_variable, scope),
    ):
        yield


class RunnerInvocation:
    def __init__(
        self,
        session: IntegrationSession,
        config: Any = None,
        parent_step: Step | None = None,
        is_nested: bool = False,
    ) -> None:
        self.session, self._parent_step, self._is_nested = session, parent_step, is_nested
        self._model = config.get("model") if isinstance(config, dict) else getattr(config, "model", None)
        self.hooks: object = None
        """The hooks that record this invocation. Hooks nested in the user's own are set at their first call.
        """
        self.scope: Scope | None = None
        """The run that `instrument` opened for this invocation."""
        self.has_ended = False
        self._agent_step: Step | None = None
        self._model_step: Step | None = None
        self._requested_calls: list[ActionCall] = []
        self._tool_steps: dict[object, tuple[Step, WorkflowGuardrailStop | None]] = {}
        """Each open tool's step, and the run's latest stop when it started."""
        self.tool_errors: dict[object, str | None] = {}
        """By tool call id, the errors that the SDK converts to results. None if the result is the message."""
        self.pending_runner_methods: set[str] = set()
        """The methods of AgentRunner that this invocation has yet to pass through."""

    def start_agent(self, agent: Agent[Any]) -> None:
        self._agent_step = self.session.open_step(agent.name, "other", self._parent_step)

    def end_agent(self, output: Any) -> None:
        if self._agent_step:
            self._agent_step.end(output_payload=output)

    def record_handoff(self, source: Agent[Any], target: Agent[Any]) -> None:
        decision = {"decision_name": source.name, "decision_value": target.name}
        self.session.open_step("handoff", "handoff", self._agent_step, **decision).end()
        self.end_agent(None)

    def start_model(self, agent: Agent[Any], instructions: str | None, items: list[Any]) -> None:
        self.session.raise_if_stopped()
        with suppress_internal_errors():
            model = self._model or agent.model or get_default_model()
            name = model if isinstance(model, str) else str(getattr(model, "model", type(model).__name__))
            prompt = agent.prompt if isinstance(agent.prompt, dict) else {"id": None}
            self._model_step = self.session.open_step(
                agent.name,
                "llm",
                self._agent_step,
                model=name,
                requested_model=name,
                prompt_name=prompt["id"],
                prompt_version=prompt.get("version"),
                prompt_text=instructions,
                input_payload=items,
            )

    def get_model_step(self) -> Step | None:
        return self._model_step

    async def end_model(self, agent: Agent[Any], response: ModelResponse) -> None:
        """A guardrail stop raised here precedes every tool call of the turn."""
        self._requested_calls = []
        with suppress_internal_errors():
            self._requested_calls = list(extract_requested_calls(agent, response))
        with suppress_internal_errors():
            if self._model_step:
                usage = omit_client_fields(self._model_step, extract_usage(response))
                self._model_step.end(output_payload=response.to_input_items(), **usage)
            for call in extract_hosted_calls(response):
                self.session.open_tool_step(call, self._agent_step).end()
        with bind_context_variable(scope_variable, self._agent_step or self.session.scope):
            pending_result = (
                await arun_check_flow(self.session.check_turn(self._requested_calls))
                if self._requested_calls
                else None
            )
        if pending_result is not None:
            approval_list = ", ".join(
                f"{approval.action} (request {approval.id})" for approval in pending_result.approvals
            )
            self.session.record_stop(
                ApprovalPending(f"waiting for approval: {approval_list}", pending_result)
            )
        self.session.raise_if_stopped()

    async def start_tool(self, context: Any, tool: Tool) -> None:
        self.session.raise_if_stopped()
        step = Step(None, {})
        if not is_aether_tool(get_tool_function(tool)):
            call = self._get_tool_call(context, tool)
            step = self.session.open_tool_step(call, self._agent_step, get_tool_function(tool) is None)
        self._tool_steps[_get_tool_key(context, tool)] = step, get_latest_stop(self.session.run)
        try:
            if not step.closed:
                await arun_check_flow(self.session.check_tool(step, call))
        except WorkflowGuardrailStop as stop:
            self.session.record_stop(stop)
            raise

    def _get_tool_call(self, context: Any, tool: Tool) -> ActionCall:
        """Hooks receive no arguments for shell, computer or patch tools, so match those in request order."""
        if hasattr(context, "tool_arguments"):
            return resolve_call(tool, context.tool_arguments)
        matching_calls = [call for call in self._requested_calls if call.action == tool.name]
        if matching_calls:
            self._requested_calls.remove(matching_calls[0])
        return matching_calls[0] if matching_calls else ActionCall(tool.name, {})

    def end_tool(self, context: Any, tool: Tool, result: object) -> None:
        """The SDK converts a tool's exception to a message, so a stop is re-raised at the next model call."""
        step, stop_at_start = self._tool_steps.pop(_get_tool_key(context, tool), (Step(None, {}), None))
        has_failed = _get_tool_key(context, tool) in self.tool_errors or (
            isinstance(result, str) and result == default_tool_error_function(context, Exception())
        )
        returned_error = self.tool_errors.pop(_get_tool_key(context, tool), None) or str(result) or "failed"
        stop = get_latest_stop(self.session.run)
        if stop and stop is not stop_at_start and (has_failed or is_aether_tool(get_tool_function(tool))):
            self.session.record_stop(stop)
        step.end((self.session.stop_error or returned_error) if has_failed else None, output_payload=result)

    def get_tool_step(self, context: Any) -> Step | None:
        """Return the step of the tool that runs a sub-agent with this context."""
        return self._tool_steps.get(getattr(context, "tool_call_id", None), (self._agent_step, None))[0]

    def end_invocation(self, error: BaseException | None, result: Any = None) -> None:
        self._close_steps(error, result)
        if not self._is_nested:
            self.session.end_session(error, getattr(result, "final_output", None))
        elif isinstance(error, Exception | None):
            self.session.raise_if_stopped()

    async def aend_invocation(self, error: BaseException | None, result: Any = None) -> None:
        if self._is_nested:
            return self.end_invocation(error, result)
        self._close_steps(error, result)
        return await self.session.aend_session(error, getattr(result, "final_output", None))

    def _close_steps(self, error: BaseException | None, result: Any) -> None:
        self.has_ended = True
        if not self.hooks:
            return
        if isinstance(cause := error and error.__cause__, WorkflowGuardrailStop):
            self.session.record_stop(cause)
        is_paused = bool(getattr(result, "interruptions", None))
        if is_paused and not self._is_nested:
            self.session.mark_paused()
        for step in (*(step for step, _ in self._tool_steps.values()), self._model_step, self._agent_step):
            if step and is_paused:
                step.end(status="paused")
            elif step:
                step.end(self.session.stop_error or error)


def _get_tool_key(context: Any, tool: Tool) -> object:
    return getattr(context, "tool_call_id", None) or tool.name
