"""An index of what users and tools have shown so far in a run or session."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from aether.normalization.provenance.documents import Document, Query
from aether.normalization.provenance.result_fields import list_fields, list_scalars
from aether.normalization.provenance.tokens import FIELD_SEPARATOR, iterate_grouped_numbers

type SourceKind = Literal["input", "field", "text"]
"""A user's message, a whole field of a tool's result, or only a part of a longer text in a result."""

MIN_PASSAGE_WORDS = 25
MAX_SCANNED_VALUES = 100
"""Scanning for this many values costs about as much as the inverted index, which later lookups use."""
_MIN_QUOTED_LENGTH = 40
_QUOTABLE_RESULT_COUNT = 8
_MAX_VERIFIED_DOCUMENTS = 100
"""The oldest and the newest for one lookup, so that a run whose results share words takes linear time."""


class Source(NamedTuple):
    kind: SourceKind
    tool: str | None = None
    step_id: str | None = None
    run_id: str | None = None
    is_passage: bool = False
    """The text has at least MIN_PASSAGE_WORDS words, unlike a status line or a list of names."""


@dataclass(slots=True)
class _Entry:
    source: Source
    document: Document
    arguments: Any = None
    argument_document: Document | None = None

    def find_source(self, query: Query) -> Source | None:
        fields = self.document.select_fields(query)
        if not fields or not (matches := list(filter(query.is_in_field, fields))):
            return None
        kind, tool, step_id, run_id, _ = self.source
        if kind == "input":
            return self.source
        self.argument_document = self.argument_document or Document(list_scalars(self.arguments))
        if any(map(query.is_in_field, self.argument_document.select_fields(query))):
            return None
        if any(map(query.is_whole_field, fields)):
            return Source("field", tool, step_id, run_id)
        is_passage = any(text.count(" ") + 1 >= MIN_PASSAGE_WORDS for text in matches)
        return Source(kind, tool, step_id, run_id, is_passage)


@dataclass(slots=True)
class _Lookup:
    """The sources of one value among the first `entry_count` entries."""

    query: Query
    entry_count: int = 0
    sources: dict[tuple[str, str | None], Source] = field(default_factory=dict)


class _InvertedIndex:
    def __init__(self) -> None:
        self._entry_count = 0
        self._indexes_by_token: defaultdict[str, list[int]] = defaultdict(list)
        self._indexes_by_number: defaultdict[str, list[int]] = defaultdict(list)
        self._texts_without_number_index: list[tuple[int, str]] = []

    def add_new_entries(self, entries: list[_Entry]) -> None:
        for index in range(self._entry_count, len(entries)):
            text = entries[index].document.join_tokens()
            for token in set(text.split(" ")):
                self._indexes_by_token[token].append(index)
            self._texts_without_number_index.append((index, text))
        self._entry_count = len(entries)

    def list_candidates(self, query: Query) -> list[int]:
        postings: list[Sequence[int]] = [
            min([self._indexes_by_token.get(token, ()) for token in spelling.split(" ")], key=len)
            for spelling in query.spellings
        ]
        if number := query.number:
            self._index_grouped_numbers()
            postings += (self._indexes_by_token.get(number, ()), self._indexes_by_number.get(number, ()))
        limit = _MAX_VERIFIED_DOCUMENTS
        return sorted({index for indexes in postings for index in (*indexes[:limit], *indexes[-limit:])})

    def _index_grouped_numbers(self) -> None:
        """On demand, because most runs pass no such number."""
        for index, text in self._texts_without_number_index:
            for number in set(iterate_grouped_numbers(text)):
                self._indexes_by_number[number].append(index)
        self._texts_without_number_index.clear()


class SourceIndex:
    """Add messages and results in order, and look up a call's arguments before adding its result."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._inverted_index = _InvertedIndex()
        self._lookups: dict[tuple[type, str | float], _Lookup] = {}
        self._recent_results: deque[str] = deque(maxlen=_QUOTABLE_RESULT_COUNT)

    def add_input(self, text: str, step_id: str | None = None, run_id: str | None = None) -> None:
        """Add what a user said. A result that an application pasted into the message is not input."""
        self._entries.append(_Entry(Source("input", None, step_id, run_id), self._read_input(text)))

    def format_input_tokens(self, text: str) -> str:
        """Return a string that contains " SPELLING " for each value that `add_input(text)` would add."""
        tokens_text = self._read_input(text).join_tokens()
        numbers = [f" {number} " for number in sorted(set(iterate_grouped_numbers(tokens_text)))]
        return "|".join([tokens_text.replace(FIELD_SEPARATOR, "|"), *numbers])

    def add_result(
        self, tool: str, result: str, arguments: Any, step_id: str | None = None, run_id: str | None = None
    ) -> None:
        """Add a tool's result. It is no source for a value that is in the call's own `arguments`."""
        self.add_quotable_result(result)
        self._entries.append(
            _Entry(Source("text", tool, step_id, run_id), Document(list_fields(result)), arguments)
        )

    def add_quotable_result(self, result: str) -> None:
        """Exclude `result` from the input that follows, without making it a source."""
        if len(result) >= _MIN_QUOTED_LENGTH:
            self._recent_results.append(result.strip())

    def find_sources(self, value: str | float) -> list[Source]:
        """Return the sources that hold all of `value`, oldest first, with one for each kind and tool."""
        if (lookup := self._lookups.get(key := (type(value), value))) is None:
            lookup = self._lookups[key] = _Lookup(Query(value))
        if lookup.entry_count < len(self._entries):
            for entry in self._select_new_entries(lookup):
                if source := entry.find_source(lookup.query):
                    lookup.sources.setdefault((source.kind, source.tool), source)
            lookup.entry_count = len(self._entries)
        return list(lookup.sources.values())

    def _select_new_entries(self, lookup: _Lookup) -> Iterable[_Entry]:
        entries, start = self._entries, lookup.entry_count
        if len(self._lookups) <= MAX_SCANNED_VALUES and len(entries) <= 2 * _MAX_VERIFIED_DOCUMENTS:
            return entries[start:]
        self._inverted_index.add_new_entries(entries)
        return [
            entries[index] for index in self._inverted_index.list_candidates(lookup.query) if index >= start
        ]

    def _read_input(self, text: str) -> Document:
        for result in self._recent_results:
            text = text.replace(result, " ")
        return Document(list_fields(text))
