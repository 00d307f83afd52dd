"""Orders the values of a run so that each history is a few ranges of indexes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from aether.normalization.sharing.references import format_ranges

MAX_DUPLICATED_BYTES = 1_000
"""A value up to this size that one history repeats is stored again. Referring to its first occurrence would
add two ranges to every later history, which grows quadratically."""


@dataclass(slots=True, eq=False)
class _Segment:
    """Values that have consecutive indexes."""

    values: list[bytes] = field(default_factory=list)
    offset: int = 0


class Reference:
    """A placeholder for a sequence of encoded values, whose indexes `order_values` assigns."""

    __slots__ = ("kind", "path", "ranges", "values")

    def __init__(self, kind: str, values: list[bytes], path: str = "") -> None:
        self.kind, self.values, self.path = kind, values, path
        self.ranges: list[tuple[_Segment, int, int]] = []

    def format_text(self, marker: str) -> str:
        ranges = [(segment.offset + start, segment.offset + end - 1) for segment, start, end in self.ranges]
        return marker + self.kind + format_ranges(ranges) + self.path


def order_values(references: Iterable[Reference]) -> list[bytes]:
    """Return the table of values, and resolve each of `references` against it.

    The longest sequence is laid out first, so that its prefixes are one range each, also if several
    conversations are interleaved or each request ends with a message of its own.
    """
    table = _Table()
    for reference in sorted(references, key=lambda reference: -len(reference.values)):
        reference.ranges = table.add_sequence(reference.values)
    values: list[bytes] = []
    for segment in table.segments:
        segment.offset = len(values)
        values += segment.values
    return values


class _Table:
    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        self._locations: dict[bytes, tuple[_Segment, int]] = {}

    def add_sequence(self, values: list[bytes]) -> list[tuple[_Segment, int, int]]:
        """Return the segment, start and end of each range of `values`."""
        ranges = []
        added: set[bytes] = set()
        index = 0
        while index < len(values):
            if values[index] not in self._locations:
                self.segments.append(_Segment([values[index]]))
                self._locations[values[index]] = (self.segments[-1], 0)
            segment, start = self._locations[values[index]]
            end = start + _count_matches(segment.values, start, values, index)
            added.update(values[index : index + end - start])
            index += end - start
            while end == len(segment.values) and index < len(values):
                value = values[index]
                if value not in self._locations:
                    self._locations[value] = (segment, end)
                elif len(value) > MAX_DUPLICATED_BYTES or value not in added:
                    break
                segment.values.append(value)
                added.add(value)
                index, end = index + 1, end + 1
            ranges.append((segment, start, end))
        return ranges


def _count_matches(stored: list[bytes], stored_start: int, values: list[bytes], start: int) -> int:
    limit = min(len(stored) - stored_start, len(values) - start)
    # Only for the first range, because slicing for each of many ranges would take quadratic time.
    if start == 0 and stored[stored_start : stored_start + limit] == values[:limit]:
        return limit
    count = 1
    while count < limit and stored[stored_start + count] == values[start + count]:
        count += 1
    return count
