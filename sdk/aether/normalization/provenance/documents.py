"""Finds a value in the fields of a message or a result.

Tokenizing is slow, so a substring search first selects the few fields that can contain the value.
"""

from collections.abc import Iterator
from string import ascii_lowercase, digits

from aether.normalization.provenance.tokens import (
    FIELD_SEPARATOR,
    compact_number,
    fold_spelling,
    iterate_grouped_numbers,
    list_spellings,
    list_tokens,
)

_SPACED_SEPARATOR = f" {FIELD_SEPARATOR} "
_SEPARATOR_BYTE = FIELD_SEPARATOR.encode()
_WORD_BYTES = f"{ascii_lowercase}{digits}_{FIELD_SEPARATOR}".encode()
_OTHER_BYTES_TO_SPACES = bytes(code if code in _WORD_BYTES else ord(" ") for code in range(256))
_NON_DIGIT_BYTES = bytes(code for code in range(256) if chr(code) not in digits + FIELD_SEPARATOR)


def _encode_words(folded_text: str) -> bytes:
    """Replace all but ASCII words with spaces. The words of a token are also words of a text that has it."""
    return folded_text.encode("ascii", "replace").translate(_OTHER_BYTES_TO_SPACES)


def _select_longest_word(spelling: str) -> bytes:
    words = _encode_words(spelling).split()
    return b" %b " % max(words, key=len) if words else b""


class Query:
    """A value to look up. Each `field` argument is a field's tokens, joined by spaces."""

    def __init__(self, value: str | float) -> None:
        self.spellings = list_spellings(value)
        self.number = compact_number(self.spellings[0]) if self.spellings and isinstance(value, str) else None
        self.words = set(map(_select_longest_word, self.spellings))
        self.digits = _encode_words(self.number).translate(None, _NON_DIGIT_BYTES) if self.number else None

    def is_in_field(self, field: str) -> bool:
        field = f" {field} "
        for spelling in self.spellings:
            if f" {spelling} " in field:
                return True
        number = self.number
        return number is not None and (f" {number} " in field or number in iterate_grouped_numbers(field))

    def is_whole_field(self, field: str) -> bool:
        return field in self.spellings or (self.number is not None and compact_number(field) == self.number)


class Document:
    def __init__(self, fields: list[str]) -> None:
        if FIELD_SEPARATOR in "".join(fields):
            fields = [field.replace(FIELD_SEPARATOR, " ") for field in fields]
        self._fields = fields
        self._words = _encode_words(fold_spelling(f" {_SPACED_SEPARATOR.join(fields)} "))
        self._digits: bytes | None = None
        self._tokenized_fields: dict[int, str] = {}

    def join_tokens(self) -> str:
        """Return all tokens between spaces, with the token FIELD_SEPARATOR between two fields."""
        return f" {' '.join(list_tokens(FIELD_SEPARATOR.join(self._fields)))} "

    def select_fields(self, query: Query) -> list[str]:
        """Return the tokens of each field that contains or equals the value, and of a few others."""
        indexes: list[int] = []
        for word in query.words:
            if word in self._words:
                indexes += _find_field_indexes(self._words, word)
        if query.digits is not None:
            if self._digits is None:
                self._digits = self._words.translate(None, _NON_DIGIT_BYTES)
            if query.digits in self._digits:
                indexes += _find_field_indexes(self._digits, query.digits)
        return list(map(self._tokenize_field, set(indexes))) if indexes and self._fields else []

    def _tokenize_field(self, index: int) -> str:
        if index not in self._tokenized_fields:
            self._tokenized_fields[index] = " ".join(list_tokens(self._fields[index]))
        return self._tokenized_fields[index]


def _find_field_indexes(text: bytes, substring: bytes) -> Iterator[int]:
    index = start = 0
    while (offset := text.find(substring, start)) >= 0:
        index += text.count(_SEPARATOR_BYTE, start, offset)
        yield index
        index, start = index + 1, text.find(_SEPARATOR_BYTE, offset) + 1
        if not start:
            return
