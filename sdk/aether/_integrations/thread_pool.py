"""Propagates the current run and step to functions submitted to a `ThreadPoolExecutor`.

A pool's threads serve many runs, so the scope is bound to each submitted function, not to the thread.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any

from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._tracing import context


def install() -> None:
    install_patch(ThreadPoolExecutor, "submit", _wrap_submit)


def uninstall() -> None:
    uninstall_patch(_wrap_submit)


def is_pickling_executor(executor: ThreadPoolExecutor) -> bool:
    """An interpreter pool pickles each submitted function, which fails for a closure."""
    return type(executor).__name__ == "InterpreterPoolExecutor"


def _wrap_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def submit_with_scope(self: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = context.scope_variable.get()
        if scope is not None and is_patch_active(_wrap_submit) and not is_pickling_executor(self):
            function = context.bind_to_scope(scope, function)
        return submit(self, function, *args, **kwargs)

    return submit_with_scope
