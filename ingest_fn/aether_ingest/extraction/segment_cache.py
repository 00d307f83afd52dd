"""Keeps the index segments of recent turns, because each run of a session receives all the earlier ones."""

from collections.abc import Callable
from hashlib import sha256
from threading import Lock

import msgspec

_ENTRY_OVERHEAD_BYTES = 500


class SegmentCache[Segment]:
    """Holds no text. The tenant is in the key, so response times reveal nothing about another's content."""

    def __init__(self, build_segment: Callable[[list[str]], Segment], max_bytes: int) -> None:
        self._build_segment, self._max_bytes = build_segment, max_bytes
        self._segments: dict[bytes, Segment] = {}
        self._byte_count = 0
        self._lock = Lock()

    def get_segment(self, tenant_id: str, texts: list[str]) -> Segment:
        key = sha256(msgspec.json.encode([tenant_id, texts])).digest()
        if (segment := self._segments.get(key)) is None:
            segment = self._build_segment(texts)
            self._add_segment(key, segment)
        return segment

    def _add_segment(self, key: bytes, segment: Segment) -> None:
        size_bytes = _ENTRY_OVERHEAD_BYTES + len(msgspec.json.encode(segment))
        with self._lock:
            self._segments[key] = segment
            self._byte_count += size_bytes
            if self._byte_count > self._max_bytes:
                self._segments, self._byte_count = {}, 0
