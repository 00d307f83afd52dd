"""Alignment of two sequences of names along a longest common subsequence (LCS)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence


def align_sequences(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int | None, int | None]]:
    """Yield `(old_index, new_index)` pairs in order. An index is None if that sequence lacks the item.

    difflib misaligns long sequences with few distinct values, or takes cubic time on them, so this uses the
    bit-parallel LCS algorithm. Bit j of `rows[i]` is set if the LCS of `new[-i:]` with the last j + 1 items
    of `old` is no longer than with the last j.
    """
    match_masks: defaultdict[str, int] = defaultdict(int)
    for bit, name in enumerate(reversed(old)):
        match_masks[name] |= 1 << bit
    all_bits = (1 << len(old)) - 1
    rows = [all_bits]
    for name in reversed(new):
        matches = rows[-1] & match_masks[name]
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & all_bits)

    old_index = new_index = 0
    while old_index < len(old) or new_index < len(new):
        old_remaining, new_remaining = len(old) - old_index, len(new) - new_index
        if old_remaining and new_remaining and old[old_index] == new[new_index]:
            yield old_index, new_index
            old_index += 1
            new_index += 1
        elif old_remaining and rows[new_remaining] >> (old_remaining - 1) & 1:
            yield old_index, None
            old_index += 1
        else:
            yield None, new_index
            new_index += 1
