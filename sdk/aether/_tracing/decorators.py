"""`aether.step`, which records a block, a function or a generator as a timed step."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, cast, overload

from aether._tracing import context
from aether._tracing.api import record_missing_run
from aether._tracing.generators import aiterate_in_step, iterate_in_step
from aether._tracing.origin import Runs, list_governing_runs
from aether._tracing.results import await_in_step, fail_call, finish_call
from aether._tracing.signatures import get_signature
from aether._tracing.step import Step

type StepFactory = Callable[[tuple[Any, ...], dict[str, Any]], Step]
"""Opens the step for one call, given the call's positional and keyword arguments."""


@overload
def step(name: str | None = None, kind: str | None = None, **fields: Any) -> StepBlock: ...
@overload
def step[F: Callable[..., Any]](name: F, /) -> F: ...
def step(name: Any = None, kind: str | None = None, **fields: Any) -> Any:
    """Record a timed step of the current run, as `with step("plan") as s:` or as a decorator.

    A decorated function's arguments become `input_payload`, and its result `output_payload`.
    """
    if callable(name):
        return StepBlock({})(name)
    fields["name"], fields["kind"] = name, kind
    return StepBlock(fields)


def open_step(fields: dict[str, Any]) -> Step:
    """Start a child of the current step or run. With no open run, the step records nothing."""
    scope = context.get_current_scope()
    if scope is None:
        record_missing_run()
        return Step(None, fields)
    if isinstance(scope, Step) and fields.get("parent_step_id") is None:
        fields["parent_step_id"] = scope.step_id
    new_step = Step(scope.run, fields)
    new_step.outer_scope = scope
    return new_step


class StepBlock:
    """The context manager and decorator that `step` returns."""

    __slots__ = ("_fields", "_open_steps")

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._open_steps: list[Step] = []

    def __enter__(self) -> Step:
        fields = self._fields.copy()
        fields["name"] = fields["name"] or "step"
        new_step = open_step(fields)
        self._open_steps.append(new_step)
        if not new_step.closed:
            context.scope_variable.set(new_step)
        return new_step

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        innermost_step = self._open_steps.pop()
        context.exit_scope(innermost_step)
        innermost_step.end(error)

    async def __aenter__(self) -> Step:
        return self.__enter__()

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(error_type, error, traceback)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        name = self._fields.get("name") or getattr(function, "__name__", type(function).__name__)
        parameter_names = _list_positional_parameters(function)

        def start_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
            arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
            if len(args) > len(parameter_names):
                arguments["args"] = args[len(parameter_names) :]
            if parameter_names and parameter_names[0] in ("self", "cls"):
                arguments.pop(parameter_names[0], None)
            return open_step({"input_payload": arguments or None, **self._fields, "name": name})

        return cast(F, wraps(function)(wrap_in_step(function, start_step)))


def wrap_in_step(function: Callable[..., Any], start_step: StepFactory) -> Callable[..., Any]:
    """The wrapper is a coroutine or generator function if `function` is, because frameworks inspect that."""

    def call_in_step(*args: Any, **kwargs: Any) -> Any:
        call_step = start_step(args, kwargs).__enter__()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            fail_call(call_step, error)
            raise
        return finish_call(call_step, result)

    async def await_call(args: tuple[Any, ...], kwargs: dict[str, Any], creating_runs: Runs) -> Any:
        return await await_in_step(function(*args, **kwargs), start_step(args, kwargs), creating_runs)

    def create_coroutine(*args: Any, **kwargs: Any) -> Any:
        return await_call(args, kwargs, list_governing_runs())

    def create_generator(*args: Any, **kwargs: Any) -> Any:
        return iterate(function(*args, **kwargs), lambda: start_step(args, kwargs), list_governing_runs())

    if inspect.iscoroutinefunction(function):
        await_call.__qualname__ = getattr(function, "__qualname__", await_call.__qualname__)
        return _add_code_flag(create_coroutine, inspect.CO_COROUTINE)
    is_async = inspect.isasyncgenfunction(function)
    if is_async or inspect.isgeneratorfunction(function):
        iterate: Callable[..., Any] = aiterate_in_step if is_async else iterate_in_step
        return _add_code_flag(
            create_generator, inspect.CO_ASYNC_GENERATOR if is_async else inspect.CO_GENERATOR
        )
    return call_in_step


def _add_code_flag(function: Callable[..., Any], flag: int) -> Callable[..., Any]:
    """Make `inspect` classify a plain function by what it returns. Its body still executes at the call.

    A real coroutine or generator function executes nothing at the call, so it cannot see the caller's run.
    `inspect.markcoroutinefunction` has no generator variant, and `wraps` copies its mark to sync wrappers.
    """
    code = function.__code__.replace(co_flags=function.__code__.co_flags | flag)
    return FunctionType(code, function.__globals__, closure=function.__closure__)


def _list_positional_parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = get_signature(function).parameters.values()
    except TypeError, ValueError:
        return []
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
