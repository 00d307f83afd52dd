"""Parses a record whose arrays repeat their items, as the histories of successive model calls do.

An item whose text was seen before is compared instead of parsed, and becomes the same object. Together with
what that saves the later stages, this measured a third of the function's CPU on recorded conversations.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from aether.limits import MAX_NESTING

MIN_RECORD_BYTES = 16_000
MAX_PARSED_ITEMS = 50_000
_PARSER_MAX_NESTING = 200
_MAX_COUNTED_BYTES = 8_000
"""Up to this size, counting brackets is faster than parsing the padding."""
# An item and its context are checked apart. If either is deeper than this, the general parser decides.
_MAX_PART_NESTING = MAX_NESTING // 2 - 1

# A key whose value is an array of objects, or of one such array. A quote after a letter ends a string.
_ARRAY_START = re.compile(
    r'":(?<=[a-z]":)(?<!"steps":)(?<!"items":)(?<!"function_calls":)\s*(?:\[\s*)?(?=\[\s*\{)'
)
_MESSAGE_KEY = re.compile(rb'"(?:role|lc)\\?":')
_SHARED_STEPS = b'"steps":{"marker":'
_SEPARATOR = re.compile(r"[\[,]?\s*,?\s*")
_decode_prefix = json.JSONDecoder().raw_decode


@dataclass(slots=True)
class _Item:
    text: str
    """Includes the bracket or comma before the item."""
    value: Any
    successor: _Item | None = None
    """The item that followed this one most recently."""


@dataclass(slots=True)
class _Prefix:
    """The latest array under a key, without its closing bracket. The next one usually starts with it."""

    text: str
    values: list[Any]
    last_item: _Item


def has_histories(record: bytes) -> bool:
    """The general parser is faster for the shared form, and for a history inside a string."""
    if len(record) < MIN_RECORD_BYTES or (match := _MESSAGE_KEY.search(record)) is None:
        return False
    return b"\\" not in match[0] and record.find(_SHARED_STEPS, 0, MIN_RECORD_BYTES) < 0


def parse_with_nesting_limit(document: bytes, max_nesting: int) -> Any:
    """Wrapping `document` in arrays lowers the parser's fixed limit. Raises ValueError past it."""
    if len(document) < _MAX_COUNTED_BYTES and document.count(b"{") + document.count(b"[") <= max_nesting:
        return from_json(document, cache_strings="keys")
    padding = _PARSER_MAX_NESTING - max_nesting
    value = from_json(b"[" * padding + document + b"]" * padding, cache_strings="keys")
    for _ in range(padding):
        [value] = value
    return value


def parse_histories(record: bytes) -> tuple[Any, int]:
    """Return the value of `record`, which must be strict JSON, and its size without the repeated items.

    Raises ValueError if `record` needs the general parser.
    """
    # One character per byte, so that text is copied and compared with memcpy and memcmp.
    text, parser = record.decode("latin-1"), _ArrayParser()
    parts, arrays, position = [], [], 0
    while match := _ARRAY_START.search(text, position):
        parts.append(text[position : match.end()])
        array, position = parser.parse_array(text, match.end(), key=parts[-1][-12:])
        arrays.append(array)
    if not arrays:
        return parse_with_nesting_limit(record, MAX_NESTING), len(record)
    # Strict JSON has no NaN, so each one stands for the next array.
    skeleton = "NaN".join([*parts, text[position:]]).encode("latin-1")
    parse_with_nesting_limit(skeleton, _MAX_PART_NESTING)
    arrays.reverse()
    return json.loads(skeleton, parse_constant=lambda _: arrays.pop()), len(skeleton) + parser.parsed_bytes


class _ArrayParser:
    def __init__(self) -> None:
        self._heads: dict[str, _Item] = {}
        self._prefixes: dict[str, _Prefix] = {}
        self._items: dict[str, _Item] = {}
        self._arrays: dict[tuple[int, ...], list[Any]] = {}
        self._parsed_count = self.parsed_bytes = 0

    def parse_array(self, text: str, position: int, key: str) -> tuple[list[Any], int]:
        """Return the array that starts at `position`, and the position after it."""
        previous = self._heads.setdefault(key, _Item("", None))
        array_start, values = position, []
        if (prefix := self._prefixes.get(key)) and text.startswith(prefix.text, position):
            previous, position, values = prefix.last_item, position + len(prefix.text), prefix.values.copy()
        while True:
            item = previous.successor
            if item is None or not text.startswith(item.text, position):
                start = match.end() if (match := _SEPARATOR.match(text, position)) else position
                if text[start] == "]":
                    if type(previous.value) is dict:
                        self._prefixes[key] = _Prefix(text[array_start:position], values, previous)
                    return self._arrays.setdefault(tuple(map(id, values)), values), start + 1
                item = self._parse_item(text, position, start)
                if type(item.value) is dict:  # The text of a number can be a prefix of another.
                    previous.successor = item
            values.append(item.value)
            previous, position = item, position + len(item.text)

    def _parse_item(self, text: str, separator_start: int, start: int) -> _Item:
        self._parsed_count += 1
        if self._parsed_count > MAX_PARSED_ITEMS:
            raise ValueError(f"more than {MAX_PARSED_ITEMS} items are not repetitions")
        value, end = _decode_prefix(text, start)
        item_text = text[separator_start:end]
        self.parsed_bytes += len(item_text)
        if not item_text.isascii() or item_text.count("{") + item_text.count("[") > _MAX_PART_NESTING:
            value = parse_with_nesting_limit(text[start:end].encode("latin-1"), _MAX_PART_NESTING)
        return self._items.setdefault(item_text, _Item(item_text, value))
