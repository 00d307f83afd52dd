"""Event ids, which a tool passes to the service that it calls.

The first 60 bits of an id depend only on its run. A service that logs nothing but the id therefore still
identifies the calling run, even for a call that the run never reported.
"""

import hashlib
import os
from uuid import UUID

_RUN_PREFIX_BYTES = 8


def derive_id(*parts: str) -> UUID:
    """Return a UUID that depends only on `parts`."""
    return _build_uuid(hashlib.sha256("\0".join(parts).encode(errors="replace")).digest())


def generate_event_id(execution_id: UUID) -> UUID:
    """Return a random id with the prefix of the run `execution_id`."""
    return _build_uuid(execution_id.bytes[:_RUN_PREFIX_BYTES] + os.urandom(16 - _RUN_PREFIX_BYTES))


def has_run_prefix(execution_id: UUID, event_id: UUID) -> bool:
    """Whether `event_id` has the prefix of the run `execution_id`."""
    return event_id.bytes[:_RUN_PREFIX_BYTES] == execution_id.bytes[:_RUN_PREFIX_BYTES]


def is_sdk_event_id(event_id: str) -> bool:
    """Whether `event_id` has the format of this module's ids, and so starts with the prefix of some run."""
    try:
        return UUID(event_id).version == 8
    except ValueError:
        return False


def _build_uuid(source: bytes) -> UUID:
    """Set the version to 8, which RFC 9562 reserves for custom layouts."""
    octets = bytearray(source[:16])
    octets[6] = 0x80 | octets[6] & 0x0F
    octets[8] = 0x80 | octets[8] & 0x3F
    return UUID(bytes=bytes(octets))
