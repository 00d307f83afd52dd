"""Translation of validation errors, from the API or from a wire model, into sentences for a form."""

import re
from collections.abc import Mapping

from pydantic import ValidationError

from aether.client import ApiError
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import format_validation_error

_COMMON_LABELS = {"tenant_id": "Tenant", "workflow_id": "Workflow", "url": "URL", "run_id": "Run"}
_FIELD_ERROR = re.compile(
    r"(?:(?:body|query|path)\.)?(?P<path>[a-z_]+(?:[.\[][^:]*)?): (?P<message>.+)", re.DOTALL
)
_ERROR_SEPARATOR = re.compile(r"; (?=[a-z_]+(?:[.\[][^:;]*)?: |and \d+ more$)")
# Maps a pattern of pydantic's messages to a predicate. The first match applies.
_PREDICATES = {
    r"Field required|\w+ should have at least 1 (character|item).*|must not be blank": "is required",
    r"\w+ should have at (least|most) (\d+) (characters?|items?).*": r"must have at \1 \2 \3",
    r"String should match pattern.*": "is not in the expected format",
    r"Input should be greater than or equal to (.+)": r"must be at least \1",
    r"Input should be less than or equal to (.+)": r"must be at most \1",
    r"Input should be a valid integer.*": "must be a whole number",
    r"Input should be a (valid|finite) number.*": "must be a number",
    r"Input should be a valid string.*": "must be text",
    r"Input should be a valid boolean.*": "must be true or false",
    r"Input should be a valid (list|array|tuple|set).*": "must be a list",
    r"Input should be (a valid dictionary|an object).*|expected a JSON object": "must be a JSON object",
    r"Input should be a valid date.*": "must be a date and time",
    r"Input should be a valid URL.*|URL scheme should.*": "must start with https:// or http:// and a host",
    r"Extra inputs are not permitted": "is not a known field",
    r"\w+ should (.+)": r"must \1",
    r"(must .+)": r"\1",
}


def _format_field(path: str, field_labels: Mapping[str, str]) -> str:
    """Return the label of the longest labelled prefix of `path`, or else `path` in words."""
    parts = re.findall(r"[^.\[\]]+", path)
    for length in range(len(parts), 0, -1):
        if label := field_labels.get(".".join(parts[:length])):
            return label
    words = [f"item {int(part) + 1}" if part.isdecimal() else part.replace("_", " ") for part in parts]
    text = ", ".join(words)
    return text[0].upper() + text[1:]


def _translate_error(text: str, field_labels: Mapping[str, str]) -> str:
    if not (field_error := _FIELD_ERROR.fullmatch(text)):
        return text
    label, message = _format_field(field_error["path"], field_labels), field_error["message"]
    for pattern, predicate in _PREDICATES.items():
        if match := re.fullmatch(pattern, message, re.DOTALL):
            return f"{label} {match.expand(predicate)}"
    return f"{label}: {message}"


def describe_error(error: ApiError | ValueError, field_labels: Mapping[str, str] | None = None) -> str:
    """Return the text to show for `error`. `field_labels` maps an API field to its label in the form."""
    if isinstance(error, ValidationError):
        text = format_validation_error(error)
    elif isinstance(error, ApiError) and error.code == ErrorCode.INVALID_REQUEST:
        text = error.message
    else:
        return str(error)
    labels = {**_COMMON_LABELS, **(field_labels or {})}
    sentences = dict.fromkeys(_translate_error(part, labels) for part in _ERROR_SEPARATOR.split(text))
    return " ".join(f"{sentence.removesuffix('.')}." for sentence in sentences)
