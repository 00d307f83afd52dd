"""Types for the names that a model or tool wrote. An invalid one is marked, so that its record is kept.

A marked name is its valid part, a marker, and a digest that keeps different names distinct. Guardrails
recognize the markers: see `aether.find_name_violations`.
"""

import re
from functools import partial
from hashlib import sha256
from typing import Annotated, Any

from pydantic import AfterValidator, GetPydanticSchema, ValidationError, WithJsonSchema, WrapValidator
from pydantic_core import core_schema, from_json, to_json

from aether.limits import MAX_ID_LENGTH, MAX_NAME_LENGTH
from aether.masking import TRUNCATED, mask_json
from aether.wire.fields import Id, normalize_id

INVALID = "[invalid]"
_DIGEST_LENGTH = 12
# Tab and line breaks are valid. U+2400 is the symbol with which the API replaces NUL.
_CONTROL_CHARACTERS = r"\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u2400"
_VALID_NAME = rf"[\t\n\r ]*[^\s{_CONTROL_CHARACTERS}][^{_CONTROL_CHARACTERS}]*"
_REMOVED_CHARACTER = re.compile(rf"[{_CONTROL_CHARACTERS}\t\n\r\ud800-\udfff]")


def mark_name(value: Any, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return a marked name of at most `max_length` characters for the invalid name `value`."""
    text = value if isinstance(value, str) else "" if value is None else to_json(value, fallback=str).decode()
    # Mask first, because part of a secret would not be recognized.
    (text,) = from_json(mask_json(to_json([text.encode(errors="replace").decode()])))
    valid_part = normalize_id(_REMOVED_CHARACTER.sub("", text))
    digest = sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
    suffix = f"{TRUNCATED if len(valid_part) > max_length else INVALID}#{digest}"
    return valid_part[: max_length - len(suffix)] + suffix


def _repair_name(value: Any) -> str:
    """Rules compare normalized names, so a name that is valid once normalized needs no marker."""
    name = normalize_id(value) if isinstance(value, str) else ""
    is_valid = 0 < len(name) <= MAX_NAME_LENGTH and not _REMOVED_CHARACTER.search(name)
    return name if is_valid else mark_name(value)


def _repair_id(value: Any, validate: core_schema.ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return mark_name(value, MAX_ID_LENGTH)


def _build_name_schema(pattern: str, *_: object) -> core_schema.CoreSchema:
    """Only an invalid name calls Python code, because a run can have thousands of names."""
    return core_schema.union_schema(
        [
            core_schema.str_schema(max_length=MAX_NAME_LENGTH, pattern=pattern, coerce_numbers_to_str=True),
            core_schema.no_info_plain_validator_function(_repair_name),
        ],
        mode="left_to_right",
        serialization=core_schema.simple_ser_schema("str"),
    )


_JSON_SCHEMA = WithJsonSchema({"type": "string"})
RecordedName = Annotated[
    str, GetPydanticSchema(partial(_build_name_schema, f"^{_VALID_NAME}$")), _JSON_SCHEMA
]
OptionalName = (
    Annotated[str, GetPydanticSchema(partial(_build_name_schema, f"^({_VALID_NAME})?$")), _JSON_SCHEMA] | None
)
"""An empty string is valid, and means the same as None."""
RecordedId = Annotated[Id, WrapValidator(_repair_id)]
Label = Annotated[
    str, AfterValidator(lambda label: mark_name(label) if len(label) > MAX_NAME_LENGTH else label)
]
