"""The exact masking rules for JSON: a secret is a value under a sensitive name, or text in a known format."""

import json
import re
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from pydantic_core import from_json, to_json

from aether._serialization.card_numbers import is_card_number
from aether._serialization.markers import MASKED, MASKED_NUMBER
from aether._serialization.secret_hints import SECRET_OPTION, may_contain_secret
from aether._serialization.secret_names import (
    MAX_NAME_LENGTH,
    Sensitivity,
    classify_suffix,
    classify_words,
    is_secret_text,
)
from aether._serialization.secret_text import SESSION_COOKIE, mask_plain_text, mask_tokens_with_digest

_MIN_TOKEN_LENGTH = 15
_MIN_SECRET_TEXT_LENGTH = 7
_MIN_SECRET_NUMBER = 10
_CARD_NUMBER_RANGE = range(10**12, 10**19)
_SECRET_HEADER = re.compile(r"(?:proxy-)?authorization|(?:set-)?cookie|api-key|x-[\w-]+", re.I)
_SECRET_OPTION = re.compile(SECRET_OPTION)
_ID_NAME = re.compile(r"(?:(?:\b|_)(?:id|ID)|Id)s?\Z")
_PLACEHOLDER = re.compile(rf"{re.escape(MASKED)}(?:number|boolean)?#[0-9a-f]{{0,10}}[ .]*")
_ENTRY_NAME_FIELDS = (
    "name",
    "key",
    "Name",
    "Key",
    "ParameterKey",
    "header",
    "field",
    "variable",
    "OptionName",
)
_ENTRY_VALUE_FIELDS = ("value", "Value", "ParameterValue", "values")
_COOKIE_FLAGS = frozenset(("httpOnly", "httponly", "http_only", "HttpOnly", "sameSite", "same_site"))
# Maps the id of an array item to the item, which keeps the id in use, and its masked copy.
_masked_items: ContextVar[dict[int, tuple[Any, Any]] | None] = ContextVar("masked_items", default=None)


def mask_record_with_cache(record: dict[str, Any]) -> dict[str, Any]:
    with _masked_items.set({}):
        return _mask_record(record)


def mask_document(encoded: bytes) -> bytes:
    document = json.loads(encoded)
    masked = _mask_record(document) if isinstance(document, dict) else _mask_value(document)
    if masked == document:
        return encoded
    return _encode_json(masked, separators=(",", ":"))


def _encode_json(value: Any, separators: tuple[str, str] | None = None) -> bytes:
    """A lone surrogate stays escaped."""
    return json.dumps(value, ensure_ascii=False, separators=separators).encode(errors="backslashreplace")


def mask_prefix(text: str) -> str:
    """Mask the prefix of a longer text. Incomplete JSON is parsed partially, so that key rules apply."""
    if text.lstrip().startswith(("{", "[")) and not _starts_with_complete_json(text):
        with suppress(ValueError, TypeError):  # invalid JSON, or a lone surrogate
            parsed = from_json(text, allow_partial="trailing-strings")
            if (masked := _mask_value(parsed)) != parsed:
                return json.dumps(masked, ensure_ascii=False)
    return _mask_text(text)


def _starts_with_complete_json(text: str) -> bool:
    try:
        return bool(json.JSONDecoder().raw_decode(text.lstrip()))
    except ValueError, RecursionError:
        return False


def _mask_record(record: dict[str, Any]) -> dict[str, Any]:
    """Mask a top-level record, except for the key rules in its policy and scores.

    Their keys are user-defined names, such as a function `reset_password`, and do not denote secrets.
    """
    steps = record.get("steps")
    fields = record | {"steps": []} if isinstance(steps, list) else record
    masked = _mask_object(fields) if _has_hint(fields) else dict(fields)
    if isinstance(steps, list):
        masked["steps"] = [_mask_value(step) if _has_hint(step) else step for step in steps]
    if "guardrail_policy" in record:
        masked["guardrail_policy"] = record["guardrail_policy"]
    if "run_id" in record and isinstance(record.get("scores"), dict):
        masked["scores"] = {name: _mask_value(value) for name, value in record["scores"].items()}
    return masked


def _has_hint(value: Any) -> bool:
    """Encoding and scanning a step is several times faster than traversing it."""
    try:
        return may_contain_secret(to_json(value))
    except ValueError:
        return True


def _mask_value(value: Any) -> Any:
    if isinstance(value, str):
        return _mask_text(value)
    if isinstance(value, dict):
        return _mask_object(value)
    if not isinstance(value, list):
        return MASKED_NUMBER if _is_card_value(value, "") else value
    if value and (cache := _masked_items.get()) is not None and set(map(type, value)) == {dict}:
        return [(cache.get(id(item)) or _mask_item(item, cache))[1] for item in value]
    if all(map(_is_pair, value)):
        return [[_mask_text(name), _mask_field(name, item)] for name, item in value]
    # A value can follow its name in a list: a header pair, Node's rawHeaders, or a command's arguments.
    return [
        _mask_field(previous_item, item)
        if _is_secret_label(previous_item, len(value) == 2)
        else _mask_value(item)
        for previous_item, item in zip(["", *value], value, strict=False)
    ]


def _mask_item(item: dict[str, Any], cache: dict[int, tuple[Any, Any]]) -> tuple[Any, Any]:
    return cache.setdefault(id(item), (item, _mask_object(item) if _has_hint(item) else item))


def _is_secret_label(item: Any, in_pair: bool) -> bool:
    """Outside a two-item list, a lowercase `cookie` is more likely an ordinary word than a header name."""
    if not isinstance(item, str) or (item.isalpha() and item.islower() and not in_pair):
        return False
    return bool(_SECRET_HEADER.fullmatch(item) or _SECRET_OPTION.fullmatch(item))


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _is_card_value(value: Any, name: str) -> bool:
    if type(value) is int:
        return value in _CARD_NUMBER_RANGE and is_card_number(str(value), name)
    return type(value) is str and len(value) < 24 and value[:1].isdigit() and is_card_number(value, name)


def _mask_object(fields: dict[str, Any]) -> dict[str, Any]:
    rule_names = _get_rule_names(fields)
    masked = {}
    for name, value in fields.items():
        masked_name, value = _mask_key(name), _mask_field(rule_names.get(name, name), value)
        # Apply the rule for a masked key too, so that masking the result again changes nothing.
        masked[masked_name] = value if masked_name == name else _mask_field(masked_name, value)
    return masked


def _get_rule_names(fields: dict[str, Any]) -> dict[str, str]:
    """Map each key whose meaning depends on its siblings to the name that selects its masking rule."""
    rule_names = {"token": "text"} if "logprob" in fields else {}  # A piece of a model's output.
    if fields.get("kind") == "Secret":  # A Kubernetes manifest.
        rule_names |= {"data": "secret", "stringData": "secret"}
    # Headers, cookies and environment variables also appear as {"name": ..., "value": ...}. A score has the
    # same shape, and is recognized by its run_id.
    for value_field in _ENTRY_VALUE_FIELDS:
        if value_field in fields and "run_id" not in fields:
            entry_name = "cookie" if _is_cookie(fields) else _get_entry_name(fields)
            if entry_name is not None:
                rule_names[value_field] = entry_name
    return rule_names


def _get_entry_name(fields: dict[str, Any]) -> str | None:
    return next((name for field in _ENTRY_NAME_FIELDS if isinstance(name := fields.get(field), str)), None)


def _is_cookie(fields: dict[str, Any]) -> bool:
    if not isinstance(name := fields.get("name"), str):
        return False
    has_scope = "domain" in fields and not fields.keys().isdisjoint(("path", "expires", "expiry", "secure"))
    has_session_name = len(name) <= MAX_NAME_LENGTH and SESSION_COOKIE.fullmatch(name)
    return bool(has_scope or has_session_name or not _COOKIE_FLAGS.isdisjoint(fields))


def _mask_field(name: str, value: Any) -> Any:
    name = name[-MAX_NAME_LENGTH:]
    if sensitivity := classify_suffix(name):
        return _mask_leaves(value, sensitivity, keep_types=False)
    if sensitivity := classify_words(name):
        return _mask_leaves(value, sensitivity, keep_types=True)
    if "card" in name.lower():
        if _is_card_value(value, name):
            return MASKED if isinstance(value, str) else MASKED_NUMBER
    elif _ID_NAME.search(name):
        return _mask_id(value)
    return _mask_value(value)


def _mask_id(value: Any) -> Any:
    """One in ten numeric ids passes the Luhn check, so an id is never treated as a card number."""
    if isinstance(value, list):
        return list(map(_mask_id, value))
    if isinstance(value, str):
        return _mask_text(_mask_key(value, mask_cards=False), mask_cards=False)
    return _mask_value(value) if isinstance(value, dict) else value


def _mask_leaves(value: Any, sensitivity: Sensitivity, keep_types: bool) -> Any:
    """Mask the secret scalars in `value`. With `keep_types`, a marker records that a value was a number."""
    if sensitivity is not Sensitivity.ALWAYS:
        value = _mask_value(value) if not isinstance(value, str) else value
    return _replace_leaves(value, sensitivity, keep_types)


def _replace_leaves(value: Any, sensitivity: Sensitivity, keep_types: bool) -> Any:
    if isinstance(value, dict):
        return {
            _mask_key(name): _replace_leaves(item, sensitivity, keep_types) for name, item in value.items()
        }
    if isinstance(value, list):
        return [_replace_leaves(item, sensitivity, keep_types) for item in value]
    if isinstance(value, str):
        if keep_types and _PLACEHOLDER.fullmatch(value):
            return value
        return MASKED if is_secret_text(value, sensitivity) else _mask_text(value)
    if value is None or isinstance(value, bool) or sensitivity is not Sensitivity.ALWAYS:
        return value
    if not keep_types:
        return MASKED
    return MASKED_NUMBER if isinstance(value, int) and value >= _MIN_SECRET_NUMBER else value


def _mask_key(text: str, mask_cards: bool = True) -> str:
    """Mask a key or id, with a suffix so that distinct values stay distinct."""
    if len(text) < _MIN_TOKEN_LENGTH or not may_contain_secret(text.encode(errors="replace")):
        return text
    if mask_cards and _is_card_value(text, ""):
        return MASKED + text[-4:]  # A digest of a card number could be reversed by brute force.
    return _mask_text(mask_tokens_with_digest(text), mask_cards=False)


def _mask_text(text: str, mask_cards: bool = True) -> str:
    if len(text) < _MIN_SECRET_TEXT_LENGTH or not may_contain_secret(text.encode(errors="replace")):
        return text
    if text.lstrip().startswith(("{", "[")):
        try:
            parsed = json.loads(text)
            masked = _mask_value(parsed)
            return text if masked == parsed else _encode_json(masked).decode()
        except ValueError, RecursionError:
            pass
    return mask_plain_text(text, mask_cards)
