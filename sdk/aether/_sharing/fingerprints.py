"""Detects whether a value has changed at any depth, several times faster than encoding it as JSON.

A fingerprint is a pickle that is never loaded. Unlike `==`, it distinguishes 1, 1.0 and True and the order of
keys, and it calls no method of the application's objects.
"""

from datetime import UTC, datetime
from enum import Enum
from io import BytesIO
from pickle import Pickler
from typing import Any

_PROTOCOL = 3
"""The latest one without frames, whose length headers would differ between a list and its prefix."""
_PADDING = (None,) * 4
"""A tuple of fewer items is pickled without a leading mark."""
_LIST_HEADER_BYTES = len(b"\x80\x03(NNNN")
_LIST_TRAILER_BYTES = len(b"t.")
_EMPTY_CONTAINERS = b"}]"
"""The pickle of a dict or list starts with that of an empty one."""


class _FingerprintPickler(Pickler):
    has_objects = False

    def reducer_override(self, value: Any) -> Any:
        """Called for each value that is not of a built-in type. Raises TypeError if its state is unknown."""
        if value is slice:
            return NotImplemented
        self.has_objects, value_type = True, type(value)
        state: Any
        if hasattr(value_type, "__pydantic_fields__"):
            state = value.__dict__, getattr(value, "__pydantic_extra__", None)
        elif fields := getattr(value_type, "__dataclass_fields__", None):
            state = [getattr(value, name, None) for name in fields]
        elif isinstance(value, Enum):
            state = value.value
        elif value_type is datetime and value.tzinfo in (None, UTC):
            state = value.isoformat()
        else:
            raise TypeError(f"cannot fingerprint a {value_type.__name__}")
        return slice, (id(value_type), state)  # Any callable will do.


def compute_fingerprint(items: tuple[Any, ...]) -> tuple[bytes | None, bool]:
    """Return the fingerprint of a list, and whether the list has only built-in types at any depth.

    Lists with equal fingerprints have equal JSON copies. The fingerprint is None if that cannot be ensured.
    It starts with the fingerprint of each prefix of the list.
    """
    buffer = BytesIO()
    pickler = _FingerprintPickler(buffer, _PROTOCOL)
    pickler.fast = True  # Without the memo, the result does not depend on which objects are identical.
    try:
        pickler.dump(_PADDING + items)
    except Exception:
        return None, False
    buffer.truncate(buffer.tell() - _LIST_TRAILER_BYTES)
    return buffer.getvalue(), not pickler.has_objects


def has_prefix(fingerprint: bytes, prefix: bytes) -> bool:
    """Whether the list of `fingerprint` starts with the list of `prefix`."""
    return fingerprint.startswith(prefix) and prefix[-1] not in _EMPTY_CONTAINERS


def remove_suffix(fingerprint: bytes, last_items: tuple[Any, ...]) -> bytes:
    """Return the fingerprint of the same list without its `last_items`."""
    suffix, _ = compute_fingerprint(last_items)
    return fingerprint.removesuffix(suffix[_LIST_HEADER_BYTES:]) if suffix else fingerprint
