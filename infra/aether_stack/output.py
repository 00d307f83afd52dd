"""Command output: tables or JSON on standard output, progress and errors on standard error."""

import json
import os
import re
import shutil
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO

lazy from aether.wire.response import ResponseModel

type Columns[Item] = Mapping[str, Callable[[Item], object]]
"""The name of each table column, and the function that gets its value from an item."""

MAX_CELL_CHARACTERS = 200  # the maximum length of an id, so that an id is never truncated
# Text from an agent must not move the cursor, set the window title, start a line or change text direction.
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UTC_TIMESTAMP_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(?:\.\d+)?(?:Z|\+00:00)")


def escape_control_characters(text: str) -> str:
    """Replace control characters, including newlines, with backslash escapes."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_line(text: str) -> None:
    """Print text that may come from an agent as one line, with control characters escaped."""
    print(escape_control_characters(text))


def print_error(message: str) -> None:
    _clear_progress_line()
    lines = message.rstrip().expandtabs(2).split("\n")
    print("error:", "\n".join(map(escape_control_characters, lines)), file=sys.stderr)


def print_note(message: str) -> None:
    print("note:", escape_control_characters(message), file=sys.stderr)


def create_private_file(path: Path) -> IO[bytes]:
    """Create a file with mode 0600. Raises FileExistsError instead of overwriting."""
    return open(path, "xb", opener=partial(os.open, mode=0o600))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_response(response: ResponseModel, message: str, *, as_json: bool) -> None:
    """Print `response` as JSON, or else `message`."""
    if as_json:
        print_json(response.to_json_object())
    else:
        print_line(message)


def print_list[Item: ResponseModel](
    items: Iterable[Item], columns: Columns[Item], empty_message: str, *, as_json: bool
) -> None:
    """Print all fields of `items` as a JSON array, or else `columns` as a table."""
    items = list(items)
    if as_json:
        print_json([item.to_json_object() for item in items])
    elif items:
        print_table(items, columns)
    else:
        print_line(empty_message)


def print_table[Item](items: Iterable[Item], columns: Columns[Item]) -> None:
    rows = [[name.replace("_", " ").upper() for name in columns]]
    rows += [[format_cell(get_value(item)) for get_value in columns.values()] for item in items]
    widths = [max(map(_get_display_width, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        padded_cells = (
            cell + " " * (width - _get_display_width(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded_cells).rstrip())


def format_cell(value: object) -> str:
    """Format a JSON value or datetime as one line, truncated and with control characters escaped."""
    match value:
        case None | []:
            text = "-"
        case bool():
            text = "yes" if value else "no"
        case float():
            text = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        case list():
            text = ", ".join(map(format_cell, value))
        case dict():
            text = json.dumps(value, ensure_ascii=False)
        case datetime():
            text = f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
        case str() if timestamp := _UTC_TIMESTAMP_PATTERN.fullmatch(value):
            text = f"{timestamp[1]} {timestamp[2]}Z"
        case _:
            text = str(value)
    if len(text) > MAX_CELL_CHARACTERS:
        text = text[: MAX_CELL_CHARACTERS - 3] + "..."
    return escape_control_characters(text)


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if not unicodedata.combining(character)
    )


@contextmanager
def show_progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield `advance_progress(count)`. After 0.2 s, a terminal shows a bar, or a count if `total` is None."""
    completed_count, next_render_time = 0, time.monotonic() + 0.2

    def advance_progress(count: int) -> None:
        nonlocal completed_count, next_render_time
        completed_count += count
        if time.monotonic() < next_render_time or not sys.stderr.isatty():
            return
        next_render_time = time.monotonic() + 0.1
        indicator = f"{completed_count:,}"
        if total:
            indicator = f"[{'#' * (30 * min(completed_count, total) // total):.<30}] {indicator}/{total:,}"
        line = f"{escape_control_characters(label)} {indicator}"[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield advance_progress
    finally:
        _clear_progress_line()


def _clear_progress_line() -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
