"""The arguments of a text search, and the text that history items take from their transcripts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypedDict

from pydantic_core import from_json

from aether.normalization.messages import (
    Message,
    build_transcript,
    get_opening_and_answer,
    get_searchable_texts,
    parse_messages,
)
from aether.normalization.sharing.expansion import expand_run
from aether.normalization.spans.attributes import parse_json_string
from aether.text_search import parse_query
from aether.wire.history import parse_stored_run
from aether_ingest.archive.reading import resolve_bodies
from aether_ingest.archive.storage import ArchiveError
from aether_ingest.database import Database, Operation
from aether_ingest.extraction.search_terms import build_search_query
from aether_ingest.extraction.snippets import build_snippet
from aether_ingest.operations import WorkflowKey

type Phrases = list[list[str]]


class _Alternative(TypedDict, total=False):
    terms: str
    phrases: Phrases


class TextFilters(TypedDict):
    phrases: Phrases | None
    """An empty list matches no run."""
    alternatives: list[_Alternative] | None
    """A run must match one of these, each of which overrides the other filters' keys."""
    snippet_query: str


class _ContentArguments(WorkflowKey):
    run_ids: list[str]


class _MatchingValueArguments(_ContentArguments):
    words: list[str]


_MAX_TRANSCRIPTS_FOR_SNIPPETS = 10
LIST_MATCHING_VALUES = Operation[_MatchingValueArguments, list[list[str]]]("matching_values")
READ_RUN_CONTENTS = Operation[_ContentArguments, list[Any]]("run_contents")


def _parse_phrases(query: str) -> Phrases:
    return [[word.decode() for word in phrase] for phrase in parse_query(query)]


def build_text_filters(text: str, q: str, terms: str | None) -> TextFilters:
    """`text` must match the content. `q` must match either the content, or the ids, names and errors."""
    phrases = _parse_phrases(text) if text.strip() else None
    alternatives: list[_Alternative] | None = None
    if q.strip():
        alternatives = []
        if (q_phrases := _parse_phrases(q)) and phrases != []:
            alternatives.append({"phrases": (phrases or []) + q_phrases})
        if q_terms := build_search_query([], q):
            alternatives.append({"terms": f"{terms} & {q_terms}" if terms else q_terms})
    return {"phrases": phrases, "alternatives": alternatives, "snippet_query": f"{text} {q}".strip()}


def read_contents(db: Database, workflow: WorkflowKey, run_ids: list[str]) -> Iterator[Any]:
    """Yield each run in the shared or the full form, or None if it is not stored."""
    while run_ids:
        contents = db.execute_unvalidated(READ_RUN_CONTENTS, {**workflow, "run_ids": run_ids})
        yield from resolve_bodies(db, contents)
        run_ids = run_ids[len(contents) :]


def _read_transcripts(
    db: Database, workflow: WorkflowKey, items: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], list[Message]]]:
    """Yield each history item with its transcript, which is empty if the run was deleted after the search."""
    contents = read_contents(db, workflow, [item["attempt_id"] for item in items])
    for item, content in zip(items, contents, strict=True):
        run = content and parse_stored_run(expand_run(content, is_stored=True))
        yield item, build_transcript(run) if run else []


def add_full_texts(db: Database, workflow: WorkflowKey, items: list[dict[str, Any]]) -> None:
    """Set `input` and `output` in each history item."""
    for item, transcript in _read_transcripts(db, workflow, items):
        opening, answer = get_opening_and_answer(transcript)
        item |= {"input": opening or None, "output": answer or None}


def _parse_value_texts(encoded_values: list[str]) -> Iterator[str]:
    """Yield the searchable texts of the shared values that are messages, or messages inside a string."""
    for encoded_value in encoded_values:
        value = from_json(encoded_value)
        if isinstance(value, str):
            value = parse_json_string(value.strip(", "))
        if isinstance(value, dict):
            yield from get_searchable_texts(parse_messages([value]))


def add_snippets(db: Database, workflow: WorkflowKey, items: list[dict[str, Any]], query: str) -> None:
    """Set `snippet` in each history item. It is None if the run cannot be read any more."""
    # Whole transcripts give the best snippets, but a full page of them exceeds the time of the search itself.
    if len(items) > _MAX_TRANSCRIPTS_FOR_SNIPPETS:
        words = [max(phrase, key=len) for phrase in _parse_phrases(query)]
        run_ids = [item["attempt_id"] for item in items]
        values_by_run = db.execute(LIST_MATCHING_VALUES, {**workflow, "run_ids": run_ids, "words": words})
        for item, values in zip(items, values_by_run, strict=True):
            item["snippet"] = build_snippet(query, _parse_value_texts(values))
    incomplete_items = [item for item in items if item["snippet"] is None]
    with suppress(ArchiveError):  # The index is in Postgres, so a search works while the archive is down.
        for item, transcript in _read_transcripts(db, workflow, incomplete_items):
            item["snippet"] = build_snippet(query, get_searchable_texts(transcript))
