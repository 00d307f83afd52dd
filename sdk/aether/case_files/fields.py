"""Mapping the columns of a file to the fields of a case."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import ValidationError

from aether.wire.datasets import Case
from aether.wire.fields import format_validation_error

# For each field, its usual names without case and punctuation, in order of precedence.
_NAMES_BY_FIELD = {
    "case_id": "caseid id testid exampleid taskid questionid",
    "input": (
        "input inputs question prompt query userinput usermessage messages message request instruction text"
    ),
    "expected_output": (
        "expectedoutput expected expectedanswer expectedresponse expectedresult referenceoutput"
        " referenceanswer reference groundtruth target ideal gold correctanswer answer output outputs"
        " response completion label"
    ),
    **{name: name for name in ("turns", "metadata", "source", "recording")},
}


class CaseFileError(ValueError):
    """A file cannot be read as cases. The message names the line."""


class ColumnNames(NamedTuple):
    """The columns or keys that have these fields, if not one of the usual names."""

    case_id: str | None = None
    input: str | None = None
    expected_output: str | None = None


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def match_columns(names: Iterable[str], columns: ColumnNames) -> dict[str, str]:
    """Return, for each field that one of `names` holds, that name."""
    unused = {_normalize_name(name): name for name in reversed(list(names))}
    chosen = {field: _normalize_name(name) for field, name in columns._asdict().items() if name}
    matches = {field: unused.pop(name) for field, name in chosen.items() if name in unused}
    for field, usual_names in _NAMES_BY_FIELD.items():
        if field not in chosen and (name := next((n for n in usual_names.split() if n in unused), None)):
            matches[field] = unused.pop(name)
    return matches


def describe_missing_input(names: Iterable[str], columns: ColumnNames) -> str:
    expected = repr(columns.input) if columns.input else "input, question, prompt or query"
    return f"no column is named {expected}; found {', '.join(repr(name[:40]) for name in names)[:400]}"


def _build_case(record: dict[str, Any], columns: ColumnNames) -> Case:
    matches = match_columns(record, columns)
    if not matches.keys() & {"input", "turns", "recording"}:
        raise CaseFileError(describe_missing_input(record, columns))
    # Another tool's column with one of these names is ordinary metadata.
    for field, field_type in (("turns", list), ("metadata", dict), ("source", dict), ("recording", dict)):
        if not isinstance(record.get(matches.get(field, "")), field_type | None):
            del matches[field]
    fields = {field: record[name] for field, name in matches.items() if record[name] is not None}
    other_fields = {name: value for name, value in record.items() if name not in matches.values()}
    fields["metadata"] = {
        name: value for name, value in other_fields.items() if value is not None
    } | fields.get("metadata", {})
    match matches.get("input"), fields.get("input"):
        # The format of chat fine-tuning files.
        case "messages", [*history, {"role": "assistant", "content": answer}] if (
            "expected_output" not in fields
        ):
            fields |= {"input": history, "expected_output": answer}
    return Case.model_validate(fields)


def build_cases(records: Iterable[tuple[int, dict[str, Any]]], columns: ColumnNames) -> list[Case]:
    """`records` are (line number, values by column) pairs."""
    cases = []
    line_by_case_id: dict[str, int] = {}
    missing_fields = {field for field, name in columns._asdict().items() if name}
    for line_number, record in records:
        try:
            case = _build_case(record, columns)
        except (CaseFileError, ValidationError) as error:
            reason = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise CaseFileError(f"line {line_number}: {reason}") from None
        if case.case_id in line_by_case_id:
            first_line = line_by_case_id[case.case_id]
            raise CaseFileError(f"line {line_number}: the id {case.case_id!r} is also on line {first_line}")
        if case.case_id:
            line_by_case_id[case.case_id] = line_number
        if missing_fields:
            missing_fields -= match_columns(record, columns).keys()
        cases.append(case)
    if cases and missing_fields:
        raise CaseFileError(f"no column is named {getattr(columns, min(missing_fields))!r}")
    return cases
