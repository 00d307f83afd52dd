"""The argument binder of each live `aether.tool`, by action. Several tools may have the same action."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from aether._runtime import runtime

type ArgumentBinder = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]
"""Returns a call's arguments by name. Raises TypeError if they do not match the parameters."""


def register_binder(action: str, binder: ArgumentBinder) -> None:
    runtime.argument_binders.setdefault(action, WeakKeyDictionary())[binder] = None


def find_binder(action: str) -> ArgumentBinder | None:
    """Return the binder of the newest tool for `action` that has not been garbage collected."""
    binders: list[ArgumentBinder] = list(runtime.argument_binders.get(action, ()))
    return binders[-1] if binders else None
