"""Stream JSON objects from a file, reporting and skipping malformed ones.

A file may contain one object, an array of objects, JSON Lines, or concatenated objects.
"""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TextIO

# JSON Lines are read one line at a time, so the file size is unlimited. Other formats are one block.
MAX_BLOCK_CHARACTERS = 500_000_000
_SEPARATOR_PATTERN = re.compile(r"[\s,\[\]\ufeff]*")
_FIRST_KEY_PATTERN = re.compile(r'\{ ?"\w+"')
_INVALID_UTF8_PATTERN = re.compile("[\udc80-\udcff]")
_DECODER = json.JSONDecoder()


class Document(NamedTuple):
    """A parsed object or a parse error, with its start position."""

    line: int | None
    column: int | None = None
    """Set only if an earlier document starts on the same line."""
    value: Any = None
    error: str | None = None


def read_documents(filename: str) -> Iterator[Document]:
    """Yield the documents of a file, which may be gzipped. `-` is standard input."""
    try:
        with ExitStack() as stack:
            stream: Any = (
                sys.stdin.buffer if filename == "-" else stack.enter_context(Path(filename).open("rb"))
            )
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=stream)
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")
            for first_line, block in _split_blocks(text):
                yield from _parse_block(block, first_line)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        yield Document(None, error=getattr(error, "strerror", None) or str(error))


def _split_blocks(text: TextIO) -> Iterator[tuple[int, str]]:
    """Split before each line that starts a top-level object. Yield (first line number, block)."""
    lines: list[str] = []
    first_line, block_size, last_character = 1, 0, ","
    try:
        while line := text.readline(MAX_BLOCK_CHARACTERS + 1):
            if line.startswith("{") and last_character not in ",:[":
                yield first_line, "".join(lines)
                first_line, block_size, lines = first_line + len(lines), 0, []
            if (block_size := block_size + len(line)) > MAX_BLOCK_CHARACTERS:
                raise ValueError(
                    f"the JSON from line {first_line} is over {MAX_BLOCK_CHARACTERS:,} characters;"
                    " use JSON Lines"
                )
            lines.append(line)
            last_character = line.rstrip()[-1:] or last_character
    except EOFError, zlib.error, gzip.BadGzipFile:
        yield first_line, "".join(lines)  # the lines before the corrupt data are valid
        raise
    yield first_line, "".join(lines)


def _parse_block(block: str, first_line: int) -> Iterator[Document]:
    line, line_start, previous_start, position, array_depth = first_line, 0, 0, 0, 0
    while separator := _SEPARATOR_PATTERN.match(block, position):
        start = separator.end()
        array_depth += separator[0].count("[") - separator[0].count("]")
        newline_count = block.count("\n", previous_start, start)
        line_start = block.rfind("\n", previous_start, start) + 1 or line_start
        column = start - line_start + 1 if position and not newline_count else None
        line, previous_start = line + newline_count, start
        if start == len(block):
            break
        try:
            value, position = _DECODER.raw_decode(block, start)
        except (ValueError, RecursionError) as error:
            position = _find_next_object(block, start, line_start)
            yield Document(line, error=_format_parse_error(error, position, first_line))
            array_depth = 0
            continue
        if not isinstance(value, dict):
            if not array_depth:
                position = _find_next_object(block, start, line_start)
            yield Document(line, column, error="expected a JSON object, starting with {")
        elif not block.isascii() and _INVALID_UTF8_PATTERN.search(block, start, position):
            yield Document(line, column, error="the text is not UTF-8; save the file as UTF-8")
        else:
            yield Document(line, column, value)
    if array_depth > 0:
        yield Document(None, error="the array has no closing ], so the file may be truncated")


def _find_next_object(block: str, start: int, line_start: int) -> int:
    """Return the offset of the first object after the malformed one at `start`.

    It starts a later line with no deeper indentation or, in a single-line array, has the same first key.
    """
    pattern = rf"(?<=\n)[ \t]{{0,{min(start - line_start, 8)}}}\{{"
    if start > line_start and (first_key := _FIRST_KEY_PATTERN.match(block, start)):
        pattern += rf"|(?<=\}}), ?{re.escape(first_key[0])}"
    match = re.compile(pattern).search(block, start + 1)
    return match.start() if match else len(block)


def _format_parse_error(error: Exception, record_end: int, first_line: int) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "not readable as JSON: nested too deeply, or a number has thousands of digits"
    if error.pos >= record_end or error.doc[error.pos : record_end].isspace():
        return "not valid JSON: the record ends too early"
    cause = error.msg.removesuffix(" at")
    location = f"line {first_line + error.lineno - 1}, column {error.colno}"
    return f"not valid JSON: {cause[0].lower()}{cause[1:]} at {location}"
