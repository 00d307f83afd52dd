"""Hashing and comparison of tool arguments for approvals, and marking of masked argument values."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from aether._serialization.markers import UNCAPTURED
from aether._serialization.serializer import snapshot_value


def hash_arguments(arguments: Any) -> str:
    """Return a SHA-256 of the complete arguments, including values that recording masks or truncates."""
    try:
        text = json.dumps(arguments, sort_keys=True, default=_convert_for_hashing)
    except TypeError, ValueError, RecursionError:  # Unsortable keys, non-JSON keys or a cycle.
        text = ascii(arguments)
    return hashlib.sha256(text.encode()).hexdigest()


def matches_requested_arguments(actual: Any, requested: Any) -> bool:
    """Whether the JSON value `actual` equals `requested` up to type coercion ("500" to 500) and defaults."""
    if isinstance(actual, dict) and isinstance(requested, dict):
        return all(
            name in actual and matches_requested_arguments(actual[name], value)
            for name, value in requested.items()
        )
    if isinstance(actual, list) and isinstance(requested, list):
        return len(actual) == len(requested) and all(
            map(matches_requested_arguments, actual, requested, strict=True)
        )
    if isinstance(actual, str) != isinstance(requested, str):
        try:
            return Decimal(str(actual)) == Decimal(str(requested))
        except ArithmeticError:
            return str(actual).lower() == str(requested).lower()
    return bool(actual == requested)


def normalize_argument_key(key: str) -> str:
    """Apply Unicode NFKC, as Python does to parameter names, so that no other form of a key evades a rule."""
    return unicodedata.normalize("NFKC", key)


def normalize_argument_keys(value: Any) -> Any:
    """Return the JSON `value` with its keys normalized at any depth, as those in a policy are.

    If two keys become equal and their values differ, it is unknown which one the tool reads. The value is
    then replaced by a marker, which no condition accepts.
    """
    if isinstance(value, list):
        return [normalize_argument_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    normalized: dict[str, Any] = {}
    for key, item in value.items():
        normalized_key, normalized_item = normalize_argument_key(key), normalize_argument_keys(item)
        if normalized.setdefault(normalized_key, normalized_item) != normalized_item:
            normalized[normalized_key] = f"{UNCAPTURED} duplicate key"
    return normalized


def _convert_for_hashing(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):
        return sorted(map(hash_arguments, value))
    if isinstance(value, (bytes, bytearray, memoryview)):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, (Decimal, date, time, timedelta)):
        return str(value)
    for method_name in ("get_secret_value", "tolist"):
        if callable(getattr(value, method_name, None)):
            return getattr(value, method_name)()
    if hasattr(value, "__pydantic_fields__"):
        return vars(value) | (getattr(value, "__pydantic_extra__", None) or {})
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    # The default repr is a memory address, which survives mutation and can be reused by another object.
    public_attributes = {
        name: item for name, item in getattr(value, "__dict__", {}).items() if name[:1] != "_"
    }
    return [repr(value), snapshot_value(public_attributes)]
