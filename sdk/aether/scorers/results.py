"""Converts what a scorer returns to named scores with reasons."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from numbers import Real
from reprlib import repr as abbreviate_repr
from typing import Any

from pydantic import TypeAdapter, ValidationError

from aether.limits import MAX_AMOUNT, MAX_COMMENT_LENGTH, MAX_ID_LENGTH
from aether.wire.fields import Id

type Value = bool | float | str

MAX_SCORES_PER_SCORER = 50
_VALUE_KEYS = ("value", "score")
_REASON_KEYS = ("reason", "comment")
_id_adapter: TypeAdapter[str] = TypeAdapter(Id)


@dataclass
class Scoring:
    """The scores of one output. `reasons` is keyed by score name, and `errors` by scorer name."""

    scores: dict[str, Value] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def parse_result(scorer_name: str, result: Any) -> Scoring:
    """Raises ValueError if any part of `result` is not a score."""
    shared_reason, results = None, {scorer_name: result}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping):
        result, shared_reason = result
    if isinstance(result, Mapping) and not _is_single_score(result):
        shared_reason = _get_first(result, _REASON_KEYS) or shared_reason
        results = {name: item for name, item in result.items() if name not in _REASON_KEYS}
    if not 1 <= len(results) <= MAX_SCORES_PER_SCORER:
        raise ValueError(f"returned {len(results)} scores; expected 1 to {MAX_SCORES_PER_SCORER}")
    scoring = Scoring()
    for key, item in results.items():
        name = parse_score_name(key)
        value, reason = _split_reason(item)
        scoring.scores[name] = _parse_value(value)
        reason = shared_reason if reason is None else reason
        if reason is not None and not isinstance(reason, str):
            raise ValueError(f"returned the reason {abbreviate_repr(reason)}; expected a string")
        if reason:
            scoring.reasons[name] = reason[:MAX_COMMENT_LENGTH]
    return scoring


def parse_score_name(name: Any) -> str:
    try:
        return _id_adapter.validate_python(name)
    except ValidationError:
        raise ValueError(
            f"{abbreviate_repr(name)} is not a score name: expected 1 to {MAX_ID_LENGTH} printable characters"
        ) from None


def _get_first(mapping: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if key in mapping), None)


def _is_single_score(mapping: Mapping[str, Any]) -> bool:
    keys = [key for key in mapping if key not in _REASON_KEYS]
    return len(keys) == 1 and keys[0] in _VALUE_KEYS


def _split_reason(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple) and len(item) == 2:
        return item[0], item[1]
    if isinstance(item, Mapping) and _is_single_score(item):
        return _get_first(item, _VALUE_KEYS), _get_first(item, _REASON_KEYS)
    return item, None


def _parse_value(value: Any) -> Value:
    if isinstance(value, Enum):
        value = value.value
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, Real | Decimal) and math.isfinite(value) and abs(float(value)) <= MAX_AMOUNT:
        return float(value)
    if isinstance(value, str) and 0 < len(value.strip()) <= MAX_ID_LENGTH:
        return value.strip()
    raise ValueError(
        f"returned {abbreviate_repr(value)}; expected a boolean, a finite number, "
        f"or a label of 1 to {MAX_ID_LENGTH} characters"
    )
