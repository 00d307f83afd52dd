"""Splits JSON text after each object in an array, so that a growing conversation repeats its pieces."""

import re
from bisect import bisect_left
from typing import NamedTuple

_OBJECT_END = re.compile(r'\}(?=,\s*\{\s*"|\s*\])')


class SplitText(NamedTuple):
    text: str
    end_offsets: list[int]
    values: list[bytes]
    """Each piece as a JSON string."""

    def count_common_pieces(self, text: str) -> int:
        return bisect_left(self.end_offsets, True, key=lambda end: not text.startswith(self.text[:end]))


def find_end_offsets(text: str, start: int) -> list[int]:
    """Return the end offset of each piece after `start`."""
    offsets = [match.end() for match in _OBJECT_END.finditer(text, start)]
    return [*offsets, len(text)] if start < len(text) else offsets
