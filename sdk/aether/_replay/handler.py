"""Calls a replay's handler in a child process. It may be a function, a coroutine or a generator function."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import copy_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from aether._replay.child_process import ChildProcess
from aether._replay.function_loader import import_function
from aether._replay.playback import Playback
from aether._runtime import runtime
from aether._serialization.serializer import describe_error, snapshot_value
from aether._tracing.signatures import get_signature
from aether.exceptions import ReplayError
from aether.wire.decision import RecordedCall, ToolReplay

EXIT_TIMEOUT_SECONDS = 1.0
"""How long a child's remaining threads may run."""


class HandlerOutcome(NamedTuple):
    result: Any
    error: str | None
    calls: list[ToolReplay]
    has_missing_value: bool = False


def call_handler_in_child(
    handler: Callable[..., Any] | str, arguments: list[Any], recording: list[RecordedCall], timeout: float
) -> HandlerOutcome:
    """Raises ReplayError if `handler` cannot be imported, or has the wrong parameters."""

    def send_outcome(connection: Connection) -> None:
        try:
            connection.send(_call_handler(handler, arguments, recording))
        except ReplayError as error:
            connection.send(ReplayError(str(error)))
        threading._shutdown()  # type: ignore[attr-defined]

    child = ChildProcess(send_outcome)
    try:
        if not child.connection.poll(timeout):
            return HandlerOutcome(None, f"TimeoutError: the handler exceeded timeout={timeout:g} seconds", [])
        outcome: HandlerOutcome | ReplayError = child.connection.recv()
        child.ensure_exit(EXIT_TIMEOUT_SECONDS)
    except EOFError, OSError:
        return HandlerOutcome(None, child.ensure_exit(EXIT_TIMEOUT_SECONDS), [])
    finally:
        child.ensure_exit()
    if isinstance(outcome, ReplayError):
        raise outcome
    return outcome


def resolve_result(result: Any, runner: asyncio.Runner) -> Any:
    """Await `result` if it is awaitable, and collect the items of a generator of either kind in a list."""
    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        result = runner.run(_await_result(result), context=copy_context())
    return list(result) if inspect.isgenerator(result) else result


def _call_handler(
    handler: Callable[..., Any] | str, arguments: list[Any], recording: list[RecordedCall]
) -> HandlerOutcome:
    runtime.replay.active_playback = Playback([])  # The import of a module may call a tool too.
    function = import_function(handler) if isinstance(handler, str) else handler
    arguments = arguments[: _count_handler_arguments(function)]
    playback = runtime.replay.active_playback = Playback(recording)
    result = error = None
    try:
        with closing(asyncio.Runner()) as runner:
            result = snapshot_value(resolve_result(function(*arguments), runner))
    except (Exception, SystemExit, asyncio.CancelledError) as handler_error:
        error = describe_error(handler_error)
    return HandlerOutcome(result, error, playback.calls.copy(), playback.has_missing_value)


def _count_handler_arguments(handler: Callable[..., Any]) -> int:
    """The context is passed only to a handler that requires a second argument, or names it `context`."""
    signature = get_signature(handler)
    if list(signature.parameters)[1:2] != ["context"]:
        with suppress(TypeError):
            return len(signature.bind(None).args)
    try:
        return len(signature.bind(None, None).args)
    except TypeError:
        raise ReplayError("the handler must take (alternative) or (alternative, context)") from None


async def _await_result(result: Any) -> Any:
    if inspect.isawaitable(result):
        result = await result
    return [item async for item in result] if inspect.isasyncgen(result) else result
