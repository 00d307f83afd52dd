"""Parsing the `score` filter of a history request."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TypedDict

from aether.wire.error_codes import ErrorCode
from aether.wire.fields import normalize_id
from aether_ingest.errors import ApiException

_FILTER = re.compile(
    r"""\s* (?P<negation>!?) \s* (?P<name> "(?:[^"\\]|\\["\\])+" | [^\s"!<=>][^!<=>]*? )
    \s* (?: (?P<operator> <= | >= | != | ==? | < | > ) \s* (?P<operand> \S.*? ) \s* )?""",
    re.VERBOSE | re.DOTALL,
)
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_MAX_FLOAT = sys.float_info.max


class ScoreCondition(TypedDict, total=False):
    """The fields of the SQL type `aether.score_condition`."""

    name: str
    low: float
    high: float
    label: str
    matches_any_label: bool
    is_negated: bool


def _build_error(text: str, cause: str) -> ApiException:
    return ApiException(422, ErrorCode.INVALID_REQUEST, f"score: {text[:100]!r} {cause}")


def _parse_number(operand: str) -> float | None:
    if _NUMBER.fullmatch(operand) and abs(number := float(operand)) < _MAX_FLOAT:
        return number
    return _BOOLEANS.get(operand.lower())


def _parse_filter(text: str) -> Iterator[ScoreCondition]:
    match = _FILTER.fullmatch(text)
    if not match or (match["negation"] and match["operator"]):
        raise _build_error(text, "is not a filter; write name, !name, name=label or name<0.5")
    name, operator, operand = match.group("name", "operator", "operand")
    name = normalize_id(json.loads(name, strict=False) if name.startswith('"') else name)
    base: ScoreCondition = {"name": name, "is_negated": False}
    any_number = base | {"low": -_MAX_FLOAT, "high": _MAX_FLOAT}
    if operator in (None, "!="):
        yield any_number | {"matches_any_label": True, "is_negated": bool(match["negation"])}
    if operator is None:
        return
    number = _parse_number(operand)
    if operator in ("=", "==", "!="):
        equality = base | {"label": operand, "is_negated": operator == "!="}
        yield equality if number is None else equality | {"low": number, "high": number}
    elif number is None:
        raise _build_error(text, f"needs a number after {operator}")
    elif operator in ("<", "<="):
        yield any_number | {"high": number if operator == "<=" else math.nextafter(number, -math.inf)}
    else:
        yield any_number | {"low": number if operator == ">=" else math.nextafter(number, math.inf)}


def parse_score_filters(filters: Iterable[str]) -> list[ScoreCondition] | None:
    """Return the conditions that a run must all meet, or None if there is no filter."""
    return [condition for text in filters for condition in _parse_filter(text[:1000])] or None
