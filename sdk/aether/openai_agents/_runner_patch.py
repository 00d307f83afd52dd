"""Gives each call of Runner its own `RunnerInvocation`, which hooks alone cannot do.

The SDK passes no hooks to an `as_tool` sub-agent, calls no hook when a run fails, and wraps the exceptions
that hooks raise. Runner's three methods are therefore patched. Outside an Aether run the patches only call
the originals, unless `aether.instrument` is in effect.

Code can hold a method of Runner from before it was patched. Such a call still reaches the same method of
AgentRunner, so those are patched too, and monitor the calls that Runner's patches did not see.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial, wraps
from typing import Any

from agents import RunHooks, Runner, RunResultStreaming, RunState
from agents.lifecycle import RunHooksBase
from agents.run import AgentRunner

from aether._integrations.patching import WrapperFactory, install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import IntegrationSession
from aether._runtime import runtime
from aether._tracing.run import current_run, get_latest_run
from aether.openai_agents._hooks import AetherOpenAIAgentsHooks
from aether.openai_agents._invocation import RunnerInvocation, bind_invocation, current_invocation

SESSION_OPTION = "aether_session"
"""The option through which a wrapper passes its `IntegrationSession`."""


def install() -> None:
    for name, (create_wrapper, _) in _METHODS.items():
        install_patch(Runner, name, create_wrapper)
        install_patch(AgentRunner, name, _AGENT_RUNNER_WRAPPERS[name])


def uninstall() -> None:
    for name, (create_wrapper, _) in _METHODS.items():
        uninstall_patch(create_wrapper)
        uninstall_patch(_AGENT_RUNNER_WRAPPERS[name])


def get_monitored_method(name: str) -> Callable[..., Any]:
    """Return a version of Runner's method `name` that accepts `SESSION_OPTION` and ends that session.

    This also works while Runner is not patched, as when monitoring is disabled.
    """
    create_wrapper, monitor_call = _METHODS[name]
    method: Callable[..., Any] = getattr(Runner, name)
    return method if is_patch_active(create_wrapper) else partial(monitor_call, method)


def build_run_fields(agent: Any, input: Any, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "agent_name": getattr(agent, "name", None),
        "session_id": getattr(options.get("session"), "session_id", None) or options.get("conversation_id"),
        "input_payload": None if isinstance(input, RunState) else input,
    }


def _open_instrumented_session(args: tuple[Any, ...], options: dict[str, Any]) -> IntegrationSession | None:
    arguments = dict(zip(("starting_agent", "input"), args, strict=False)) | options
    return IntegrationSession.from_instrumentation(
        **build_run_fields(arguments.get("starting_agent"), arguments.get("input"), options)
    )


def _create_invocation(
    args: tuple[Any, ...], options: dict[str, Any], *runner_methods: str
) -> RunnerInvocation | None:
    run, outer_invocation = get_latest_run(), current_invocation.get()
    wrapper_session: IntegrationSession | None = options.pop(SESSION_OPTION, None)
    # An agent started by a monitored agent's tool or guardrail is monitored too, and shares its session.
    outer_invocation = outer_invocation if outer_invocation and outer_invocation.hooks else None
    shared_session = (
        outer_invocation.session
        if outer_invocation
        and not (wrapper_session or outer_invocation.has_ended)
        and outer_invocation.session.run is run
        else None
    )
    hooks: RunHooks[Any] | None = options.get("hooks")
    session = wrapper_session or shared_session
    # Explicit hooks in an open run keep their own behaviour in an outage.
    if session is None and not (isinstance(hooks, AetherOpenAIAgentsHooks) and current_run()):
        session = _open_instrumented_session(args, options)
    if (run := session.run if session else run) is None:
        return None
    if (
        (session or outer_invocation)
        and isinstance(hooks, RunHooksBase | None)
        and not isinstance(hooks, AetherOpenAIAgentsHooks)
    ):
        options["hooks"] = AetherOpenAIAgentsHooks(hooks)
    parent_step = outer_invocation.get_tool_step(options.get("context")) if outer_invocation else None
    invocation = RunnerInvocation(
        session or IntegrationSession(run),
        options.get("run_config"),
        parent_step,
        bool(shared_session),
    )
    if isinstance(options.get("hooks"), AetherOpenAIAgentsHooks):  # An input guardrail runs before any hook.
        invocation.hooks = options["hooks"]
    invocation.scope = None if current_run() or run.closed else run
    invocation.pending_runner_methods.update(runner_methods)
    return invocation


def _end_with_stream(invocation: RunnerInvocation, result: RunResultStreaming) -> None:
    """End the invocation when the run loop finishes, whether or not the events are consumed."""
    original_stream_events, loop_task = result.stream_events, result.run_loop_task
    assert loop_task is not None
    end_futures: list[asyncio.Future[None]] = []

    def schedule_end(error: BaseException | None = None) -> None:
        if not end_futures:
            is_cancelled = loop_task.cancelled() or not loop_task.done()
            error = error or (asyncio.CancelledError() if is_cancelled else loop_task.exception())
            end_futures.append(asyncio.ensure_future(invocation.aend_invocation(error, result)))
            end_futures[0].add_done_callback(lambda future: future.cancelled() or future.exception())

    async def stream_events() -> AsyncIterator[Any]:
        stream_error = None
        try:
            async with aclosing(original_stream_events()) as source:  # type: ignore[type-var]
                async for event in source:
                    yield event
        except Exception as error:
            stream_error = error
        schedule_end(stream_error)
        await asyncio.shield(end_futures[0])
        if stream_error:
            raise stream_error

    loop_task.add_done_callback(lambda _: schedule_end())
    result.stream_events = stream_events  # type: ignore[method-assign]


async def _monitor_run(run: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if (invocation := _create_invocation(args, options, "run")) is None:
        return await run(*args, **options)
    try:
        with bind_invocation(invocation):
            result = await run(*args, **options)
    except BaseException as error:
        await invocation.aend_invocation(error)
        raise
    await invocation.aend_invocation(None, result)
    return result


def _monitor_run_sync(run_sync: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if (invocation := _create_invocation(args, options, "run_sync", "run")) is None:
        return run_sync(*args, **options)
    try:
        with bind_invocation(invocation):
            result = run_sync(*args, **options)
    except BaseException as error:
        invocation.end_invocation(error)
        raise
    invocation.end_invocation(None, result)
    return result


def _monitor_run_streamed(run_streamed: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if (invocation := _create_invocation(args, options, "run_streamed")) is None:
        return run_streamed(*args, **options)
    try:
        with bind_invocation(invocation):
            result = run_streamed(*args, **options)
    except BaseException as error:
        invocation.end_invocation(error)
        raise
    _end_with_stream(invocation, result)
    return result


def _wrap_run(method: Any) -> Any:
    @wraps(getattr(method, "__func__", method))
    async def run(cls: type[Runner], /, *args: Any, **options: Any) -> Any:
        original = method.__get__(None, cls)
        if not is_patch_active(_wrap_run):
            return await original(*args, **options)
        return await _monitor_run(original, *args, **options)

    return classmethod(run)


def _wrap_run_sync(method: Any) -> Any:
    @wraps(getattr(method, "__func__", method))
    def run_sync(cls: type[Runner], /, *args: Any, **options: Any) -> Any:
        original = method.__get__(None, cls)
        if not is_patch_active(_wrap_run_sync):
            return original(*args, **options)
        return _monitor_run_sync(original, *args, **options)

    return classmethod(run_sync)


def _wrap_run_streamed(method: Any) -> Any:
    @wraps(getattr(method, "__func__", method))
    def run_streamed(cls: type[Runner], /, *args: Any, **options: Any) -> Any:
        original = method.__get__(None, cls)
        if not is_patch_active(_wrap_run_streamed):
            return original(*args, **options)
        return _monitor_run_streamed(original, *args, **options)

    return classmethod(run_streamed)


def _wrap_agent_runner_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def select_method(runner: AgentRunner) -> Callable[..., Any]:
        invocation = current_invocation.get()
        if invocation and name in invocation.pending_runner_methods:
            invocation.pending_runner_methods.remove(name)
        elif is_patch_active(_AGENT_RUNNER_WRAPPERS[name]) and (
            get_latest_run() or runtime.instrumented_workflow
        ):
            return partial(_METHODS[name][1], partial(wrapper, runner))
        return partial(method, runner)

    def call_method(runner: AgentRunner, /, *args: Any, **options: Any) -> Any:
        return select_method(runner)(*args, **options)

    async def await_method(runner: AgentRunner, /, *args: Any, **options: Any) -> Any:
        return await select_method(runner)(*args, **options)

    wrapper: Callable[..., Any] = wraps(method)(await_method if name == "run" else call_method)
    return wrapper


_METHODS: dict[str, tuple[WrapperFactory, Callable[..., Any]]] = {
    "run": (_wrap_run, _monitor_run),
    "run_sync": (_wrap_run_sync, _monitor_run_sync),
    "run_streamed": (_wrap_run_streamed, _monitor_run_streamed),
}
"""By method name: the patch's wrapper factory, and the function that monitors one call."""
_AGENT_RUNNER_WRAPPERS = {name: partial(_wrap_agent_runner_method, name) for name in _METHODS}
