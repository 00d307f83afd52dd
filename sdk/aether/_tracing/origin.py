"""Tracks the runs that deferred the calling code, whose policies apply wherever that code executes.

A coroutine, a generator or a function from `aether.bind` can execute after its run, or inside another one.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple

from aether._tracing import context

type Runs = tuple[Any, ...]


class Origin(NamedTuple):
    runs: Runs
    executing_run: Any
    """The run that was current when the deferred code started. A run that this code opens has no origin."""


origin_variable: ContextVar[Origin | None] = ContextVar("aether origin", default=None)


def list_governing_runs() -> Runs:
    """Return the current run, if any, and the runs that deferred the calling code. Those may be closed."""
    scope, origin = context.get_current_scope(), origin_variable.get()
    if scope is None:
        return origin.runs if origin else ()
    return origin.runs if origin and origin.executing_run is scope.run else (scope.run,)


def create_origin(creating_runs: Runs) -> Origin | None:
    """Return the origin for code that starts now, and was created under `creating_runs`."""
    current_runs = list_governing_runs()
    if not creating_runs or creating_runs == current_runs:
        return origin_variable.get()
    scope = context.get_current_scope()
    return Origin(tuple(dict.fromkeys(current_runs + creating_runs)), scope.run if scope else None)


def swap_origin(origin: Origin | None) -> Origin | None:
    """Set the origin and return the previous one. Unlike a token, this works in any context."""
    previous_origin = origin_variable.get()
    if origin is not previous_origin:
        origin_variable.set(origin)
    return previous_origin


def bind[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` record into the current run and obey its policy, in whichever thread it is called."""
    scope, runs = context.get_current_scope(), list_governing_runs()
    origin = Origin(runs, scope.run if scope else None) if runs else None
    call_in_scope = context.bind_to_scope(context.scope_variable.get(), function)

    @wraps(function)
    def call_with_origin(*args: P.args, **kwargs: P.kwargs) -> T:
        previous_origin = swap_origin(origin)
        try:
            return call_in_scope(*args, **kwargs)
        finally:
            swap_origin(previous_origin)

    return call_with_origin
