"""Expands the shared form of a run. A repeated value becomes the same object, so it is never copied."""

import re
from itertools import accumulate
from typing import Any

from pydantic_core import from_json, to_json

from aether.json_text import sanitize_json
from aether.limits import MAX_EXPANDED_BYTES, MAX_NESTING
from aether.normalization.sharing.references import (
    MARKER_PATTERN,
    MEMBER,
    RUN_PAYLOAD_FIELDS,
    STEP_PAYLOAD_FIELDS,
    TEXT,
    VALUES,
    is_shared_run,
)

MIN_VALUE_BYTES = 32
"""A referenced value counts at least this much, which bounds the length of the expanded lists."""
_STEP_DEPTH = 3  # The run, its steps and the step.
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_MEMBER_REFERENCE = re.compile(r"[pj]([0-9]{1,9})((?:/\w{1,100}){1,10})", re.ASCII)


class ExpansionError(ValueError):
    """The shared form of a run is invalid."""


class ExpansionLimitError(ExpansionError):
    """The references of a run expand to more than MAX_EXPANDED_BYTES."""


def expand_run(record: Any, *, is_stored: bool = False) -> Any:
    """Return the full form of a run in the shared form. Any other `record` is returned unchanged.

    A stored run has passed the limits, so its values are not measured again.
    """
    return expand_and_measure_run(record, is_stored=is_stored)[0]


def expand_and_measure_run(record: Any, *, is_stored: bool = False) -> tuple[Any, int]:
    """Like `expand_run`, but also return the bytes that the references expand to."""
    if not is_shared_run(record):
        return record, 0
    marker, values, steps = map(record["steps"].get, ("marker", "values", "items"))
    if not isinstance(marker, str) or not MARKER_PATTERN.fullmatch(marker):
        raise ExpansionError(f"steps.marker: expected a match of {MARKER_PATTERN.pattern}")
    if not isinstance(values, list) or not isinstance(steps, list):
        raise ExpansionError("steps: expected arrays in `values` and `items`")
    expander = _Expander(marker, values, is_stored)
    run = expander.expand_fields(record, RUN_PAYLOAD_FIELDS, 1)
    run["steps"] = [
        expander.expand_fields(step, STEP_PAYLOAD_FIELDS, _STEP_DEPTH) if isinstance(step, dict) else step
        for step in steps
    ]
    return run, expander.expanded_bytes


class _Expander:
    def __init__(self, marker: str, values: list[Any], is_stored: bool) -> None:
        self._marker, self._values = marker, values
        encoded_values = [b""] * len(values) if is_stored else [to_json(value) for value in values]
        self._offsets = [0, *accumulate(max(len(encoded), MIN_VALUE_BYTES) for encoded in encoded_values)]
        # An upper bound of each value's depth, which is replaced by the depth itself if it is too high.
        self._depths = [encoded.count(b"[") + encoded.count(b"{") for encoded in encoded_values]
        for index, depth in enumerate(self._depths):
            if depth > MAX_NESTING // 2:
                self._depths[index] = _measure_depth(values[index])
        self.expanded_bytes = 0

    def expand_fields(self, fields: dict[str, Any], names: tuple[str, ...], depth: int) -> dict[str, Any]:
        return fields | {name: self._expand_value(fields[name], depth) for name in names if name in fields}

    def _expand_value(self, value: Any, depth: int) -> Any:
        """`depth` is the number of arrays and objects around `value`."""
        if isinstance(value, str) and value.startswith(self._marker):
            values = self._resolve_reference(value, depth)
            if len(values) != 1:
                raise ExpansionError(f"steps: {value[:100]!r} has several values but is not an array item")
            return values[0]
        if isinstance(value, dict):
            return {name: self._expand_value(item, depth + 1) for name, item in value.items()}
        if not isinstance(value, list):
            return value
        items = []
        for item in value:
            if isinstance(item, str) and item.startswith(self._marker):
                items += self._resolve_reference(item, depth + 1)
            else:
                items.append(self._expand_value(item, depth + 1))
        return items

    def _resolve_reference(self, reference: str, depth: int) -> list[Any]:
        expression = reference.removeprefix(self._marker)
        try:
            if not expression.startswith((VALUES, TEXT)):
                return [self._resolve_member(expression, depth)]
            values = []
            for range_text in expression[1:].split(","):
                if not (match := _RANGE.fullmatch(range_text)):
                    raise ValueError("expected ranges of indexes, such as 0-5,9")
                first, last = int(match[1]), int(match[2] or match[1])
                values += self._select_values(first, last)
                _check_depth(depth, max(self._depths[first : last + 1]), values[first - last - 1 :])
            return ["".join(values)] if expression.startswith(TEXT) else values
        except ExpansionLimitError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise ExpansionError(f"steps: invalid reference {reference[:100]!r}: {error}") from None

    def _resolve_member(self, expression: str, depth: int) -> Any:
        if not (match := _MEMBER_REFERENCE.fullmatch(expression)):
            raise ValueError("expected v or t and ranges of indexes, or p or j and a path")
        [value] = self._select_values(int(match[1]), int(match[1]))
        for segment in match[2].split("/")[1:]:
            value = value[int(segment) if isinstance(value, list) else segment]
        if not expression.startswith(MEMBER):
            if not isinstance(value, str):
                raise TypeError("the member is not a string")
            depth_bound = value.count("[") + value.count("{")
            value = from_json(sanitize_json(value.encode()))
        else:
            depth_bound = self._depths[int(match[1])]
        _check_depth(depth, depth_bound, [value])
        return value

    def _select_values(self, first: int, last: int) -> list[Any]:
        if not first <= last < len(self._values):
            raise IndexError(f"{first}-{last} is not a range of the {len(self._values)} values")
        self.expanded_bytes += self._offsets[last + 1] - self._offsets[first]
        if self.expanded_bytes > MAX_EXPANDED_BYTES:
            raise ExpansionLimitError(f"steps: references expand to more than {MAX_EXPANDED_BYTES:,} bytes")
        return self._values[first : last + 1]


def _check_depth(outer_depth: int, depth_bound: int, values: list[Any]) -> None:
    if outer_depth + depth_bound > MAX_NESTING and outer_depth + _measure_depth(values) - 1 > MAX_NESTING:
        raise ValueError(f"nested more than {MAX_NESTING} deep when expanded")


def _measure_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [item for parent in level for item in (parent.values() if type(parent) is dict else parent)]
    return depth
