"""`aether.tool`, which checks each call of a function against the policy and records it as a step."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from functools import wraps
from typing import Any, NamedTuple, overload

from aether._guardrails.check_flow import CheckFlow, arun_check_flow, run_check_flow
from aether._guardrails.check_request import APPROVAL_TIMEOUT_SECONDS, ActionCall
from aether._guardrails.enforcement import build_step_fields, check_tool_call
from aether._guardrails.forwarded_calls import claim_forwarded_call, has_arguments, mark_counted
from aether._guardrails.policy_scope import PolicyScope
from aether._guardrails.tool_identity import identify_tool
from aether._runtime import runtime
from aether._tracing.decorators import open_step, wrap_in_step
from aether._tracing.origin import list_governing_runs
from aether._tracing.replay_state import is_contained, simulate_tool_call
from aether._tracing.step import Step, get_current_step
from aether._tracing.tool_registry import register_binder

_EXECUTE = object()

type _Authorizer = Callable[[tuple[Any, ...], dict[str, Any]], CheckFlow[Any]]
"""Checks a call's arguments. The flow returns `_EXECUTE`, or in a replay the result to use instead."""


class ToolDeclaration(NamedTuple):
    """The value of a tool's attribute `__aether_tool__`."""

    name: str | None
    delegate_name: str | None
    is_query: bool


@overload
def tool[F: Callable[..., Any]](
    function: F,
    /,
    *,
    name: str | None = None,
    query: bool = False,
    wait: float = APPROVAL_TIMEOUT_SECONDS,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
) -> F: ...
@overload
def tool[F: Callable[..., Any]](
    name: str | None = None,
    *,
    query: bool = False,
    wait: float = APPROVAL_TIMEOUT_SECONDS,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    query: bool = False,
    wait: float = APPROVAL_TIMEOUT_SECONDS,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
) -> Any:
    """Check each call against the policy before the body runs, and record it as a step.

    `query` declares that the function has no side effect. `wait` is the approval timeout in seconds; with
    False, ApprovalPending is raised instead. `workflow_id` selects the policy for calls outside a run.
    """
    scope = PolicyScope(tenant_id, workflow_id) if workflow_id else None
    if callable(function):
        return _create_tool(function, name, query, wait, scope)
    return lambda decorated: _create_tool(decorated, function or name, query, wait, scope)


def _create_tool(
    function: Callable[..., Any], name: str | None, is_query: bool, wait: float, scope: PolicyScope | None
) -> Any:
    identity = identify_tool(function)
    declaration = ToolDeclaration(name or identity.name, None if name else identity.delegate_name, is_query)
    action = declaration.name or str(getattr(function, "__name__", type(function).__name__))
    extra_fields = {"function": declaration.delegate_name} if declaration.delegate_name else {}
    tool_type = "query" if is_query else "side_effect"
    register_binder(action, identity.bind_arguments)

    def authorize_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CheckFlow[Any]:
        call = ActionCall(
            action, identity.bind_arguments(args, kwargs), is_query, extra_fields, bool(declaration.name)
        )
        step = get_current_step()
        if is_contained():
            if step:
                step.set(**build_step_fields(call), tool_type=tool_type)
            return simulate_tool_call(function, action, tool_type, dict(call.arguments))
        if step and _is_instrumented_step(step, action):
            step.set(tool_type=tool_type)
            if step.get("check_id") and not extra_fields and has_arguments(step, call):
                return _EXECUTE
            call = mark_counted(call)
        elif step:
            step.set(**build_step_fields(call))
        yield from check_tool_call(
            step, call, wait, None if scope is None or list_governing_runs() else scope
        )
        return _EXECUTE

    fields = {"name": action, "kind": "tool", "tool_type": tool_type}

    def start_step(*_: object) -> Step:
        """If an integration has opened the step of this call, that step stays current."""
        outer_step = get_current_step() if runtime.instrumented_workflow else None
        if (
            outer_step
            and _is_instrumented_step(outer_step, action)
            and claim_forwarded_call(outer_step, "aether.tool")
        ):
            closed_step = Step(None, {})
            closed_step.outer_scope = outer_step
            return closed_step
        return open_step(fields.copy())

    guarded_function = _guard_function(function, authorize_call)
    wrapper: Any = wraps(function)(wrap_in_step(guarded_function, start_step))
    if not hasattr(function, "__name__"):
        wrapper.__name__ = wrapper.__qualname__ = action
    wrapper.__aether_tool__ = declaration
    return wrapper


def _is_instrumented_step(step: Step, action: str) -> bool:
    state = runtime.guardrail_states.get(step.run) if runtime.library_integrations else None
    if state is None or step.step_id not in state.instrumented_actions:
        return False
    return action in (state.instrumented_actions[step.step_id], state.forwarded_actions.get(step.step_id))


def _guard_function(function: Callable[..., Any], authorize_call: _Authorizer) -> Callable[..., Any]:
    """Return a wrapper that is a coroutine or generator function if `function` is."""

    def call_guarded(*args: Any, **kwargs: Any) -> Any:
        outcome = run_check_flow(authorize_call(args, kwargs))
        return _flag_none_result(function(*args, **kwargs) if outcome is _EXECUTE else outcome)

    async def await_guarded(*args: Any, **kwargs: Any) -> Any:
        outcome = await arun_check_flow(authorize_call(args, kwargs))
        return _flag_none_result(await function(*args, **kwargs) if outcome is _EXECUTE else outcome)

    def iterate_guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        outcome = run_check_flow(authorize_call(args, kwargs))
        return (yield from function(*args, **kwargs) if outcome is _EXECUTE else _get_recorded_items(outcome))

    if inspect.isgeneratorfunction(function):
        return iterate_guarded
    if inspect.isasyncgenfunction(function):
        return _guard_async_generator(function, authorize_call)
    return await_guarded if inspect.iscoroutinefunction(function) else call_guarded


def _guard_async_generator(function: Callable[..., Any], authorize_call: _Authorizer) -> Callable[..., Any]:
    async def iterate_guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        outcome = await arun_check_flow(authorize_call(args, kwargs))
        if outcome is not _EXECUTE:
            for item in _get_recorded_items(outcome):
                yield item
            return
        generator = function(*args, **kwargs)
        next_item = generator.asend(None)
        while True:
            try:
                item = await next_item
            except StopAsyncIteration:
                return
            try:
                next_item = generator.asend((yield item))
            except GeneratorExit:
                if not generator.ag_running:
                    await generator.aclose()
                raise
            except BaseException as error:
                next_item = generator.athrow(error)

    return iterate_guarded


def _flag_none_result(result: Any) -> Any:
    """A stored step omits an output of None, which a replay must distinguish from an unrecorded output."""
    if result is None and (step := get_current_step()):
        step.set(returned_none=True)
    return result


def _get_recorded_items(recorded_output: Any) -> Any:
    """The strings that a generator yields are recorded as one concatenated string."""
    return [recorded_output] if isinstance(recorded_output, str) else recorded_output
