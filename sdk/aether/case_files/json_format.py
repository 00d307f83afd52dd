"""Cases as JSON Lines, concatenated objects or an array."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from aether.case_files.fields import CaseFileError
from aether.wire.datasets import Case

_SEPARATOR = re.compile(r"[\s,\ufeff]*")
_WRAPPER_KEYS = ("cases", "items", "data", "examples", "rows")


def _list_records(document: Any) -> list[Any]:
    if isinstance(document, dict) and "input" not in document:
        for key in _WRAPPER_KEYS:
            match document.get(key):
                case [dict(), *_] as records:
                    return list(records)
    return document if isinstance(document, list) else [document]


def read_records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with the line on which its document starts."""
    decoder, line_number, start, end = json.JSONDecoder(), 1, 0, 0
    while (separator := _SEPARATOR.match(text, end)) and separator.end() < len(text):
        line_number, start = line_number + text.count("\n", start, separator.end()), separator.end()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            raise CaseFileError(
                f"line {error.lineno}, column {error.colno}: not valid JSON: {cause}"
            ) from None
        except RecursionError:
            raise CaseFileError(f"line {line_number}: the JSON is nested too deeply") from None
        for record in _list_records(document):
            if not isinstance(record, dict):
                raise CaseFileError(f"line {line_number}: expected a JSON object for each case")
            yield line_number, record


def encode_cases(cases: Iterable[Case]) -> bytes:
    def encode_case(case: Case) -> bytes:
        absent_fields = {
            name for name in ("turns", "metadata", "source", "recording") if not getattr(case, name)
        }
        return case.model_dump_json(include=Case.model_fields.keys() - absent_fields).encode() + b"\n"

    return b"".join(map(encode_case, cases))
