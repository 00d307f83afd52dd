"""Reading and parsing the attributes of a span."""

import json
from ast import literal_eval
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from aether.json_text import sanitize_json
from aether.normalization.spans.span import Attributes, StepFields

MAX_LITERAL_LENGTH = 20_000


def pop_attribute(attributes: Attributes, names: tuple[str, ...], parse: Callable[[Any], Any]) -> Any:
    """Remove and return the first attribute in `names` for which `parse` raises no ValueError."""
    for name in names:
        if name in attributes and attributes[name] not in (None, ""):
            try:
                value = parse(attributes[name])
            except ValueError:
                continue
            del attributes[name]
            return value
    return None


def pop_fields(
    attributes: Attributes, field_by_attribute: dict[str, str], parse: Callable[[Any], Any]
) -> StepFields:
    """Remove the first valid attribute of each field. `field_by_attribute` is in order of precedence."""
    fields: StepFields = {}
    for name in filter(attributes.__contains__, field_by_attribute):
        field = field_by_attribute[name]
        if field not in fields and (value := pop_attribute(attributes, (name,), parse)) is not None:
            fields[field] = value
    return fields


def pop_flattened_list(attributes: Attributes, prefixes: tuple[str, ...]) -> list[Attributes]:
    for prefix in prefixes:
        items: dict[str, Attributes] = {}
        for name in [name for name in attributes if name.startswith(prefix)]:
            index, _, field = name.removeprefix(prefix).partition(".")
            if index.isdecimal():
                items.setdefault(index, {})[field] = attributes.pop(name)
        if items:
            return [items[index] for index in sorted(items, key=lambda index: (len(index), index))]
    return []


def parse_json_string(value: Any) -> Any:
    """An attribute cannot contain an object, so instrumentation libraries write it as a JSON string."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return from_json(sanitize_json(value.encode()))
        except ValueError:
            return value
    return value


def parse_dict_literal(text: Any) -> dict[str, Any] | None:
    """Parse the `str()` of a dict."""
    if isinstance(text, str) and text.startswith("{") and len(text) <= MAX_LITERAL_LENGTH:
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            value = parse_json_string(json.dumps(literal_eval(text)))
            return value if isinstance(value, dict) else None
    return None
