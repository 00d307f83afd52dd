"""The encoding of search terms, for indexing and for queries.

A filter term is `field=value`. A word term is a space followed by the word, so that a prefix search for a
word never matches a filter term. In a script without spaces, the words are all pairs of adjacent characters.
"""

import re
import unicodedata
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from pydantic_core import to_json

from aether.text_search import UNSEGMENTED_CHARACTERS
from aether.wire.run import Run

# These limits keep a run's terms below the 1 MB limit of a tsvector.
MAX_TERMS = 800
MAX_TERM_LENGTH = 300
MAX_WORD_LENGTH = 64
MAX_METADATA_TERMS = 50
MAX_INDEXED_TEXT_LENGTH = 1000

_get_indexed_fields = attrgetter("name", "kind", "tool_name", "model", "prompt_version", "error")
_WORD = re.compile(r"[^\W_]+")
_UNSEGMENTED_TEXT = re.compile(f"([{UNSEGMENTED_CHARACTERS}]+)")


def _encode_filter_term(field: str, value: str) -> str:
    """Comparisons and deletions encode their filter terms in SQL. A test keeps the two encodings equal."""
    return f"{field}={value}"[:MAX_TERM_LENGTH]


def _encode_word_terms(text: str) -> list[str]:
    """The last character of unsegmented text is a word too, so that every character is a word's prefix."""
    parts = [text] if text.isascii() else _UNSEGMENTED_TEXT.split(unicodedata.normalize("NFKC", text))
    words = _WORD.findall(" ".join(parts[::2]).lower())
    words += [part[index : index + 2] for part in parts[1::2] for index in range(len(part))]
    return [f" {word[:MAX_WORD_LENGTH]}" for word in dict.fromkeys(words)]


def _format_scalar(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def extract_search_terms(run: Run) -> list[str]:
    session, user = run.session_id, run.user_id
    fields = [("status", run.status), ("environment", run.environment), ("session", session), ("user", user)]
    fields += [("version", run.workflow_version), *[("tag", tag) for tag in run.tags]]
    fields += [("trace", trace_id) for trace_id in run.trace_ids]
    names, errors = [run.run_id, run.agent_name, session, user], [run.error]
    for name, kind, tool, model, prompt, error in dict.fromkeys(map(_get_indexed_fields, run.steps)):
        fields += (("tool", tool or (name if kind == "tool" else None)), ("model", model), ("prompt", prompt))
        names += (name, tool)
        errors.append(error)
    if run.metadata:
        scalars = [(key, value) for key, value in run.metadata.items() if not isinstance(value, dict | list)]
        fields += [
            ("metadata", f"{key}={_format_scalar(value)}") for key, value in scalars[:MAX_METADATA_TERMS]
        ]
    text = " ".join([part[:MAX_INDEXED_TEXT_LENGTH] for part in dict.fromkeys(names + errors) if part])
    filter_terms = dict.fromkeys([_encode_filter_term(field, value) for field, value in fields if value])
    return [*filter_terms, *_encode_word_terms(text)][:MAX_TERMS]


def _quote_lexeme(term: str) -> str:
    return "'" + term.replace("\\", "\\\\").replace("'", "''") + "'"


def build_search_query(filters: Iterable[tuple[str, Iterable[str]]], search: str) -> str | None:
    """Build a tsquery that requires one value of each filter, and each word of `search` as a prefix."""
    clauses = [
        "(" + " | ".join(_quote_lexeme(_encode_filter_term(field, value)) for value in values) + ")"
        for field, values in filters
        if values
    ]
    clauses += [f"{_quote_lexeme(term)}:*" for term in _encode_word_terms(search)]
    return " & ".join(clauses) or None
