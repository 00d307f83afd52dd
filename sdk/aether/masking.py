"""Masks secrets in JSON: in the SDK before spooling or sending, and in the ingest function before storage.

A fast scan for hints runs first. The exact rules are imported, and so compiled, only after a hint matches.
"""

import re
from typing import Any

from aether._import_lock import hold_import_lock
from aether._serialization.markers import MASKED, MASKED_NUMBER, TRUNCATED, UNCAPTURED
from aether._serialization.secret_hints import may_contain_secret

__all__ = [
    "MASKED",
    "MASKED_NUMBER",
    "TRUNCATED",
    "UNCAPTURED",
    "get_placeholder_type",
    "has_secret_suffix",
    "mask_json",
    "mask_parsed_record",
    "may_contain_secret",
]

_PLACEHOLDER_PATTERN = re.compile(re.escape(MASKED) + "(number|boolean)?#")


def mask_json(encoded: bytes) -> bytes:
    """Mask the secrets in a JSON document, or return `encoded` itself if it contains none.

    Keys, nesting and a top-level `guardrail_policy` are preserved. The hint scan does not decode ASCII
    letters written as \\u escapes, so re-encode JSON from an untrusted source first.
    """
    if not may_contain_secret(encoded):
        return encoded
    with hold_import_lock():
        from aether._serialization.secret_patterns import mask_document

    return mask_document(encoded)


def mask_parsed_record(record: dict[str, Any]) -> dict[str, Any]:
    """Like `mask_json`, for a parsed record. An object that several arrays contain is masked once."""
    with hold_import_lock():
        from aether._serialization.secret_patterns import mask_record_with_cache

    return mask_record_with_cache(record)


def has_secret_suffix(name: str) -> bool:
    """Return whether `name` ends with a secret word, as `db_password` and `token` do."""
    with hold_import_lock():
        from aether._serialization.secret_names import classify_suffix

    return classify_suffix(name[-100:]) is not None


def get_placeholder_type(text: str) -> str | None:
    """Return the JSON type of the value that a shapes-only placeholder replaced, or None for other text."""
    match = _PLACEHOLDER_PATTERN.match(text)
    return (match[1] or "string") if match else None
