"""Validation of a webhook's custom headers. An error names no header, because any part may be a secret."""

import re

MAX_HEADER_COUNT = 20
MAX_NAME_LENGTH = 100
MAX_VALUE_LENGTH = 4_096
_NAME_PATTERN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")  # a token of RFC 9110
_VALUE_PATTERN = re.compile(r"[ -~]+")
_RESERVED_NAMES = frozenset(
    {"host", "content-type", "content-length", "content-encoding", "transfer-encoding", "connection"}
    | {"keep-alive", "upgrade", "te", "trailer", "expect"}
    | {"webhook-id", "webhook-timestamp", "webhook-signature"}
)


def validate_headers(headers: dict[str, str]) -> dict[str, str]:
    """Return `headers` without spaces around their values, or raise ValueError."""
    if len(headers) > MAX_HEADER_COUNT:
        raise ValueError(f"at most {MAX_HEADER_COUNT} headers are allowed")
    if len({name.lower() for name in headers}) < len(headers):
        raise ValueError("two headers have the same name")
    stripped_headers = {name: value.strip(" ") for name, value in headers.items()}
    for number, (name, value) in enumerate(stripped_headers.items(), 1):
        if len(name) > MAX_NAME_LENGTH or not _NAME_PATTERN.fullmatch(name):
            raise ValueError(f"the name of header {number} must be 1 to {MAX_NAME_LENGTH} token characters")
        if name.lower() in _RESERVED_NAMES:
            raise ValueError(f"header {number} has a name that Aether or HTTP reserves")
        if len(value) > MAX_VALUE_LENGTH or not _VALUE_PATTERN.fullmatch(value):
            raise ValueError(
                f"the value of header {number} must be 1 to {MAX_VALUE_LENGTH:,} printable ASCII characters"
            )
    return stripped_headers
