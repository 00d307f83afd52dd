"""Field types and base classes that the wire models share."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime
from difflib import get_close_matches
from enum import StrEnum
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)
from pydantic_core import SchemaValidator

from aether.limits import MAX_AMOUNT, MAX_COUNT, MAX_ID_LENGTH, MAX_NAME_LENGTH

T = TypeVar("T")
# In a query string that is not percent-encoded, the offset `+05:30` is decoded as ` 05:30`.
_DECODED_PLUS = re.compile(r"(:\d\d(?:\.\d{1,9})?) (?=\d\d:?\d\d$)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_validate_datetime = SchemaValidator({"type": "datetime"}).validate_python


class Record(BaseModel):
    """A record that an agent sends. Unknown fields are preserved."""

    model_config = ConfigDict(
        extra="allow", coerce_numbers_to_str=True, ser_json_inf_nan="strings", defer_build=True
    )


class CaseInsensitiveEnum(StrEnum):
    """A string enum that ignores case and surrounding whitespace when parsing."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((member for member in cls if member == str(value).strip().lower()), None)


def normalize_id(value: str) -> str:
    """Strip whitespace and apply NFC, so that a visually identical id cannot bypass a workflow's policy."""
    return unicodedata.normalize("NFC", value.strip())


def _validate_id(value: str) -> str:
    if not (value := normalize_id(value)):
        raise ValueError("must not be blank")
    if value in (".", ".."):
        raise ValueError(f"{value!r} cannot be a URL path segment")
    if _CONTROL_CHARACTER.search(value):
        raise ValueError("must not contain control characters")
    return value


def _parse_utc_datetime(value: Any) -> datetime:
    """Try `fromisoformat`, which accepts more of ISO 8601, then pydantic for epoch times and errors."""
    try:
        timestamp = (
            _validate_datetime(value) if type(value) is float else datetime.fromisoformat(value.strip())
        )
        if timestamp.tzinfo is None and len(value) > 8 and value[:9].isdigit():  # epoch, not a compact date
            timestamp = _validate_datetime(value)
    except ValueError, AttributeError, TypeError:
        timestamp = _validate_datetime(_DECODED_PLUS.sub(r"\1+", value) if isinstance(value, str) else value)
    if not 1900 <= timestamp.year <= 9000:
        raise ValueError(f"the year {timestamp.year} is outside 1900 to 9000")
    if timestamp.tzinfo is UTC:
        return timestamp
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


Id = Annotated[str, Field(max_length=MAX_ID_LENGTH), AfterValidator(_validate_id)]
Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
Time = Annotated[datetime, BeforeValidator(_parse_utc_datetime)]
Amount = Annotated[float, Field(ge=0, le=MAX_AMOUNT, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
# Exporters write null for an empty list or object.
ListOf = Annotated[list[T], BeforeValidator(lambda value: [] if value is None else value)]
MapOf = Annotated[dict[str, T], BeforeValidator(lambda value: {} if value is None else value)]


def describe_unknown_name(kind: str, name: object, valid_names: Iterable[str]) -> str:
    """Return an error message that suggests the nearest of `valid_names`. `kind` is, for example, `key`."""
    name = str(name)[:100]
    matches = get_close_matches(name.lower(), valid_names, n=1, cutoff=0)
    advice = f"the nearest valid one is {matches[0]!r}" if matches else "none is accepted here"
    return f"unknown {kind} {name!r}; {advice}"


def format_validation_error(error: ValidationError | Any) -> str:
    """Format the invalid fields and their errors on one line, without the input values."""
    errors = error.errors()
    messages = []
    for detail in errors[:5]:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] in ("model_type", "model_attributes_type"):
            is_unparsed_body = isinstance(detail.get("input"), bytes)
            message = (
                "send it with Content-Type: application/json"
                if is_unparsed_body
                else "expected a JSON object"
            )
        messages.append(f"{field.lstrip('.')}: {message}" if field else message)
    if len(errors) > len(messages):
        messages.append(f"and {len(errors) - len(messages)} more")
    return "; ".join(messages)
