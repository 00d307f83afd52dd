"""Converts a finished run with placeholders to the shared form, which is self-contained."""

from bisect import bisect_right
from itertools import accumulate, compress, count
from operator import itemgetter, ne

from pydantic_core import from_json, to_json

from aether._serialization.markers import TRUNCATED
from aether._serialization.serializer import snapshot_value
from aether._sharing.message_table import MessageTable, Reference, interleave_parts, join_values
from aether.limits import MAX_EXPANDED_BYTES
from aether.masking import mask_json, may_contain_secret
from aether.normalization.sharing.expansion import MIN_VALUE_BYTES
from aether.normalization.sharing.references import MEMBER, TEXT, VALUES, format_ranges

_MAX_EXPANDED_BYTES = int(MAX_EXPANDED_BYTES * 0.95)
_get_length = itemgetter(2)

type _Ranges = list[tuple[int, int]]
"""The first and the last index of each range."""


def encode_shared_run(
    table: MessageTable, run_json: bytes, steps_json: bytes, max_characters: int | None = None
) -> bytes:
    """Return the run with its steps and their masked values, each of at most `max_characters`.

    `run_json` has no `steps`. A run in which nothing repeats is returned in the full form.
    """
    run_literals, references = table.split_placeholders(run_json[:-1])
    step_literals, step_references = table.split_placeholders(steps_json)
    run_reference_count = len(references)
    references += step_references
    layout = _Layout(references, table.result_locations if max_characters is None else {})
    values = layout.values
    if may_contain_secret(values_json := b",".join(values)):
        if (values := _mask_values(values, references)) != layout.values and table.result_locations:
            # A message can be masked in a way that removes the path to a result.
            layout = _Layout(references, {})
            values = _mask_values(layout.values, references)
        values_json = b",".join(values)
    if max_characters is not None:
        values = [to_json(snapshot_value(from_json(value), max_characters)) for value in values]
        values_json = b",".join(values)
    if is_repeated := sum(map(_get_length, references)) > len(values):
        replacements = layout.format_references(table.marker, references)
        # An upper bound, which spares most runs the exact sum.
        if (len(values_json) + MIN_VALUE_BYTES * len(values)) * len(references) > _MAX_EXPANDED_BYTES:
            replacements |= _truncate_references(table.marker, references, layout, values)
        parts = list(replacements.values())
    else:
        parts = [layout.expand_reference(reference, values) for reference in references]
    run_json = interleave_parts(run_literals, parts[:run_reference_count])
    steps_json = interleave_parts(step_literals, parts[run_reference_count:])
    if not is_repeated:
        return b'%b,"steps":%b}' % (run_json, steps_json)
    members = (run_json, table.marker.encode(), values_json, steps_json)
    return b'%b,"steps":{"marker":"%b","values":[%b],"items":%b}}' % members


class _Layout:
    """Orders the values so that each list is a few ranges, however the run interleaved its conversations.

    A message that occurs twice in one list is stored twice. Otherwise each "yes" would add two ranges to all
    later steps, and the run would grow with the square of its length.
    """

    def __init__(self, references: list[Reference], result_locations: dict[bytes, tuple[bytes, str]]) -> None:
        self.values: list[bytes] = []
        self._indexes: dict[bytes, int] = {}
        self._ranges: dict[int, _Ranges] = {}
        """By the id of a reference's list."""
        self._paths: dict[int, str] = {}
        indexes, ranges = self._indexes, self._ranges
        for kind, items, length in sorted(references, key=_get_length, reverse=True):
            if (key := id(items)) in ranges:
                continue
            first_item = items[0]
            if kind == MEMBER and (location := result_locations.get(first_item)) and location[0] in indexes:
                first_item, self._paths[key] = location
            if length == 1 and (index := indexes.get(first_item)) is not None:
                ranges[key] = [(index, index)]
            else:
                ranges[key] = self._add_values(items[:length])

    def get_ranges(self, reference: Reference) -> _Ranges:
        _, items, remaining_count = reference
        ranges: _Ranges = []
        for first, last in self._ranges[id(items)]:
            if remaining_count <= last - first + 1:
                return [*ranges, (first, first + remaining_count - 1)]
            ranges.append((first, last))
            remaining_count -= last - first + 1
        return ranges

    def format_references(self, marker: str, references: list[Reference]) -> dict[int, bytes]:
        """Return each reference as JSON, by its index."""
        formatted = {}
        for index, reference in enumerate(references):
            kind, items, length = reference
            first, last = self._ranges[id(items)][0]
            if kind == MEMBER:
                path = self._paths.get(id(items))
                expression = f"{MEMBER}{first}/{path}" if path else f"{VALUES}{first}"
            elif length == 1:
                expression = f"{kind}{first}"
            elif first + length - 1 <= last:
                expression = f"{kind}{first}-{first + length - 1}"
            else:
                expression = kind + format_ranges(self.get_ranges(reference))
            formatted[index] = f'"{marker}{expression}"'.encode()
        return formatted

    def expand_reference(self, reference: Reference, values: list[bytes]) -> bytes:
        ranges = self.get_ranges(reference)
        return join_values(
            reference[0], [value for first, last in ranges for value in values[first : last + 1]]
        )

    def _add_values(self, items: list[bytes]) -> _Ranges:
        values, indexes = self.values, self._indexes
        if indexes.keys().isdisjoint(items):
            first = len(values)
            values += items
            indexes.update(zip(items[::-1], range(len(values) - 1, -1, -1), strict=False))
            return [(first, len(values) - 1)]
        ranges: _Ranges = []
        position = 0
        while position < len(items):
            first = indexes.get(items[position], -1)
            is_in_list = any(start <= first <= end for start, end in ranges)
            if first < 0 or is_in_list:
                first = len(values)
                values.append(items[position])
                indexes.setdefault(items[position], first)
            length = _count_common_items(items[position:], values[first:]) if first < len(values) - 1 else 1
            position += length
            start = ranges.pop()[0] if ranges and ranges[-1][1] + 1 == first else first
            ranges.append((start, first + length - 1))
        return ranges


def _count_common_items(left: list[bytes], right: list[bytes]) -> int:
    return next(compress(count(), map(ne, left, right, strict=False)), min(len(left), len(right)))


def _mask_values(values: list[bytes], references: list[Reference]) -> list[bytes]:
    """A text is masked as a whole before it is split, so its pieces are left unchanged."""
    pieces = set().union(*(items for kind, items, _ in references if kind == TEXT))
    # In an array, since `mask_json` treats an object as a record, whose policy it does not mask.
    return [value if value in pieces else mask_json(b"[%b]" % value)[1:-1] for value in values]


def _truncate_references(
    marker: str, references: list[Reference], layout: _Layout, values: list[bytes]
) -> dict[int, bytes]:
    """Return, by index, the references that keep only their last values to meet the expansion limit."""
    ranges = list(map(layout.get_ranges, references))
    offsets = [0, *accumulate(max(len(value), MIN_VALUE_BYTES) for value in values)]
    sizes = [sum(offsets[last + 1] - offsets[first] for first, last in selection) for selection in ranges]
    if sum(sizes) <= _MAX_EXPANDED_BYTES:
        return {}
    # Half of the limit goes to the latest references, which stay whole. The others share the rest equally.
    whole_count = bisect_right(list(accumulate(reversed(sizes))), _MAX_EXPANDED_BYTES // 2)
    max_bytes = _MAX_EXPANDED_BYTES // 2 // len(references)
    truncated = {}
    for index, (kind, _, length) in enumerate(references[: len(references) - whole_count]):
        if sizes[index] <= max_bytes:
            continue
        first, last = ranges[index][-1]
        first = max(first, bisect_right(offsets, offsets[last + 1] - max_bytes))
        if kind == VALUES and first <= last:
            notice = f"{TRUNCATED} {length - (last - first + 1)} earlier messages"
            truncated[index] = to_json([notice, marker + kind + format_ranges([(first, last)])])[1:-1]
        else:
            truncated[index] = to_json(TRUNCATED)
    return truncated
