"""The names of the sources of a call's arguments, which the policy key `argument_sources` evaluates."""

from collections.abc import Callable
from typing import Any

from aether.masking import MASKED, TRUNCATED, UNCAPTURED
from aether.normalization.arguments import normalize_argument_key
from aether.normalization.provenance.source_index import Source, SourceIndex

type CallSources = dict[str, list[list[str]]]
"""By dotted argument path, the source names of each value: `input`, `tool:NAME` or `text:NAME`."""

MAX_PATHS = 500
MAX_PATH_VALUES = 500
MAX_VALUE_LENGTH = 10_000
UNREADABLE = "unreadable"
"""Replaces the source names of a value that is masked, truncated or beyond a limit."""


def trace_arguments(index: SourceIndex, arguments: dict[str, Any]) -> CallSources:
    return map_argument_values(arguments, lambda _path, _position, value: list_source_names(index, value))


def list_source_names(index: SourceIndex, value: str | float) -> list[str]:
    """A result's text is named only if it explains a violation, that is, if nothing else has `value`."""
    sources = [] if isinstance(value, bool) else index.find_sources(value)
    return [_format_source(source) for source in [s for s in sources if s.kind != "text"] or sources[:1]]


def map_argument_values(
    arguments: dict[str, Any], get_names: Callable[[str, int, str | float], list[str]]
) -> CallSources:
    """Call `get_names(path, position, value)` for each readable scalar. Null and "" count as absent."""
    sources: CallSources = {}
    pending: list[tuple[str, Any]] = [("", arguments)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            for key, item in reversed(value.items()):
                name = normalize_argument_key(key)
                pending.append(
                    (path, key) if key == TRUNCATED else (f"{path}.{name}" if path else name, item)
                )
        elif isinstance(value, list):
            pending += [(path, item) for item in reversed(value)]
        elif value is not None and value != "":
            if path not in sources and len(sources) >= MAX_PATHS:
                path, value = path.partition(".")[0] if len(sources) < 2 * MAX_PATHS else "", TRUNCATED
            entries = sources.setdefault(path, [])
            if len(entries) <= MAX_PATH_VALUES:
                is_readable = len(entries) < MAX_PATH_VALUES and _is_readable(value)
                entries.append(get_names(path, len(entries), value) if is_readable else [UNREADABLE])
    return sources


def _is_readable(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, int | float)
    return len(value) <= MAX_VALUE_LENGTH and not (
        MASKED in value or TRUNCATED in value or UNCAPTURED in value
    )


def _format_source(source: Source) -> str:
    return {"input": "input", "field": f"tool:{source.tool}", "text": f"text:{source.tool}"}[source.kind]
