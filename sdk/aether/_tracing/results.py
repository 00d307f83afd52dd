"""Ends a call's step when its outcome is known, which for a lazy result is after the call has returned."""

import sys
import threading
from collections.abc import Awaitable, Generator
from concurrent.futures import Future
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from aether._tracing import context
from aether._tracing.generators import aiterate_in_step, iterate_in_step
from aether._tracing.origin import create_origin, list_governing_runs, swap_origin
from aether._tracing.step import Step

_EAGER_TYPES = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple})


def finish_call(step: Step, result: Any) -> Any:
    """Leave `step`, the current step, and return `result` or a lazy equivalent that ends `step` later."""
    try:
        if type(result) not in _EAGER_TYPES and (deferred := _defer_step_end(step, result)) is not None:
            return deferred
    finally:
        context.exit_scope(step)
    step.end(output_payload=result)
    return result


def fail_call(step: Step, error: BaseException) -> None:
    context.exit_scope(step)
    step.end(error)


async def await_in_step(awaitable: Awaitable[Any], step: Step, creating_runs: tuple[Any, ...]) -> Any:
    consumer_scope = context.scope_variable.get()
    consumer_origin = swap_origin(create_origin(creating_runs))
    step.__enter__()
    try:
        result = await awaitable
    except BaseException as error:
        fail_call(step, error)
        raise
    else:
        return finish_call(step, result)
    finally:
        # The step can have started in another context, whose scope must not remain current in this one.
        if step.outer_scope is not consumer_scope and context.scope_variable.get() is step.outer_scope:
            context.scope_variable.set(consumer_scope)
        swap_origin(consumer_origin)


def _defer_step_end(step: Step, result: Any) -> Any:
    """Return None if `result` is not lazy."""
    result_type = type(result)
    if result_type is CoroutineType:
        return await_in_step(result, step, list_governing_runs())
    if result_type is GeneratorType:
        return iterate_in_step(result, lambda: step, list_governing_runs())
    if result_type is AsyncGeneratorType:
        return aiterate_in_step(result, lambda: step, list_governing_runs())
    if not (step.step_id and step.is_tool):
        return None
    asyncio = sys.modules.get("asyncio")
    if issubclass(result_type, Future) or (asyncio and issubclass(result_type, asyncio.Future)):
        _end_with_future(step, result)
        return result
    return _AwaitableProxy(result, step) if issubclass(result_type, Awaitable) else None


def _end_with_future(step: Step, future: Any) -> None:
    lock = threading.Lock()

    def end_if_done(_: object = None) -> None:
        with lock:
            if step.closed or not future.done():
                return
            if future.cancelled():
                step.end(status="cancelled")
            elif (error := future.exception()) is not None:
                step.end(error)
            else:
                step.end(output_payload=future.result())
            step.run.future_pollers.discard(end_if_done)

    # A future wakes its waiters before it calls its callbacks, so the run polls it too.
    step.run.future_pollers.add(end_if_done)
    future.add_done_callback(end_if_done)


class _AwaitableProxy:
    """Delegates to an awaitable object, such as a pending HTTP request, and ends the step with it."""

    def __init__(self, awaitable: Any, step: Step) -> None:
        self.__awaitable, self.__step, self.__runs = awaitable, step, list_governing_runs()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` accept the proxy."""
        return type(self.__awaitable)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__awaitable, name)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self.__record(self.__awaitable).__await__()

    async def __aenter__(self) -> Any:
        return await self.__record(self.__awaitable.__aenter__())

    async def __aexit__(self, *exception: Any) -> Any:
        return await self.__awaitable.__aexit__(*exception)

    async def __record(self, awaitable: Awaitable[Any]) -> Any:
        result = await await_in_step(awaitable, self.__step, self.__runs)
        if type(result) is _AwaitableProxy:  # A client or a pool returns itself once it has connected.
            self.__step.end(output_payload=result.__awaitable)
            return result.__awaitable
        return result
