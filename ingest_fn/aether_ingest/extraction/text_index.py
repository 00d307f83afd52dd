"""A run's previews and the index of its content, as rows of `aether.run_texts` and `aether.text_segments`.

Each turn of the history that a run received is a segment, which the run of that turn has already stored.

`word_hashes` has the CRC-32 of each distinct word, and a GIN index. `word_sequence` has one character for
each word of the text, so a phrase is a substring of it. `signature` is a blocked Bloom filter of the adjacent
word pairs, which rejects most segments that have a phrase's words but not the phrase. `search/predicates.sql`
mirrors these encodings.
"""

import re
from array import array
from collections.abc import Iterable
from functools import cache
from itertools import cycle, pairwise
from typing import TypedDict
from zlib import crc32

from pydantic_core import from_json, to_json

from aether.normalization.messages import Message, get_previews, get_searchable_texts
from aether.text_search import fold_text, fold_texts
from aether_ingest.extraction.segment_cache import SegmentCache

MAX_CACHED_BYTES = 8_000_000
SIGNATURE_BITS_PER_TERM = 10
MAX_SIGNATURE_BLOCKS = 512  # A larger run has more false positives, which verification rejects.
# Below the surrogates. In a run with more distinct words than this, several words share a code.
_CODE_COUNT = 55000
_PATTERN_MULTIPLIERS = (40503, 30011, 20929, 51787, 11689)
_MAX_JSON_ENCODINGS = 4
_JSON_STARTS = ("{", "[", '"')
_ESCAPE = r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])'
_ESCAPES = re.compile(f"({_ESCAPE}(?:{_ESCAPE})*+)")  # `re` scans quickly only for a literal prefix.


class TextSegment(TypedDict):
    """An array is a Postgres literal, which Postgres parses faster than a JSON array."""

    signature: str
    word_hashes: str
    word_sequence: str


class TextIndex(TypedDict):
    input_preview: str | None
    output_preview: str | None
    segments: list[TextSegment]
    user_message_count: int
    turn_count: int
    """The steps that received a user message. The first receives the whole history, which is one turn."""


@cache
def _get_bit_patterns() -> list[int]:
    return [
        sum({1 << (number * multiplier % 65521 % 64) for multiplier in _PATTERN_MULTIPLIERS})
        for number in range(1, 4097)
    ]


@cache
def _get_word_codes() -> str:
    return "".join([chr(1 + position % _CODE_COUNT) for position in range(1, _CODE_COUNT + 1)])


def _decode_escapes(escapes: str) -> str:
    try:
        return str(from_json(f'"{escapes}"'))
    except ValueError:  # a lone surrogate
        return " "


def unescape_json(text: str) -> str:
    """Decode the escapes of a JSON text, and of JSON that is nested in its strings."""
    for _ in range(_MAX_JSON_ENCODINGS if "\\" in text else 0):
        has_nested_json = '{\\"' in text or '[\\"' in text
        pieces = _ESCAPES.split(text)
        decoded = {escapes: _decode_escapes(escapes) for escapes in set(pieces[1::2])}
        pieces[1::2] = map(decoded.__getitem__, pieces[1::2])
        text = "".join(pieces)
        if not has_nested_json:
            break
    return text


def is_json_text(text: str) -> bool:
    return text.startswith(_JSON_STARTS)


def _split_distinct_parts(texts: Iterable[str]) -> list[str]:
    """JSON is split into its keys and values, many of which repeat."""
    parts: list[str] = []
    for text in texts:
        if not is_json_text(text):
            parts.append(text)
        elif "\\" in text or not text.endswith(("}", "]")):
            parts.append(unescape_json(text))
        else:
            parts += text.split('"')
    return list(dict.fromkeys(parts))


def _build_signature(terms: set[int]) -> array[int]:
    block_count = min(len(terms) * SIGNATURE_BITS_PER_TERM // 64 + 1, MAX_SIGNATURE_BLOCKS)
    blocks, patterns = [0] * block_count, _get_bit_patterns()
    for term in terms:
        blocks[(term >> 12) % block_count] |= patterns[term & 4095]
    return array("Q", blocks)


def _format_signed_array(values: array[int]) -> str:
    signed_values = array(values.typecode.lower(), values.tobytes()).tolist()
    return "{" + to_json(signed_values)[1:-1].decode() + "}"


def _build_segment(texts: list[str]) -> TextSegment:
    parts = _split_distinct_parts(texts)
    # A part that is one word, as most keys and ids are, cannot contain a phrase.
    single_words = {part: None for part in parts if part.isalnum() and part.isascii()}
    words = fold_texts([part for part in parts if part not in single_words]).split()
    hashes = list(map(crc32, words))
    single_hashes = map(crc32, fold_text(" ".join(single_words)).split())
    codes = dict(zip(dict.fromkeys([*hashes, *single_hashes]), cycle(_get_word_codes())))
    pair_hashes = set(map(crc32, words[1:], hashes, strict=False))  # the CRC-32 of the two words concatenated
    return {
        "signature": _format_signed_array(_build_signature(pair_hashes)),
        "word_hashes": _format_signed_array(array("I", list(codes))),
        "word_sequence": "".join(map(codes.__getitem__, hashes)),
    }


_segment_cache = SegmentCache(_build_segment, MAX_CACHED_BYTES)


def _split_received_turns(transcript: list[Message]) -> list[list[Message]]:
    """Split before each user message that was received together with the first one."""
    indexes = [index for index, message in enumerate(transcript) if message.role == "user"]
    starts = [index for index in indexes[1:] if transcript[index].step_id == transcript[indexes[0]].step_id]
    return [transcript[start:end] for start, end in pairwise([0, *starts, len(transcript)])]


def _build_segments(transcript: list[Message], tenant_id: str | None) -> list[TextSegment]:
    turns = list(map(get_searchable_texts, _split_received_turns(transcript)))
    if tenant_id is None or len(turns) == 1:
        return list(map(_build_segment, turns))
    return [_segment_cache.get_segment(tenant_id, texts) for texts in turns]


def build_text_index(transcript: list[Message], tenant_id: str | None = None) -> TextIndex:
    """With `tenant_id`, reuse the segments of turns that this process has recently indexed."""
    # JSON inside a string can encode NUL, which Postgres rejects.
    input_preview, output_preview = (text and text.replace("\x00", " ") for text in get_previews(transcript))
    user_step_ids = [message.step_id for message in transcript if message.role == "user"]
    return {
        "input_preview": input_preview,
        "output_preview": output_preview,
        "segments": _build_segments(transcript, tenant_id),
        "user_message_count": len(user_step_ids),
        "turn_count": len(set(user_step_ids)),
    }
