"""Determines the name and the named arguments of a tool, through partials, methods and decorators."""

import inspect
import re
from contextlib import suppress
from functools import Placeholder, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from aether._guardrails.delegation import Delegate, is_reassigned, list_delegates
from aether._guardrails.indirect_delegation import list_indirect_delegates
from aether._tracing.signatures import get_signature
from aether._tracing.tool_registry import ArgumentBinder
from aether.masking import TRUNCATED

_MAX_DEPTH = 50
_WRAPPER_NAME_PATTERN = re.compile(
    r"_*(a?sync_|new_)?(wrap|wrapper|wrapped|inner|decorated|decorator|call|fn|func|f)"
    r"(_?(fn|func|function|f|a?sync))?\d*_*|\w+_wrapper|wrapper_\w+"
)


class ToolIdentity(NamedTuple):
    name: str | None
    """None if the callable cannot be identified."""
    bind_arguments: ArgumentBinder
    delegate_name: str | None = None
    """A second name that rules must match: `name` may be that of a decorator around this function."""


def identify_tool(function: Any, depth: int = 0) -> ToolIdentity:
    identity = _identify_callable(function, depth + 1) if depth < _MAX_DEPTH else _identify_as(None, function)
    if declared := getattr(function, "__dict__", {}).get("__aether_tool__"):
        return identity._replace(name=declared.name, delegate_name=declared.delegate_name)
    return identity


def _identify_callable(function: Any, depth: int, instance: object = None) -> ToolIdentity:
    if isinstance(function, MethodType):
        inner = _identify_callable(function.__func__, depth, function.__self__)
        if hasattr(function, "__aether_tool__"):
            inner = identify_tool(function.__func__, depth)
        return inner._replace(
            bind_arguments=lambda args, kwargs: _bind_method(inner, function.__self__, args, kwargs)
        )
    name = getattr(function, "__name__", None)
    name = name if isinstance(name, str) else None
    if isinstance(function, partial):
        identity = _identify_partial(function, depth)
        return identity._replace(name=name or identity.name)
    if callable(wrapped := getattr(function, "__wrapped__", None)):
        return _identify_declared_wrapper(function, name, wrapped, depth)
    if isinstance(function, FunctionType):
        return _identify_function(function, instance, depth)
    if name is None and isinstance(function.__call__, MethodType):
        return identify_tool(function.__call__, depth)
    return _identify_as(name, function)


def _identify_partial(function: partial[Any], depth: int) -> ToolIdentity:
    outer = identify_tool(function.func, depth)
    outer = outer._replace(bind_arguments=partial(_bind_partial, function, outer.bind_arguments))
    parameters: list[inspect.Parameter] = []
    with suppress(ValueError):  # Some built-in functions have no signature.
        parameters += get_signature(function.func).parameters.values()
    index = sum(item.kind <= item.POSITIONAL_OR_KEYWORD for item in parameters) - 1
    variadic_count = sum(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in parameters)
    if not variadic_count or not 0 <= index < len(function.args) or hasattr(function.func, "__aether_tool__"):
        return outer
    target = function.args[index]
    if not callable(target) or isinstance(target, type):
        return outer
    # A higher-order function, as in `partial(asyncio.to_thread, refund)`.
    inner = identify_tool(partial(target, *function.args[index + 1 :], **function.keywords), depth)
    if variadic_count == 1:  # `target` can also be a callback.
        return outer._replace(delegate_name=outer.delegate_name or inner.name)
    bind_arguments = partial(_bind_forwarded, outer.bind_arguments, inner.bind_arguments, False)
    return inner._replace(bind_arguments=bind_arguments)


def _identify_declared_wrapper(function: Any, name: str | None, wrapped: Any, depth: int) -> ToolIdentity:
    """Identify a callable that has `__wrapped__`, which `functools.wraps` sets."""
    identity = identify_tool(wrapped, depth)
    own_name = function.__code__.co_name if isinstance(function, FunctionType) else None
    if name not in (None, own_name, getattr(wrapped, "__name__", None)):  # `__name__` was assigned.
        identity = identity._replace(name=name)
    if getattr(function, "__signature__", None) is not getattr(wrapped, "__signature__", None):
        return identity._replace(bind_arguments=_create_binder(function))
    if isinstance(function, FunctionType) and function.__code__.co_flags & inspect.CO_VARARGS:
        parameters = _list_positional_names(function)
        for delegate in list_delegates(function):
            is_shifted = parameters[-1] in delegate.passed_names[len(parameters) :]
            if delegate.target is wrapped and is_shifted:
                return identity._replace(bind_arguments=_bind_unknown_positions)
    if isinstance(function, FunctionType) and not hasattr(function, "__aether_tool__"):
        return identity._replace(bind_arguments=partial(_bind_wrapped, function, identity.bind_arguments))
    return identity


def _identify_function(function: FunctionType, instance: object, depth: int) -> ToolIdentity:
    name, code = function.__name__, function.__code__
    is_nested = code.co_qualname.endswith(f"<locals>.{code.co_name}")
    is_generic = name in ("<lambda>", "__call__") or bool(is_nested and _WRAPPER_NAME_PATTERN.fullmatch(name))
    identity = _identify_as(None if is_generic else name, function)
    has_varargs = bool(code.co_flags & inspect.CO_VARARGS)
    if name == "<lambda>" or (name == "__call__" and not has_varargs):
        return identity
    parameters = _list_positional_names(function)
    delegates = list_delegates(function, instance)
    # A parameter whose default is the target is not an argument.
    parameters = [item for item in parameters if all(item != held.variable for held in delegates)]
    is_variadic = bool(code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
    may_be_wrapper = has_varargs and is_nested and name == code.co_name
    if (is_nested or is_variadic) and instance is None and not _list_receivers(delegates, parameters):
        required_names = parameters or _list_keyword_names(function)
        indirect = (
            _list_receivers(list_indirect_delegates(function), required_names) if required_names else []
        )
        delegates += [item for item in indirect if item.target is not None or may_be_wrapper]
    delegate = _select_delegate(delegates, parameters, is_generic, has_varargs and is_nested)
    if delegate is None or delegate.target is None:
        is_ambiguous = may_be_wrapper and _list_receivers(delegates, parameters)
        return identity._replace(name=None) if is_ambiguous else identity
    inner = identify_tool(delegate.target, depth)
    bind_arguments = identity.bind_arguments
    is_forwarding = delegate.passed_names[: len(parameters)] == parameters
    if has_varargs and is_reassigned(code, parameters[-1]):
        is_forwarding = False
    if is_forwarding and (is_generic or has_varargs):
        bind_arguments = partial(_bind_forwarded, bind_arguments, inner.bind_arguments, delegate.is_attribute)
    elif has_varargs:
        bind_arguments = partial(_bind_forwarded, bind_arguments, None, delegate.is_attribute)
    receives_arguments = set(parameters) <= set(delegate.passed_names)
    if is_generic or (is_nested and has_varargs and receives_arguments and name == code.co_name):
        return inner._replace(bind_arguments=bind_arguments)
    # This is either a decorator's wrapper, or a tool that was given a callback.
    inner_names = {inner.name, inner.delegate_name} - {None, name}
    if inspect.isbuiltin(delegate.target):
        inner_names.clear()
    if len(inner_names) > 1:
        return ToolIdentity(None, bind_arguments)
    return ToolIdentity(name, bind_arguments, next(iter(inner_names), None))


def _list_receivers(delegates: list[Delegate], parameters: list[str]) -> list[Delegate]:
    """Return the delegates that get all `parameters`, and are not held under their own names."""
    return [
        item
        for item in delegates
        if set(parameters) <= set(item.passed_names)
        and item.variable != getattr(item.target, "__name__", None)
    ]


def _select_delegate(
    delegates: list[Delegate], parameters: list[str], is_generic: bool, may_be_wrapper: bool
) -> Delegate | None:
    """A decorator holds its target under a parameter's name, and passes it the arguments of the call."""
    if not is_generic:
        delegates = [item for item in delegates if item.variable != getattr(item.target, "__name__", None)]
    receivers = [item for item in delegates if set(parameters) <= set(item.passed_names)]
    candidates = receivers or (delegates if is_generic or may_be_wrapper else [])
    if len(candidates) > 1:
        candidates = [item for item in candidates if item.variable != getattr(item.target, "__name__", None)]
    return candidates[0] if len(candidates) == 1 else None


def _list_positional_names(function: FunctionType) -> list[str]:
    """Return the names of the positional parameters, followed by that of `*args` if there is one."""
    code = function.__code__
    names = list(code.co_varnames[: code.co_argcount])
    if code.co_flags & inspect.CO_VARARGS:
        names.append(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return names


def _list_keyword_names(function: FunctionType) -> list[str]:
    """Return the names of the keyword-only parameters and `**kwargs`, for a function with no others."""
    code = function.__code__
    return list(code.co_varnames[: code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARKEYWORDS)])


def _identify_as(name: str | None, function: Any) -> ToolIdentity:
    return ToolIdentity(name, _create_binder(function))


def _create_binder(function: Any) -> ArgumentBinder:
    try:
        return partial(_bind_signature, get_signature(function))
    except ValueError:  # Some built-in functions have no signature.
        return _bind_unknown_positions


def _bind_signature(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return _flatten_arguments(bound)


def _flatten_arguments(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Return the arguments by name, with `**kwargs` flattened, and no `self` or `cls`."""
    arguments: dict[str, Any] = {}
    for index, (name, value) in enumerate(bound.arguments.items()):
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= {key: item for key, item in value.items() if key not in arguments}
        elif index or name not in ("self", "cls"):
            arguments[name] = value
    return arguments


def _bind_unknown_positions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The key `TRUNCATED` makes a condition on an absent argument fail, even if it is `optional`."""
    return {"args": args, **kwargs, TRUNCATED: "parameter names are unknown"} if args else dict(kwargs)


def _bind_method(
    method: ToolIdentity, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    arguments = method.bind_arguments((instance, *args), kwargs)
    if arguments and next(iter(arguments.values())) is instance:  # The parameter is not named `self`.
        del arguments[next(iter(arguments))]
    return arguments


def _bind_partial(
    function: partial[Any], bind_inner: ArgumentBinder, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    remaining = iter(args)
    bound = [next(remaining, None) if value is Placeholder else value for value in function.args]
    return bind_inner((*bound, *remaining), function.keywords | kwargs)


def _bind_wrapped(
    wrapper: FunctionType, bind_inner: ArgumentBinder, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Bind a call even if `wrapper` supplies an argument, such as a session, or has options of its own."""
    with suppress(TypeError):
        return bind_inner(args, kwargs)
    code = wrapper.__code__
    if code.co_flags & inspect.CO_VARARGS and not is_reassigned(code, _list_positional_names(wrapper)[-1]):
        with suppress(TypeError, ValueError):
            bound = get_signature(wrapper).bind_partial(*args)
            bound.apply_defaults()
            return _flatten_arguments(bound) | kwargs
    return _bind_unknown_positions(args, kwargs)


def _bind_forwarded(
    bind_wrapper: ArgumentBinder,
    bind_inner: ArgumentBinder | None,
    omits_self: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> dict[str, Any]:
    """`bind_inner` is None if the wrapper changes the positions of the arguments."""
    own_arguments = bind_wrapper(args, kwargs)
    args = args[omits_self:]
    with suppress(TypeError):  # The wrapper adds or removes a keyword argument.
        if bind_inner:
            return bind_inner(args, kwargs)
    return own_arguments | _bind_unknown_positions(args, kwargs)
