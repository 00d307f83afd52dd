"""Cases as CSV. A cell is text or a JSON object or array, unless the row's `cell_types` says otherwise."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from aether.case_files.fields import CaseFileError, ColumnNames, describe_missing_input, match_columns
from aether.wire.datasets import MAX_CASE_BYTES, Case

FORMULA_PREFIXES = "=+-@＝＋－＠"
_COLUMNS = ("case_id", "input", "expected_output", "turns", "metadata")
_TYPES_COLUMN = "cell_types"
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
# Text that a spreadsheet evaluates or rewrites: a formula, 007, 1.50, 1e5, a long number, a date or a time.
_CONVERTIBLE_TEXT = re.compile(
    rf"'*\s*(?:[{re.escape(FORMULA_PREFIXES)}].*|0\d+|\d+\.\d*0|\d+[eE]\d+|\d{{12,}}|\d+(?:[-/:]\d+){{1,2}})",
    re.DOTALL,
)


def parse_cell(text: str) -> Any:
    """Return the JSON object or array in `text`, or else `text` itself. Empty text is None."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text or None


def _create_reader(text: str, delimiter: str, *, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CASE_BYTES))
    return csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict
    )


def _find_header(text: str, columns: ColumnNames) -> tuple[str, int]:
    """Return the delimiter and the index of the header, which is the first row that names the most fields."""
    candidates, first_rows = [], []
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = list(islice(_create_reader(text, delimiter, strict=False), _MAX_TITLE_ROWS))
            first_rows += [row for row in rows if any(row)][:1]
            for index, row in enumerate(rows):
                if "input" in (matches := match_columns(row, columns)):
                    candidates.append(((len(matches), -index, len(row)), delimiter, index))
    if not candidates:
        names = max(first_rows, key=len, default=None)
        raise CaseFileError(describe_missing_input(names, columns) if names else "the file has no cases")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _parse_row(header: list[str], row: list[str]) -> dict[str, Any]:
    if any(cell.strip() for cell in row[len(header) :]):
        raise ValueError(f"{len(row)} cells, but the header has {len(header)}; put quotes around the text")
    row = [cell[1:] if cell[:1] == "'" and _CONVERTIBLE_TEXT.fullmatch(cell) else cell for cell in row]
    cells = dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
    cell_types = cells.pop(_TYPES_COLUMN, "").split()
    record = {}
    for name, cell in cells.items():
        record[name] = cell if f"{name}:text" in cell_types else parse_cell(cell)
        if f"{name}:json" in cell_types:
            with suppress(ValueError):  # a spreadsheet writes true as TRUE
                record[name] = json.loads(cell.lower())
    return record


def read_records(text: str, columns: ColumnNames) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row below the header with its first line."""
    delimiter, header_index = _find_header(text, columns)
    reader, line_number = _create_reader(text, delimiter, strict=True), 1
    try:
        header_row = next(islice(reader, header_index, None))
        header = [name.strip() or f"column {number}" for number, name in enumerate(header_row, 1)]
        if repeated_names := [name for index, name in enumerate(header) if name in header[:index]]:
            raise ValueError(f"two columns are named {repeated_names[0]!r}")
        input_column, line_number = match_columns(header, columns)["input"], reader.line_num + 1
        for row in reader:
            if any(cell.strip() for cell in row) and row != header_row:
                if not "".join(row[header.index(input_column) :][:1]) and _TYPES_COLUMN not in header:
                    raise ValueError(f"the column {input_column!r} is empty")
                yield line_number, _parse_row(header, row)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise CaseFileError(f"line {line_number}: not valid CSV ({error}); check its quotes") from None
    except ValueError as error:
        raise CaseFileError(f"line {line_number}: {error}") from None


def _format_row(case: Case) -> dict[str, str]:
    row, cell_types = {}, []
    for name in _COLUMNS:
        value = getattr(case, name)
        if (value is None and name != "input") or (name in ("turns", "metadata") and not value):
            continue
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if parse_cell(text) != value:
            cell_types.append(f"{name}:{'text' if isinstance(value, str) else 'json'}")
        row[name] = f"'{text}" if _CONVERTIBLE_TEXT.fullmatch(text) else text
    return row | ({_TYPES_COLUMN: " ".join(cell_types)} if cell_types else {})


def encode_cases(cases: Iterable[Case]) -> bytes:
    rows = [_format_row(case) for case in cases]
    optional_columns = [name for name in (*_COLUMNS[3:], _TYPES_COLUMN) if any(name in row for row in rows)]
    stream = io.StringIO(newline="")
    # Quote every cell, so that a semicolon or tab cannot start one in a locale where it is the delimiter.
    writer = csv.DictWriter(stream, [*_COLUMNS[:3], *optional_columns], quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue().encode("utf-8-sig")  # Excel requires the byte order mark to detect UTF-8.
