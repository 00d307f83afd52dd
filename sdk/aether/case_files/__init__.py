"""Reading and writing cases as JSON Lines and CSV."""

import gzip
import json
import zlib
from collections.abc import Iterable
from typing import Literal

from aether.case_files import csv_format, json_format
from aether.case_files.fields import CaseFileError, ColumnNames, build_cases
from aether.wire.datasets import Case

__all__ = ["CaseFileError", "CaseFileFormat", "ColumnNames", "encode_cases", "parse_cases"]

type CaseFileFormat = Literal["jsonl", "csv"]


def parse_cases(content: bytes, columns: ColumnNames | None = None) -> list[Case]:
    """Parse JSON Lines, a JSON array or CSV, which may be gzipped. Raises CaseFileError."""
    columns = columns or ColumnNames()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise CaseFileError(f"line {line_number}: the text is not UTF-8; save it as CSV UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise CaseFileError(f"the gzip data is invalid: {error}") from None
    is_json = text.lstrip().startswith(("{", "["))
    records = json_format.read_records(text) if is_json else csv_format.read_records(text, columns)
    if not (cases := build_cases(records, columns)):
        raise CaseFileError("the file has no cases")
    return cases


def encode_cases(cases: Iterable[Case], file_format: CaseFileFormat) -> bytes:
    """CSV omits each case's source and recording."""
    return csv_format.encode_cases(cases) if file_format == "csv" else json_format.encode_cases(cases)
