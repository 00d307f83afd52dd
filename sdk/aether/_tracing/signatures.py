"""Reads a callable's parameters without depending on its annotations."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Avoid evaluating annotations, which may name something imported lazily or only by a type checker."""
    try:
        return inspect.signature(function, annotation_format=Format.STRING)
    except Exception:  # An annotation such as `Field(**LIMITS)` cannot be converted to a string.
        return inspect.signature(_remove_annotations(function))


def _remove_annotations(function: Any) -> Any:
    """Return a callable that has the parameters of `function` and no annotations."""
    if isinstance(function, MethodType):
        return MethodType(_remove_annotations(function.__func__), function.__self__)
    if (unwrapped := inspect.unwrap(function)) is not function:
        return _remove_annotations(unwrapped)
    if isinstance(function, partial):
        return partial(_remove_annotations(function.func), *function.args, **function.keywords)
    if isinstance(function, FunctionType):
        return FunctionType(
            function.__code__, {}, None, function.__defaults__, function.__closure__, function.__kwdefaults__
        )
    return _remove_annotations(function.__call__) if inspect.ismethod(function.__call__) else function
