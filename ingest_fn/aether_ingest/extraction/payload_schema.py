"""Bounded traversal of JSON payloads: field paths, field types and shapes (sorted sets of keys)."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from aether.masking import get_placeholder_type
from aether_ingest.extraction.argument_values import compute_digest

MAX_KEYS = 40
MAX_KEY_LENGTH = 80
MAX_DEPTH = 3
MAX_LIST_ITEMS = 10
MAX_SHAPE_LENGTH = 200

_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_DYNAMIC_KEY = re.compile(r"@|\d{3}|\d\w\d")


def normalize_key(key: str) -> str:
    """Replace a key that is an id or an address with `*`, because it is data rather than schema."""
    return "*" if len(key) > MAX_KEY_LENGTH or (not key.isalpha() and _DYNAMIC_KEY.search(key)) else key


def normalize_keys(keys: Collection[str]) -> Iterable[str]:
    # Fast path for the common case: one check shows that all keys are alphabetic.
    joined = "".join(keys).replace("_", "")
    return keys if joined.isalpha() and len(joined) <= MAX_KEY_LENGTH else map(normalize_key, keys)


def format_shape(keys: Iterable[str]) -> str:
    shape = ",".join(sorted(set(keys)))
    return shape if len(shape) <= MAX_SHAPE_LENGTH else f"{shape[:MAX_SHAPE_LENGTH]}…{compute_digest(shape)}"


def iterate_leaf_types(
    value: Any, path: str = "$", remaining_depth: int = MAX_DEPTH
) -> Iterator[tuple[str, str]]:
    """Yield the path and JSON type of each leaf. Only the first item of a list is inspected."""
    if remaining_depth and value and type(value) is dict:
        for name, item in {normalize_key(key): value[key] for key in sorted(value)[:MAX_KEYS]}.items():
            yield from iterate_leaf_types(item, f"{path}.{name}", remaining_depth - 1)
    elif remaining_depth and value and type(value) is list:
        yield from iterate_leaf_types(value[0], f"{path}[]", remaining_depth - 1)
    else:
        placeholder_type = get_placeholder_type(value) if type(value) is str else None
        yield path.removeprefix("$."), placeholder_type or _JSON_TYPES.get(type(value), "null")


def iterate_scalars(
    arguments: dict[str, Any], prefix: str = "", remaining_depth: int = MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each non-null scalar, including those in nested objects and lists."""
    for key in sorted(arguments)[:MAX_KEYS]:
        path, argument = prefix + normalize_key(key), arguments[key]
        for value in argument[:MAX_LIST_ITEMS] if type(argument) is list else (argument,):
            if type(value) is dict and remaining_depth > 1:
                yield from iterate_scalars(value, f"{path}.", remaining_depth - 1)
            elif value is not None and type(value) not in (dict, list):
                yield path, value
