"""Tracks the current scope: the innermost run or step of the calling code."""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from aether._tracing.scope import Scope

scope_variable: ContextVar[Scope | None] = ContextVar("aether", default=None)
"""The scope that this context entered last. It may have been closed since, from any context."""


def get_current_scope() -> Scope | None:
    """Return the innermost run or step that is still open."""
    scope = scope_variable.get()
    while scope is not None and scope.closed:
        scope = scope.outer_scope
    return scope


def exit_scope(scope: Scope) -> bool:
    """Make the outer scope current again, and return whether `scope` was current.

    A generator may end in a context other than the one that entered `scope`. That context is not changed.
    """
    if scope_variable.get() is not scope and get_current_scope() is not scope:
        return False
    scope_variable.set(scope.outer_scope)
    return True


def bind_to_scope[**P, T](scope: Scope | None, function: Callable[P, T]) -> Callable[P, T]:
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> T:
        token = scope_variable.set(scope)
        try:
            return function(*args, **kwargs)
        finally:
            scope_variable.reset(token)

    return call_in_scope


def get_execution_id() -> tuple[int, int]:
    """Return a value that identifies the calling thread and task."""
    return threading.get_ident(), id(get_current_task())


def get_current_task() -> Any:
    """Return the running asyncio task or None, without importing asyncio, which is slow to import."""
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
