"""Records and checks pydantic-ai agents through a capability, which is added to every `Agent.iter` call."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, SkipToolExecution
from pydantic_ai.messages import ModelResponse, NativeToolCallPart, NativeToolReturnPart, ToolReturn

from aether._guardrails.check_flow import arun_check_flow
from aether._guardrails.check_request import ActionCall
from aether._guardrails.enforcement import build_step_fields
from aether._integrations.layers import ModelClaim, model_claim_variable, omit_client_fields
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import (
    IntegrationSession,
    bind_context_variable,
    build_action_call,
    is_aether_tool,
    suppress_internal_errors,
)
from aether._tracing import context
from aether._tracing.step import Step
from aether.exceptions import WorkflowGuardrailStop

_USAGE_ATTRIBUTES = {
    "cached_input_tokens": "cache_read_tokens",
    "cache_write_tokens": "cache_write_tokens",
    "cache_write_1h_tokens": "cache_write_1h_tokens",
    "reasoning_tokens": "output_reasoning_tokens",
    "input_audio_tokens": "input_audio_tokens",
    "output_audio_tokens": "output_audio_tokens",
}
"""By step field. pydantic-ai includes these subtotals in its input and output counts, as a step does."""


def install() -> None:
    if "capabilities" not in inspect.signature(Agent.iter).parameters:
        raise TypeError("Agent.iter has no parameter capabilities")
    if not hasattr(AbstractCapability, "prepare_model_request"):
        raise TypeError("AbstractCapability has no hook prepare_model_request")
    install_patch(Agent, "iter", _wrap_iter)


def uninstall() -> None:
    uninstall_patch(_wrap_iter)


def _wrap_iter(iterate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(iterate)
    def iterate_with_capability(*args: Any, **options: Any) -> Any:
        """Not a context manager itself, since pydantic-ai infers an agent's name from the calling frame."""
        if is_patch_active(_wrap_iter):
            options["capabilities"] = [*(options.get("capabilities") or ()), AetherCapability()]
        return iterate(*args, **options)

    return iterate_with_capability


class AetherCapability(AbstractCapability[Any]):
    """Serves one agent run. It is the innermost capability, so that it sees the final arguments."""

    _session: IntegrationSession | None = None
    _agent_step: Step | None = None
    _model_step: Step | None = None

    def __init__(self) -> None:
        super().__init__()
        self._tool_steps: dict[str, Step] = {}

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        name = getattr(ctx.agent, "name", None)
        session = self._session = IntegrationSession.from_instrumentation(
            agent_name=name, input_payload=ctx.prompt
        )
        if session is None:
            return await handler()
        step = self._agent_step = session.open_step(name or "agent", "other", None, input_payload=ctx.prompt)
        try:
            with (
                bind_context_variable(context.scope_variable, step),
                bind_context_variable(model_claim_variable, ModelClaim(lambda: self._model_step)),
            ):
                result = await handler()
        except BaseException as error:
            await self._end_run(session, error, None)
            raise
        await self._end_run(session, None, result.output)
        return result

    async def _end_run(self, session: IntegrationSession, error: BaseException | None, output: Any) -> None:
        is_paused = isinstance(output, DeferredToolRequests) and bool(output.approvals)
        if is_paused:
            session.mark_paused()
        self._end_model_step(error, **({} if error else {"status": "cancelled"}))
        if self._agent_step:
            self._agent_step.end(session.stop_error or error, output_payload=output)
        await session.aend_session(error, output)

    async def prepare_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        """Called for each attempt, such as that of a fallback model."""
        if session := self._session:
            session.raise_if_stopped()
            self._end_model_step(None, status="cancelled")
            with suppress_internal_errors():
                self._model_step = session.open_step(
                    getattr(ctx.agent, "name", None) or "model",
                    "llm",
                    self._agent_step,
                    model=request_context.model.model_name,
                    requested_model=request_context.model.model_name,
                    provider=request_context.model.system,
                    prompt_text=getattr(request_context.messages[-1], "instructions", None),
                    input_payload=[
                        _convert_part(part) for message in request_context.messages for part in message.parts
                    ],
                )
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: Any, error: Exception
    ) -> ModelResponse:
        self._end_model_step(error)
        raise error

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        """A guardrail stop raised here precedes every tool call of the turn."""
        if (session := self._session) is None:
            return response
        with suppress_internal_errors():
            self._record_response(session, response)
        calls: list[ActionCall] = []
        external_calls: list[ActionCall] = []
        with suppress_internal_errors():
            output_names = {tool.name for tool in request_context.model_request_parameters.output_tools}
            for part in response.tool_calls:
                if part.tool_name not in output_names:
                    tool = find_tool(ctx, part.tool_name)
                    calls.append(_resolve_requested_call(tool, part))
                    if tool and tool.tool_def.kind == "external":
                        external_calls.append(calls[-1])
        if calls:
            with bind_context_variable(context.scope_variable, self._agent_step):
                await arun_check_flow(session.check_turn(calls))
        for call in external_calls:  # The application executes these, so this is their last check.
            step = session.open_tool_step(call, self._agent_step)
            await _check_tool(session, step, call)
            step.end()
        return response

    def _record_response(self, session: IntegrationSession, response: ModelResponse) -> None:
        if self._model_step:
            self._end_model_step(None, **omit_client_fields(self._model_step, _read_response(response)))
        results = {
            part.tool_call_id: part.content
            for part in response.parts
            if isinstance(part, NativeToolReturnPart)
        }
        for part in response.parts:
            if isinstance(part, NativeToolCallPart):  # The provider has already executed it.
                step = session.open_tool_step(
                    ActionCall(part.tool_name, _parse_arguments(part)), self._agent_step
                )
                step.end(output_payload=results.get(part.tool_call_id))

    def _end_model_step(self, error: BaseException | None, **fields: Any) -> None:
        if self._model_step:
            self._model_step.end(error, **fields)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if (session := self._session) is None:
            return await handler(args)
        session.raise_if_stopped()
        function, step = get_tool_function(find_tool(ctx, call.tool_name)), Step(None, {})
        if not is_aether_tool(function):
            action_call = build_action_call(call.tool_name, args, function)
            step = session.open_tool_step(action_call, context.get_current_scope(), is_proxy=function is None)
        self._tool_steps[call.tool_call_id] = step
        try:
            with step:
                try:
                    result = await handler(args)
                except ApprovalRequired, CallDeferred:
                    step.end(status="paused")
                    raise
                except SkipToolExecution as skip:
                    step.end(status="cancelled", output_payload=skip.result)
                    raise
                step.set(output_payload=result.return_value if isinstance(result, ToolReturn) else result)
        finally:
            self._tool_steps.pop(call.tool_call_id, None)
        return result

    async def before_tool_execute(self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any) -> Any:
        step = self._tool_steps.get(call.tool_call_id)
        if self._session and step and not step.closed:
            action_call = build_action_call(
                call.tool_name, args, get_tool_function(find_tool(ctx, call.tool_name))
            )
            step.set(**build_step_fields(action_call))
            await _check_tool(self._session, step, action_call)
        return args

    async def on_tool_execute_error(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, error: Exception
    ) -> Any:
        """Another capability may convert `error` to a result."""
        if self._session and isinstance(error, WorkflowGuardrailStop):
            self._session.record_stop(error)
        if step := self._tool_steps.get(call.tool_call_id):
            step.end(error)
        raise error


async def _check_tool(session: IntegrationSession, step: Step, call: ActionCall) -> None:
    try:
        await arun_check_flow(session.check_tool(step, call))
    except WorkflowGuardrailStop as stop:
        session.record_stop(stop)
        raise


def find_tool(ctx: RunContext[Any], name: str) -> Any:
    return (getattr(ctx.tool_manager, "tools", None) or {}).get(name)


def get_tool_function(tool: Any) -> object:
    """Return None for a tool without a Python function, such as that of an MCP server."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)


def _parse_arguments(part: Any) -> Mapping[str, Any]:
    with suppress(Exception):
        return dict(part.args_as_dict())
    return {"input": part.args}


def _resolve_requested_call(tool: Any, part: Any) -> ActionCall:
    """Apply the tool's coercions and defaults. If validation fails, the tool does not run either."""
    arguments = _parse_arguments(part)
    with suppress(Exception):
        arguments = dict(tool.args_validator.validate_python(arguments))
    return build_action_call(part.tool_name, arguments, get_tool_function(tool))


def _convert_part(part: Any) -> dict[str, Any]:
    values = {name: getattr(part, name, None) for name in ("content", "tool_name", "args", "tool_call_id")}
    return {"type": part.part_kind} | {name: value for name, value in values.items() if value is not None}


def _read_response(response: ModelResponse) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "output_payload": [_convert_part(part) for part in response.parts],
        "model": response.model_name,
        "finish_reason": response.finish_reason,
    }
    usage = response.usage
    if usage.input_tokens or usage.output_tokens:  # Missing usage is reported as zeros.
        fields |= {field: getattr(usage, name, None) or None for field, name in _USAGE_ATTRIBUTES.items()}
        fields |= {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    return {name: value for name, value in fields.items() if value is not None}
