"""Copies any Python value to JSON types, without mutating or consuming it."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MappingView
from datetime import date, time, timedelta
from enum import Enum
from gc import get_referents
from typing import Any

from pydantic_core import SchemaSerializer, from_json, to_json

from aether._import_lock import hold_import_lock
from aether._serialization.markers import MASKED, TRUNCATED, UNCAPTURED
from aether._serialization.secret_hints import may_contain_secret
from aether.message_shapes import PROMPT_KEYS, SCREENING_KEYS, is_message, is_message_json

MAX_VALUE_CHARS = 256_000
"""The limit for one field, such as a step's output, summed over its strings and keys."""
MAX_DEPTH = 32

_MAX_BASE64_CHARS = 8_000
_MIN_TOP_LEVEL_KEYS = 100
"""Kept even past the size limit, since they are a call's argument names or a payload's schema."""
_MAX_REPR_CHARS = 1_000
_MIN_STRING_CHARS = 200
_MAX_SECRET_CHARS = 2_048
"""The number of characters needed to recognize any secret."""
_MAX_WORD_CHARS = 100
# JSON parsers reject integers of more than 4,300 digits.
_MAX_INTEGER_BITS = 13_000
_BASE64 = re.compile(r"(data:[\w/+.-]{1,60};base64,)?[\w+/-]{76}[\w+/=\r\n-]{2000}", re.A)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALAR_TYPES = frozenset((float, bool, type(None)))
_STRINGIFIED_TYPE_NAMES = {
    "UUID",
    "Decimal",
    "Fraction",
    "PurePath",
    "complex",
    "SecretStr",
    "SecretBytes",
    "AnyUrl",
}
_to_strict_json = SchemaSerializer({"type": "any"}, {"ser_json_inf_nan": "strings"}).to_json
# The first call initializes tables under a lock. Make it at import, so that a fork cannot inherit the held
# lock.
from_json(_to_strict_json([{"a": 0.5}, to_json([{"a": date.min}]).decode()]))


def encode_if_plain_json(
    fields: dict[str, Any], keep_nulls: bool = False, reject_messages: bool = False
) -> bytes | None:
    """Fast path: encode `fields` if they contain only JSON types within the limits, else return None.

    With `reject_messages`, the result is also None if they contain values that a conversation repeats.
    """
    # to_json would consume an iterator and enforces no limits, so validate first, breadth-first.
    remaining_characters, depth, values = MAX_VALUE_CHARS, 0, fields.values()
    containers: list[Any] = [values]
    last_container_at_depth = values
    try:
        for items in containers:
            remaining_characters -= 4 * len(items)
            if remaining_characters < 0 or depth > MAX_DEPTH:
                return None
            for item in items:
                value_type = type(item)
                if value_type is str:
                    if len(item) > _MIN_STRING_CHARS:  # The final size check covers short strings.
                        remaining_characters -= len(item)
                        if len(item) > _MAX_BASE64_CHARS or (
                            reject_messages and (is_message_json(item) or _has_prompt_key(fields))
                        ):
                            return None
                elif value_type is dict:
                    containers.append(item.values())
                elif value_type is list or value_type is tuple:
                    if reject_messages and item:
                        # The call of `is_message` would add 5% to a step without messages.
                        is_candidate = type(first := item[0]) is not dict or not SCREENING_KEYS.isdisjoint(
                            first
                        )
                        if is_candidate and is_message(first):
                            return None
                    containers.append(item)
                elif (
                    item.bit_length() > _MAX_INTEGER_BITS
                    if value_type is int
                    else value_type not in _SCALAR_TYPES
                ):
                    return None
            if items is last_container_at_depth:
                depth, last_container_at_depth = depth + 1, containers[-1]
        if remaining_characters < 0:
            return None
        encoded = _to_strict_json(drop_null_fields(fields) if not keep_nulls and None in values else fields)
    except Exception:
        return None
    return encoded if len(encoded) <= MAX_VALUE_CHARS else None


def encode_value(value: Any, is_builtin: bool, max_characters: int = MAX_VALUE_CHARS) -> bytes:
    """Return the JSON of `snapshot_value(value)`. `is_builtin` asserts built-in types at any depth."""
    if is_builtin:  # There is no iterator to consume, so the limits can be checked on the result.
        try:
            encoded = _to_strict_json(value)
        except ValueError:
            return to_json(snapshot_value(value, max_characters))
        may_be_base64 = len(encoded) > _MAX_BASE64_CHARS and _has_base64_run(encoded)
        if len(encoded) <= MAX_VALUE_CHARS // 4 and not may_be_base64 and _is_shallow(value):
            return encoded
    elif type(value) is dict and (plain_json := encode_if_plain_json(value, keep_nulls=True)):
        return plain_json
    return to_json(snapshot_value(value, max_characters))


def _has_base64_run(encoded: bytes) -> bool:
    """Whether `encoded` may have more than `_MAX_BASE64_CHARS` bytes without a space."""
    step = _MAX_BASE64_CHARS // 2
    return any(encoded.find(b" ", start, start + step) < 0 for start in range(0, len(encoded) - step, step))


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):  # noqa: SIM110
        if not (level := get_referents(*level)):
            return True
    return False


def _has_prompt_key(fields: dict[str, Any]) -> bool:
    payload = fields.get("input_payload")
    return bool(fields.get("prompt_text")) or (type(payload) is dict and not PROMPT_KEYS.isdisjoint(payload))


def drop_null_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def snapshot_value(value: Any, max_characters: int = MAX_VALUE_CHARS, mark_hidden: bool = False) -> Any:
    """Copy `value` to JSON types. A part that exceeds `max_characters` or is unreadable becomes a marker.

    Model fields with `repr=False` or `exclude=True` are omitted, or masked if `mark_hidden` is true.
    """
    return _ValueCopier(max_characters, mark_hidden).copy_value(value)


def describe_error(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def drop_partial_word(prefix: str) -> str:
    """Drop the last word of `prefix`, which may be a truncated secret that no pattern would match."""
    end = prefix.rfind(" ", -_MAX_WORD_CHARS)
    return prefix[:end] if end > 0 else prefix


def _mask_and_truncate(text: str, max_length: int) -> str:
    """Truncate to `max_length`. Secrets are masked first, since a truncated one matches no pattern."""
    if len(text) <= max_length:
        return text
    prefix = text[: max_length + 2 * _MAX_SECRET_CHARS]
    is_complete = len(prefix) == len(text)
    if may_contain_secret(prefix.encode(errors="replace")):
        with hold_import_lock():
            from aether._serialization.secret_patterns import mask_prefix

        prefix = mask_prefix(prefix)
    # Masking shortens the prefix, which can move a partial secret at its end below max_length.
    end = max_length if is_complete else min(max_length, max(len(prefix) - _MAX_SECRET_CHARS, 0))
    return drop_partial_word(prefix[:end])


class _ValueCopier:
    def __init__(self, max_characters: int, mark_hidden: bool) -> None:
        self._remaining_characters, self._mark_hidden = max_characters, mark_hidden
        # Allow a 25% overrun in short strings, so that one long string does not displace the values after it.
        self._min_remaining_characters = -max_characters // 4
        self._ancestor_ids: set[int] = set()

    def copy_value(self, value: Any) -> Any:
        self._remaining_characters -= 4
        value_type = type(value)
        if value_type is str:
            return self._copy_string(value)
        if value is None or value_type is bool:
            return value
        if value_type is int:
            return value if value.bit_length() <= _MAX_INTEGER_BITS else f"{TRUNCATED} a huge integer"
        if value_type is float:
            return value if value - value == 0 else to_json(value, inf_nan_mode="constants").decode()
        if id(value) in self._ancestor_ids:
            return f"{UNCAPTURED} cycle"
        if len(self._ancestor_ids) >= MAX_DEPTH:
            return f"{TRUNCATED} nested more than {MAX_DEPTH} deep"
        self._ancestor_ids.add(id(value))
        try:
            return self._copy_by_type(value)
        except Exception as error:
            return f"{UNCAPTURED} {value_type.__name__} raised {type(error).__name__}"
        finally:
            self._ancestor_ids.discard(id(value))

    def _copy_by_type(self, value: Any) -> Any:
        value_type = type(value)
        if isinstance(value, (dict, Mapping)):
            return self._copy_object(list(value.items()))
        if isinstance(value, (list, tuple, set, frozenset, deque, MappingView)):
            return self._copy_array(value, len(value))  # type: ignore[arg-type]
        if isinstance(value, Enum):
            return self.copy_value(value.value)
        if isinstance(value, str):
            return self._copy_string(str.__str__(value))
        if isinstance(value, (int, float)):
            return self.copy_value(int(value) if isinstance(value, int) else float(value))
        if isinstance(value, (bytes, bytearray)):
            try:
                return self._copy_string(value.decode())
            except UnicodeDecodeError:
                return f"{UNCAPTURED} {len(value)} bytes"
        if isinstance(value, (date, time, timedelta)):
            return to_json(value).decode().strip('"')
        if isinstance(value, BaseException):
            return self._copy_string(describe_error(value))
        if isinstance(value, Iterator) or hasattr(value_type, "__anext__"):
            return f"{UNCAPTURED} {value_type.__name__}"
        if (fields := get_declared_fields(value, self._mark_hidden)) is not None:
            return self._copy_object(fields)
        if value_type.__module__ == "numpy" and hasattr(value, "tolist"):
            if value.size > self._remaining_characters:
                return f"{TRUNCATED} array of shape {value.shape}"
            return self.copy_value(value.tolist())
        if any(base.__name__ in _STRINGIFIED_TYPE_NAMES for base in value_type.__mro__):
            return self._copy_string(str(value))
        return self._copy_string(f"{UNCAPTURED} {_mask_and_truncate(repr(value), _MAX_REPR_CHARS)}")

    def _copy_string(self, text: str) -> str:
        length, max_length = len(text), max(self._remaining_characters, _MIN_STRING_CHARS)
        if length > _MAX_BASE64_CHARS and (base64_match := _BASE64.match(text)) and " " not in text:
            text = f"{text[: len(base64_match[1] or '') + 32]} {TRUNCATED} {length} characters in all"
        elif length > max_length:
            text = f"{_mask_and_truncate(text, max_length)} {TRUNCATED} {length} characters in all"
        self._remaining_characters -= len(text)
        return text if text.isascii() else _SURROGATE.sub("\ufffd", text)

    def _copy_object(self, items: list[tuple[Any, Any]]) -> dict[str, Any]:
        copied: dict[str, Any] = {}
        for key, item in items:
            if len(self._ancestor_ids) == 1 and len(copied) < _MIN_TOP_LEVEL_KEYS:
                self._remaining_characters = max(
                    self._remaining_characters, self._min_remaining_characters + 2 * _MIN_STRING_CHARS
                )
            if self._remaining_characters < self._min_remaining_characters:
                copied[TRUNCATED] = f"{len(items)} keys in all"
                break
            name = self.copy_value(key)
            name = name if isinstance(name, str) else to_json(name).decode()
            copied[name] = self.copy_value(item)
        return copied

    def _copy_array(self, items: Iterable[Any], item_count: int) -> list[Any]:
        copied: list[Any] = []
        for item in items:
            if self._remaining_characters < self._min_remaining_characters:
                copied.append(f"{TRUNCATED} {item_count} items in all")
                break
            copied.append(self.copy_value(item))
        return copied


def get_declared_fields(value: Any, mark_hidden: bool) -> list[tuple[Any, Any]] | None:
    """Return the (name, value) pairs of a pydantic model or dataclass, or None for another type."""
    value_type = type(value)
    declared_fields = getattr(value_type, "__pydantic_fields__", None) or getattr(
        value_type, "__dataclass_fields__", None
    )
    if declared_fields is None:
        return None
    hidden_names = {
        name for name, field in declared_fields.items() if not field.repr or getattr(field, "exclude", False)
    }
    included_names = [name for name in declared_fields if mark_hidden or name not in hidden_names]
    names = [*included_names, *(getattr(value, "__pydantic_extra__", None) or ())]
    return [(name, MASKED if name in hidden_names else getattr(value, name, None)) for name in names]
