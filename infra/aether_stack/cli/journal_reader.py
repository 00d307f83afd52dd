"""Read the entries of a service's journal from a JSON, JSON Lines, CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from aether.evidence import EvidenceError, resolve_field_name
from aether_stack.cli import json_reader

_MAX_HEADER_SEARCH_LINES = 100
_DATE_PATTERN = re.compile(r"[\d-]{10}")


def read_journal(filename: str) -> Iterator[dict[str, Any]]:
    """Raises EvidenceError on any malformed entry, because skipping one could hide a duplicate event."""
    if filename.lower().endswith((".csv", ".tsv")):
        try:
            yield from _read_csv_rows(filename)
        except (csv.Error, UnicodeError) as error:
            raise EvidenceError(f"{filename}: not readable as UTF-8 CSV: {error}") from None
        return
    for document in json_reader.read_documents(filename):
        if document.error:
            location = f"{filename}:{document.line}" if document.line else filename
            raise EvidenceError(f"{location}: {document.error}")
        yield document.value


def _read_csv_rows(filename: str) -> Iterator[dict[str, Any]]:
    """Yield the rows below the header. An exported file may have a title or `sep=;` above it."""
    with Path(filename).open(encoding="utf-8-sig", newline="") as file:
        first_lines = list(islice(file, _MAX_HEADER_SEARCH_LINES))
        if not "".join(first_lines).strip():
            return
        header_index, delimiter = _find_header(filename, first_lines)
        lines = chain(first_lines[header_index:], file)
        rows = csv.DictReader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        yield from (row for row in rows if any(row.values()))


def _find_header(filename: str, first_lines: list[str]) -> tuple[int, str]:
    """Return the line index and the delimiter of the header."""
    for delimiter in ",;\t":
        reader = csv.reader(first_lines, delimiter=delimiter, skipinitialspace=True)
        line_index = 0
        preceding_rows: list[list[str]] = []
        for row in reader:
            field_names = [resolve_field_name(cell) for cell in row]
            if "event_id" in field_names:
                _reject_entries_above_header(filename, preceding_rows, field_names)
                return line_index, delimiter
            preceding_rows.append(row)
            line_index = reader.line_num
    raise EvidenceError(
        f"{filename}: no line names the column event_id among the first {_MAX_HEADER_SEARCH_LINES}"
    )


def _reject_entries_above_header(filename: str, rows: list[list[str]], field_names: list[str | None]) -> None:
    for row_number, cells in enumerate(rows, 1):
        if _DATE_PATTERN.match(dict(zip(field_names, cells, strict=False)).get("timestamp", "")):
            raise EvidenceError(f"{filename}: row {row_number} looks like an entry, but is above the header")
