"""Classify a tool's result as an error, empty or neither, whatever status its step reports.

The rules are broader than `get_returned_error`, which sets a step's status. They feed rates that are compared
with a tool's own history, so a tool whose normal data matches a rule raises no alert.
"""

import re
from typing import Any, NamedTuple

from pydantic_core import from_json

from aether.normalization.tool_results import get_returned_error
from aether.wire.run import Status, Step

MAX_ERROR_TEXT_LENGTH = 160
MAX_PARSED_LENGTH = 2_000
MAX_NOTICE_LENGTH = 200
MAX_ENVELOPE_KEYS = 12
MAX_DEPTH = 4

_ERROR_PREFIX = re.compile(
    r"[\W_]{0,3}(?:(?:tool|api|http|internal|server|unexpected|unknown|an?|execution|connection) ){0,3}"
    r"(?:[\w.]{0,60}(?:error|exception)(?:\s*(?:[:(\]>!.-]|\d{3}|$)|\s(?:occurred|while|executing|calling|in)\b)"
    r"|traceback \(most|fatal:|failed(?::| to\b)|failure:"
    r"|(?:request|call|operation|connection) (?:failed|timed out)"
    r"|(?:unable to|could not|couldn't) (?!find)|timed out|timeout(?::| after)|rate limit(?:ed| exceeded)"
    r"|service (?:temporarily )?unavailable|(?:permission|access) denied|connection (?:refused|reset)"
    r"|(?:http )?[45]\d\d:? (?:bad|unauthorized|forbidden|not found|too many|internal|service|gateway))",
    re.IGNORECASE,
)
_EMPTY_NOTICE = re.compile(
    r"\W*(?:(?:null|none|nil|undefined|empty|n/a)\W*$|(?:sorry\W+)?(?:"
    r"(?:no|0|zero) (?:\w+ ){0,3}(?:results?|match(?:es)?|records?|rows?|hits|data"
    r"|found|available|returned)\b"
    r"|nothing (?:was )?(?:found|matched)|(?:\w+ ){0,3}not found"
    r"|(?:could not|couldn't|did not|unable to) find"
    r"|(?:\w+ ){0,3}(?:found|returned) (?:no|0|nothing)\b))",
    re.IGNORECASE,
)
_ERROR_KEYS = ("error", "errors", "error_message", "errorMessage", "exception")
_MESSAGE_KEYS = ("message", "detail", "reason", "content", "text")
_CONTENT_KEYS = ("content", "text", "result", "results", "data", "output", "items", "response", "message")
_METADATA_KEYS = frozenset(("errors", "warnings", "meta", "metadata", "pagination", "links", "filters"))


class ToolOutcome(NamedTuple):
    is_error: bool = False
    is_empty: bool = False
    error_text: str = ""
    """One line of at most MAX_ERROR_TEXT_LENGTH characters. Empty if the error has no message."""


def classify_tool_result(step: Step) -> ToolOutcome:
    result = _parse_short_json(step.output_payload)
    error = _find_error(result)
    if not error and (flagged_error := get_returned_error(result)):
        error = _get_message(result if type(result) is dict else None) or flagged_error
    if step.status is Status.FAILED:
        error = step.error or error or (result if type(result) is str else "")
    if error is None:
        return ToolOutcome(is_empty=_is_empty(result, MAX_DEPTH))
    if error.startswith("Traceback"):
        error = error.rstrip().rpartition("\n")[2]
    return ToolOutcome(True, False, " ".join(error[:MAX_PARSED_LENGTH].split())[:MAX_ERROR_TEXT_LENGTH])


def _parse_short_json(value: Any) -> Any:
    if type(value) is str and len(value) <= MAX_PARSED_LENGTH and value.lstrip()[:1] in ("{", "[", '"'):
        try:
            return from_json(value)
        except ValueError:
            return value
    return value


def _find_error(result: Any) -> str | None:
    """Return the error message, which can be empty, or None if `result` is not an error."""
    if type(result) is str:
        return result if _ERROR_PREFIX.match(result) else None
    if type(result) is not dict or len(result) > MAX_ENVELOPE_KEYS:
        return None
    for key in _ERROR_KEYS:
        if error := result.get(key):
            return _get_message(error) or _get_message(result)
    status, status_code = result.get("status"), result.get("status_code", result.get("statusCode"))
    if (
        result.get("success") is False
        or result.get("ok") is False
        or status in ("error", "ERROR", "failure")
        or any(type(code) is int and 400 <= code < 600 for code in (status, status_code))
    ):
        return _get_message(result)
    content = result.get("content", result.get("result"))
    return _find_error(content) if type(content) is str else None


def _get_message(error: Any) -> str:
    if type(error) is list:
        error = error[0]
    if type(error) is dict:
        return next((error[key] for key in _MESSAGE_KEYS if type(error.get(key)) is str), "")
    return error if type(error) is str else ""


def _is_empty(result: Any, remaining_depth: int) -> bool:
    if type(result) is str:
        return len(result) <= MAX_NOTICE_LENGTH and (not result.strip() or bool(_EMPTY_NOTICE.match(result)))
    if type(result) not in (dict, list):
        return result is None
    if not result or not remaining_depth:
        return not result
    if type(result) is list:
        return len(result) == 1 and _is_empty(_parse_short_json(result[0]), remaining_depth - 1)
    if len(result) > MAX_ENVELOPE_KEYS:
        return False
    # An envelope is empty if all its collections are. Its scalars are counts, cursors or the query.
    contents = [
        value for key, value in result.items() if type(value) in (dict, list) and key not in _METADATA_KEYS
    ] or [_parse_short_json(result[key]) for key in _CONTENT_KEYS if key in result]
    return bool(contents) and all(_is_empty(value, remaining_depth - 1) for value in contents)
