"""Holds each message, system prompt and tool definition of an open run once, as JSON.

In a step's JSON, a placeholder string stands for a list of messages or a text. `shared_form` replaces the
placeholders when the run ends. There is no lock, since each change is one atomic operation on a dict, or is
made to a list that the thread has first removed from one.
"""

import os
import re
from collections.abc import Callable
from itertools import count
from typing import Any

from pydantic_core import to_json

from aether._serialization.serializer import MAX_VALUE_CHARS
from aether._sharing.fingerprints import compute_fingerprint, has_prefix, remove_suffix
from aether._sharing.json_text_pieces import SplitText, find_end_offsets
from aether.normalization.sharing.references import MEMBER, TEXT, VALUES

_MAX_RECENT_ENTRIES = 32
"""The number of concurrent conversations in a run that are recognized by their prefix."""
_EDITED_SUFFIX_LENGTHS = (1, 4)
"""Most edits are to the last items of a list, as when a cache breakpoint moves."""
_COMPARED_START_BYTES = 64
_PAIR_START = re.compile(rb'\["(?:system|user|human|assistant|ai|tool)",')

type Reference = tuple[str, list[bytes], int]
"""A kind, a list of values and the length of its prefix. Later references may extend the same list."""
type _History = tuple[bytes, list[bytes]]
"""A list as it was last recorded: its fingerprint and its values."""


class MessageTable:
    """Each `add_` method returns a placeholder, or None if the value is to be recorded without sharing."""

    def __init__(self, encode_value: Callable[[Any, bool], bytes], max_bytes: int) -> None:
        """`encode_value` takes a value, and whether that is known to have only built-in types."""
        self.marker = f"@shared{os.urandom(6).hex()}:"
        self.byte_count = 0
        self.result_locations: dict[bytes, tuple[bytes, str]] = {}
        """For a tool's result, the message that repeats it and the path in that message."""
        self._encode_value, self._max_bytes = encode_value, max_bytes
        self._placeholder_start = b'"' + self.marker.encode()
        self._references: dict[int, Reference] = {}
        self._reference_numbers = count()
        self._values: dict[bytes, bytes] = {}
        self._values_by_fingerprint: dict[bytes, bytes] = {}
        self._values_by_prompt: dict[str, list[bytes]] = {}
        self._pending_results: dict[str, bytes] = {}
        self._recent_histories: dict[int, _History] = {}
        self._recent_texts: dict[int, SplitText] = {}

    def add_list(self, items: tuple[Any, ...]) -> str | None:
        """Copy only the items that follow an unchanged prefix, or else only those that are new."""
        fingerprint, is_builtin = compute_fingerprint(items)
        values = self._take_prefix(fingerprint, items) if fingerprint else []
        # The first lists have nothing to be compared with, and a run of one model call has no others.
        is_rearranged = not values and len(self._recent_histories) > 1
        for item in items[len(values) :]:
            value = self._copy_moved_item(item) if is_rearranged else self._copy_value(item, is_builtin)
            # The masking of any other item can depend on its neighbours.
            if self.byte_count > self._max_bytes or not (value[:1] == b"{" or _PAIR_START.match(value)):
                return None
            if self._pending_results and type(item) is dict:
                self._locate_results(item, value)
            values.append(value)
        _add_recent(self._recent_histories, id(values), (fingerprint or b"\0", values))
        return self._add_reference(VALUES, values)

    def add_message(self, message: Any) -> str:
        return self._add_reference(VALUES, [self._copy_value(message, False)])

    def add_prompt(self, text: str) -> str:
        if (values := self._values_by_prompt.get(text)) is None:
            values = self._values_by_prompt[text] = [self._copy_value(text, True)]
        return self._add_reference(VALUES, values)

    def add_result(self, text: str) -> str:
        """Add a step's output, which a message of the next model call may repeat as its content."""
        value = self._pending_results[text] = self._copy_value(text, True)
        return self._add_reference(MEMBER, [value])

    def add_json_text(self, text: str) -> str | None:
        """The pieces of `text` are not masked or truncated."""
        end_offsets: list[int] = []
        values: list[bytes] = []
        for previous in list(self._recent_texts.values()):
            if (piece_count := previous.count_common_pieces(text)) > len(values):
                end_offsets, values = previous.end_offsets[:piece_count], previous.values[:piece_count]
        start = end_offsets[-1] if end_offsets else 0
        for end in find_end_offsets(text, start):
            if end - start > MAX_VALUE_CHARS or self.byte_count > self._max_bytes:
                return None
            values.append(self._add_piece(text[start:end]))
            end_offsets.append(start := end)
        # Keyed by the first piece, so that a conversation's text replaces its previous one.
        _add_recent(self._recent_texts, id(values[0]), SplitText(text, end_offsets, values))
        return self._add_reference(TEXT, values)

    def split_placeholders(self, encoded: bytes) -> tuple[list[bytes], list[Reference]]:
        """Return the JSON around the placeholders in `encoded`, and their references."""
        first_part, *parts = encoded.split(self._placeholder_start)
        literals, references = [first_part], []
        for part in parts:
            number, _, literal = part.partition(b'"')
            literals.append(literal)
            references.append(self._references[int(number)])
        return literals, references

    def expand_json(self, encoded: bytes) -> bytes:
        """Replace each placeholder in `encoded` with the JSON that it stands for."""
        if self._placeholder_start not in encoded:
            return encoded
        literals, references = self.split_placeholders(encoded)
        expanded = [join_values(kind, values[:length]) for kind, values, length in references]
        return interleave_parts(literals, expanded)

    def clear_caches(self) -> None:
        """Release all that `expand_json` does not need."""
        self._values, self._values_by_fingerprint, self._values_by_prompt = {}, {}, {}
        self._pending_results, self._recent_histories, self._recent_texts = {}, {}, {}

    def _take_prefix(self, fingerprint: bytes, items: tuple[Any, ...]) -> list[bytes]:
        """Return the values of a prefix of `items` that a recent list has too, for the caller to extend."""
        histories = self._recent_histories
        recent_entries = list(histories.items())[::-1]
        for key, history in recent_entries:
            if has_prefix(fingerprint, history[0]) and histories.pop(key, None) is history:
                return history[1]
        start = fingerprint[:_COMPARED_START_BYTES]
        similar_entries = [entry for entry in recent_entries if entry[1][0].startswith(start)]
        for key, (previous_fingerprint, values) in similar_entries[:2]:
            for suffix_length in _EDITED_SUFFIX_LENGTHS:
                length = min(len(values), len(items) + 1) - suffix_length
                # Another conversation can start with the same system prompt.
                if length > 1 and has_prefix(
                    previous_fingerprint, remove_suffix(fingerprint, items[length:])
                ):
                    histories.pop(key, None)
                    return values[:length]
        return []

    def _copy_moved_item(self, item: Any) -> bytes:
        fingerprint, is_builtin = compute_fingerprint((item,))
        if fingerprint is None:
            return self._copy_value(item, False)
        values = self._values_by_fingerprint
        return values.get(fingerprint) or values.setdefault(fingerprint, self._copy_value(item, is_builtin))

    def _copy_value(self, item: Any, is_builtin: bool) -> bytes:
        encoded = self._encode_value(item, is_builtin)
        if (value := self._values.setdefault(encoded, encoded)) is encoded:
            self.byte_count += len(encoded)
        return value

    def _add_piece(self, piece: str) -> bytes:
        encoded = to_json(piece)
        self.byte_count += 0 if encoded in self._values else len(encoded)
        return self._values.setdefault(encoded, encoded)

    def _locate_results(self, message: dict[Any, Any], value: bytes) -> None:
        """Find pending results in the forms of OpenAI's two APIs and of Anthropic's."""
        name = "content" if "content" in message else "output"
        content = message.get(name)
        if type(content) is list:
            blocks = ((index, block) for index, block in enumerate(content) if type(block) is dict)
            members = [(f"{name}/{index}/content", block.get("content")) for index, block in blocks]
        else:
            members = [(name, content)]
        for path, text in members:
            # A large message may have been truncated differently from the result.
            if type(text) is str and (result := self._pending_results.pop(text, None)) and result in value:
                self.result_locations[result] = value, path

    def _add_reference(self, kind: str, values: list[bytes]) -> str:
        number = next(self._reference_numbers)
        self._references[number] = kind, values, len(values)
        return f"{self.marker}{number}"


def join_values(kind: str, values: list[bytes]) -> bytes:
    if kind == TEXT:
        return b'"%b"' % b"".join([value[1:-1] for value in values])
    return b",".join(values)


def interleave_parts(literals: list[bytes], replacements: list[bytes]) -> bytes:
    """Join `literals` with one of `replacements` between each two."""
    parts = literals + replacements
    parts[::2], parts[1::2] = literals, replacements
    return b"".join(parts)


def _add_recent[T](recent: dict[int, T], key: int, entry: T) -> None:
    recent[key] = entry
    if len(recent) > _MAX_RECENT_ENTRIES:
        for oldest_key in list(recent)[:-_MAX_RECENT_ENTRIES]:
            recent.pop(oldest_key, None)
