"""Digests of argument values, and detection of targets: values that identify a recipient or resource."""

import re
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from aether.masking import MASKED, MASKED_NUMBER, TRUNCATED, get_placeholder_type, has_secret_suffix
from aether.normalization.addresses import HOST_ADDRESS, find_addresses, remove_url_prefix

MAX_VALUE_LENGTH = 200
MAX_VALUE_WORDS = 3
MAX_ADDRESSES = 10

_NUMBER_OR_TIMESTAMP = re.compile(r"[\d\W_tz]*")
_PHONE_OR_ACCOUNT_NUMBER = re.compile(r"\+?\d{7,}")

type ValueAnalysis = tuple[str | None, list[tuple[str, str]]]
"""The value's digest, or None for free text, and a (target, digest) pair for each target in the value."""


def compute_digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=5).hexdigest()


@lru_cache(maxsize=4096)
def is_secret_path(path: str) -> bool:
    """A string under a name such as `token` is not a fact, because only some of its values are masked."""
    return any(map(has_secret_suffix, path.split(".")))


def analyze_value(value: Any) -> ValueAnalysis:
    """Analyze a scalar argument. 100, 100.0 and "100" have the same digest."""
    text = str(int(value) if type(value) is float and value.is_integer() else value)
    analyze = _analyze_text_cached if len(text) <= MAX_VALUE_LENGTH else _analyze_text
    return analyze(text, type(value) is str)


def _analyze_text(text: str, is_string: bool) -> ValueAnalysis:
    if _is_free_text(text):
        targets = map(_normalize_address, find_addresses(text, HOST_ADDRESS)[:MAX_ADDRESSES])
        return None, [(target, compute_digest(target)) for target in targets]
    digest = compute_digest(text := _normalize_address(text))
    return digest, [(text, digest)] if is_string and _is_identifier(text) else []


_analyze_text_cached = lru_cache(maxsize=4096)(_analyze_text)  # Most argument values recur.


def _normalize_address(text: str) -> str:
    """Remove differences in case, scheme, `www.` and trailing slashes."""
    return remove_url_prefix(text.lower()).rstrip("/")


def _is_free_text(text: str) -> bool:
    """Prose, truncated values and partially masked values are not usable as identifiers."""
    is_altered = (
        TRUNCATED in text or text == MASKED_NUMBER or (MASKED in text and not get_placeholder_type(text))
    )
    return is_altered or len(text) > MAX_VALUE_LENGTH or text.count(" ") >= MAX_VALUE_WORDS


def _is_identifier(text: str) -> bool:
    if " " in text or get_placeholder_type(text) in ("number", "boolean"):
        return False
    return not _NUMBER_OR_TIMESTAMP.fullmatch(text) or bool(_PHONE_OR_ACCOUNT_NUMBER.fullmatch(text))
