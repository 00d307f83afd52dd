"""Replaces the characters of JSON text that Postgres cannot store."""

import re

# An escaped backslash and a surrogate pair match first, so that they are left unchanged.
_ESCAPE_SEQUENCE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(u0000)|(ud[89a-f]..))", re.IGNORECASE)
_NUL_OR_SURROGATE = re.compile(rb"\\u(?:0000|[dD][89a-fA-F])")


def sanitize_json(document: bytes) -> bytes:
    """Replace each NUL and lone surrogate, which jsonb rejects, with a visible character."""
    if not _NUL_OR_SURROGATE.search(document):
        return document
    return _ESCAPE_SEQUENCE.sub(
        lambda match: rb"\u2400" if match[1] else rb"\ufffd" if match[2] else match[0], document
    )
