"""Splits a tool's result into its fields: the keys and scalars of JSON, a Python literal or YAML.

Only the outermost structure counts. Text inside a field can be written by anyone, so it is never parsed
again, and cannot pose as another field.
"""

import re
from typing import Any

from pydantic_core import from_json

from aether.masking import TRUNCATED

_LITERAL_START = re.compile(r"""[\[{][\s\[{(]*["']""")
_LITERAL_TOKEN = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)\1?|([^"',:\[\]{}()]+)""", re.DOTALL)
_ESCAPED_WHITESPACE = re.compile(r"\\+[nrt]")
# A key has no spaces unless it is quoted, or any sentence with a colon would have a field.
_YAML_LINE = re.compile(r"( *(?:- +)*)(?:([\w.@/#-]{1,100}|'[^']{1,100}'):(?: +|$))?(.*)")
_OBJECT_START = re.compile(r"\[?(?:\w+\()?\w+=")
_OBJECT_TOKEN = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)\1|([^"'\s,:=\[\]{}()]+)""", re.DOTALL)
_PROSE_SYNTAX = re.compile(r"""["']|(?<![,:])\s(?!\w+=)""")


def list_fields(result: str) -> list[str]:
    """Return the fields of `result`. A text without structure is one field."""
    text = result.strip()
    if text.startswith(("{", "[")):
        try:
            return list_scalars(from_json(text, cache_strings="keys"))
        except ValueError:
            return _list_literal_fields(text) or _list_object_fields(text) or [text]
    if "=" not in text and ":" not in text and not text.startswith("-"):
        return [text]
    return _list_object_fields(text) or _list_yaml_fields(text) or [text]


def list_scalars(value: Any) -> list[str]:
    """Return the keys, strings and numbers of a JSON value."""
    scalars, values = [], [value]
    for item in values:
        item_type = type(item)
        if item_type is str:
            scalars.append(item)
        elif item_type is int or item_type is float:
            scalars.append(str(item))
        elif isinstance(item, dict):
            scalars += map(str, item)
            values += item.values()
        elif isinstance(item, (list, tuple)):
            values += item
    return scalars


def _list_literal_fields(text: str) -> list[str] | None:
    """Read what `str()` gives for a list or a dict, and JSON that was truncated."""
    if not _LITERAL_START.match(text):
        return None
    fields = [
        _ESCAPED_WHITESPACE.sub(" ", quoted) if opening else bare
        for opening, quoted, bare in _LITERAL_TOKEN.findall(text)
    ]
    if not text.endswith(("}", "]")):  # The last field is incomplete, so it must equal no value.
        fields[-1] += f" {TRUNCATED}"
    return fields


def _list_object_fields(text: str) -> list[str] | None:
    """Read what `str()` gives for a dataclass or a pydantic model, or a list of them."""
    if not _OBJECT_START.match(text) or _PROSE_SYNTAX.search(_OBJECT_TOKEN.sub("_", text)):
        return None
    return [bare or _ESCAPED_WHITESPACE.sub(" ", quoted) for _, quoted, bare in _OBJECT_TOKEN.findall(text)]


def _list_yaml_fields(text: str) -> list[str] | None:
    """Read block lists and mappings. Return None unless every line belongs to one."""
    fields: list[list[str]] = []
    continuation_indent = None
    for line in filter(str.strip, text.split("\n")):
        if continuation_indent is not None and len(line) - len(line.lstrip(" ")) >= continuation_indent:
            fields[-1].append(line)
            continue
        if not (match := _YAML_LINE.match(line)) or not (match[2] or "-" in match[1]):
            return None
        prefix, key, scalar = match.groups()
        fields += [[key]] if key else []
        fields.append([scalar])
        continuation_indent = len(prefix) + bool(key) if scalar else None
    return [" ".join(lines) for lines in fields]
