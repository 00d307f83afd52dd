"""Finds a target that a wrapper reads from a global, an attribute or a container."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from aether._guardrails.delegation import Delegate, get_held_variables, list_passed_names

_MISSING = object()


def list_indirect_delegates(function: FunctionType) -> list[Delegate]:
    """A callable that is read under its own name, as in `client.post(...)`, is a dependency and is excluded.

    The `target` is None for a callee that is known only at the call, as in `registry[name](...)`.
    """
    variables = get_held_variables(function)
    delegates = []
    for code in _iterate_code_objects(function.__code__):
        instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
        index = 0
        while index < len(instructions) - 1:
            start = instructions[index]
            target, name, end = _evaluate_expression(instructions, index, variables, function.__globals__)
            is_variable = end == index + 1 and start.opname != "LOAD_GLOBAL"
            if target is _MISSING or target is None:
                if instructions[end].opname == "PUSH_NULL" and _is_computed(instructions[end - 1]):
                    delegates.append(Delegate(None, "", list_passed_names(instructions[end:]), False))
            elif not is_variable and _is_aliased_callable(target, name):
                delegates.append(Delegate(target, name, list_passed_names(instructions[end:]), False))
            index = end
    return delegates


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _evaluate_expression(
    instructions: list[dis.Instruction],
    index: int,
    variables: dict[str, Any],
    global_variables: dict[str, Any],
) -> tuple[Any, str, int]:
    """Evaluate a variable and the attributes and subscripts after it, without executing the user's code.

    Returns the value, its last variable or attribute name (empty after a subscript), and the next index.
    """

    def load_value(instruction: dis.Instruction) -> Any:
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            return global_variables.get(instruction.argval, _MISSING)
        is_variable = instruction.opname.startswith(("LOAD_DEREF", "LOAD_FAST"))
        return variables.get(instruction.argval, _MISSING) if is_variable else _MISSING

    value, name = load_value(instructions[index]), str(instructions[index].argval)
    index += 1
    while value is not _MISSING and index < len(instructions) - 1:
        instruction = instructions[index]
        if instruction.opname == "LOAD_ATTR":
            value, name, index = _get_attribute(value, instruction.argval), instruction.argval, index + 1
        elif instructions[index + 1].argrepr == "[]":
            value, name, index = _get_item(value, load_value(instruction)), "", index + 2
        else:
            break
    return value, name, index


def _get_attribute(owner: Any, name: str) -> Any:
    """A method is not returned, because its name is part of the class and is not an alias."""
    value = inspect.getattr_static(owner, name, _MISSING)
    if inspect.ismemberdescriptor(value) and not isinstance(owner, type):
        return getattr(owner, name, _MISSING)
    return _MISSING if value is inspect.getattr_static(type(owner), name, None) else value


def _get_item(container: Any, key: Any) -> Any:
    with suppress(LookupError, TypeError):
        if type(container) in (dict, list, tuple):
            return container[key]
    return _MISSING


def _is_aliased_callable(value: Any, name: str) -> bool:
    if not callable(value) or isinstance(value, type) or inspect.isbuiltin(value):
        return False
    return not name or str(getattr(value, "__name__", None)).strip("_") != name.strip("_")


def _is_computed(callee: dis.Instruction) -> bool:
    """Whether `callee` is a subscript, the result of a call, or a local variable."""
    return callee.argrepr == "[]" or callee.opname.startswith(("CALL", "LOAD_FAST", "STORE_FAST_LOAD_FAST"))
