import random
from functools import cache

from aether_dashboard.components.sequence_alignment import align_sequences


@cache
def compute_lcs_length(left, right):
    if not (left and right):
        return 0
    if left[0] == right[0]:
        return 1 + compute_lcs_length(left[1:], right[1:])
    return max(compute_lcs_length(left[1:], right), compute_lcs_length(left, right[1:]))


def test_single_insertion_in_long_periodic_sequence_is_only_difference():
    names = ["plan", "search", "read"] * 700
    pairs = align_sequences(names, [*names[:4], "wire", *names[4:]])
    assert [pair for pair in pairs if None in pair] == [(None, 4)]


def test_alignment_preserves_order_and_matches_longest_common_subsequence():
    rng = random.Random(0)
    for _ in range(300):
        old, new = ("".join(rng.choices("xyz", k=rng.randrange(10))) for _ in range(2))
        pairs = list(align_sequences(old, new))
        for side, names in enumerate((old, new)):
            assert [pair[side] for pair in pairs if pair[side] is not None] == list(range(len(names)))
        matched_pairs = [pair for pair in pairs if None not in pair]
        assert all(old[old_index] == new[new_index] for old_index, new_index in matched_pairs)
        assert len(matched_pairs) == compute_lcs_length(old, new)
