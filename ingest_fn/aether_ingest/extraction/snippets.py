"""The part of a run's content that shows why it matches a text query."""

from bisect import bisect_left
from collections.abc import Iterable

from aether.text_search import Span, find_matches, find_phrase_matches, fold_text, parse_query
from aether.wire.history import Snippet
from aether_ingest.extraction.text_index import is_json_text, unescape_json

SNIPPET_LENGTH = 200
_LEADING_CONTEXT_LENGTH = 50
_MAX_COMPARED_MATCHES = 20


def _select_best_match(matches_by_phrase: list[list[Span]]) -> tuple[int, Span]:
    """Return the match that the most distinct phrases follow within one snippet, and their number."""

    def count_phrases(span: Span) -> int:
        limit = span[0] + SNIPPET_LENGTH - _LEADING_CONTEXT_LENGTH
        return sum(
            bisect_left(spans, (span[0],)) < bisect_left(spans, (limit,)) for spans in matches_by_phrase
        )

    candidates = sorted(span for spans in matches_by_phrase for span in spans[:_MAX_COMPARED_MATCHES])
    return max(
        ((count_phrases(span), span) for span in candidates), key=lambda item: item[0], default=(0, (0, 0))
    )


def _cut_excerpt(text: str, match: Span) -> str:
    """Return one line around `match`, cut at spaces where the text has them."""
    start = max(0, match[0] - _LEADING_CONTEXT_LENGTH)
    end = max(start + SNIPPET_LENGTH, min(match[1], start + 5 * SNIPPET_LENGTH))
    if start:
        start = max(start, text.find(" ", start, match[0]))
    if end < len(text) and (space := text.rfind(" ", max(match[1], end - 30), end)) > 0:
        end = space
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def build_snippet(query: str, texts: Iterable[str]) -> Snippet | None:
    """Use the first text in which the most phrases of `query` are close together."""
    phrases = parse_query(query)
    best_count, excerpt = 0, None
    for raw_text in texts:
        text = unescape_json(raw_text) if is_json_text(raw_text) else raw_text
        folded = fold_text(text)
        if sum(all(word in folded for word in phrase) for phrase in phrases) <= best_count:
            continue
        phrase_count, match = _select_best_match(find_phrase_matches(phrases, text))
        if phrase_count > best_count:
            best_count, excerpt = phrase_count, _cut_excerpt(text, match)
        if best_count == len(phrases):
            break
    return None if excerpt is None else Snippet(text=excerpt, matches=find_matches(query, excerpt))
