"""Finds the callable that a function delegates to, such as the target of a decorator without `wraps`."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Delegate(NamedTuple):
    """A callable that a function holds in its closure, a default or an attribute of `self`."""

    target: Any
    variable: str
    passed_names: list[str]
    """The variables that the function loads between loading `target` and its next call, in order."""
    is_attribute: bool
    """Whether `self` holds `target`. `passed_names` then starts with `self`, which `target` does not get."""


def list_delegates(function: FunctionType, instance: object = None) -> list[Delegate]:
    """`instance` is the `self` of a bound method. Classes are excluded."""
    code = function.__code__
    variables = get_held_variables(function)
    local_names = set(variables)
    for name in code.co_names if instance is not None else ():
        with suppress(AttributeError):
            value = inspect.getattr_static(instance, name)
            if inspect.ismemberdescriptor(value):
                variables[name] = value.__get__(instance)
            elif value is not inspect.getattr_static(type(instance), name, None):
                variables[name] = value
    delegates = []
    for name, value in variables.items():
        if callable(value) and not isinstance(value, type):
            is_attribute = name not in local_names
            uses = _iterate_uses(code, name)
            _, passed_names = max(uses, key=lambda use: (use[0], len(use[1])), default=(False, []))
            delegates.append(
                Delegate(value, name, [*code.co_varnames[:is_attribute], *passed_names], is_attribute)
            )
    return delegates


def get_held_variables(function: FunctionType) -> dict[str, Any]:
    """Return the parameter defaults and the closure of `function`, by name."""
    code = function.__code__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    variables = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    variables |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    return variables


def list_passed_names(instructions: list[dis.Instruction]) -> list[str]:
    """Return the variables that are loaded before the first call. A constant appears as an empty name."""
    names = []
    for load in takewhile(_is_before_call, instructions):
        names += _list_loaded_names(load) or ([""] if load.opname.startswith("LOAD_") else [])
    return names


def _iterate_uses(code: CodeType, variable: str) -> Iterator[tuple[bool, list[str]]]:
    """For each use of `variable`, yield whether it is called directly, and the names that follow it."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        loaded_names = _list_loaded_names(instruction)
        if variable in code.co_freevars + code.co_cellvars and instruction.opname != "LOAD_DEREF":
            continue  # Any other load of a cell builds a nested function's closure.
        if variable in loaded_names or (instruction.opname, instruction.argval) == ("LOAD_ATTR", variable):
            following = instructions[index + 1]
            if following.opname == "LOAD_ATTR" and following.argval.startswith("__"):
                continue  # It only reads metadata, such as `function.__name__`.
            names = loaded_names[loaded_names.index(variable) + 1 :] if loaded_names else []
            is_called = not names and following.opname == "PUSH_NULL"
            yield is_called, names + list_passed_names(instructions[index + 1 :])
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and variable in constant.co_freevars:
            yield from _iterate_uses(constant, variable)


def is_reassigned(code: CodeType, variable: str) -> bool:
    return any(
        instruction.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        and variable in _list_operands(instruction)[:1]
        for instruction in dis.get_instructions(code)
    )


def _list_loaded_names(instruction: dis.Instruction) -> list[str]:
    return _list_operands(instruction) if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) else []


def _list_operands(instruction: dis.Instruction) -> list[str]:
    """One instruction can name two variables."""
    return list(instruction.argval) if isinstance(instruction.argval, tuple) else [instruction.argval]


def _is_before_call(instruction: dis.Instruction) -> bool:
    return instruction.opname not in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
