"""The archive's format: JSON Lines with one zstd frame for each run, under Hive-style keys."""

import re
import struct
import uuid
from collections.abc import Iterable
from compression import zstd
from datetime import date
from hashlib import sha256
from typing import TypedDict

_PLAIN_ID = re.compile(r"[a-z0-9_-]{1,64}")
_SKIPPABLE_FRAME_HEADER = struct.Struct("<II")
_SKIPPABLE_FRAME_MAGIC = 0x184D2A50
_COMPRESSION_LEVEL = 6


class Frame(TypedDict):
    byte_offset: int
    byte_count: int
    digest: uuid.UUID


def encode_partition_value(identifier: str) -> str:
    """Distinct for distinct ids, also on a file system that ignores case. Supabase Storage rejects `%`."""
    if _PLAIN_ID.fullmatch(identifier) and identifier != "null":  # engines read `null` as a missing value
        return identifier
    slug = re.sub(r"[^a-z0-9_]+", "-", identifier.lower())[:40].strip("-") or "id"
    return f"{slug}.{sha256(identifier.encode()).hexdigest()[:32]}"


def build_tenant_prefix(tenant_id: str) -> str:
    return f"tenant={encode_partition_value(tenant_id)}/"


def build_object_key(tenant_id: str, workflow_id: str, day: date) -> str:
    partition = f"{build_tenant_prefix(tenant_id)}workflow={encode_partition_value(workflow_id)}/date={day}"
    return f"{partition}/{uuid.uuid7().hex}.jsonl.zst"


def compute_digest(body: bytes) -> uuid.UUID:
    """Equals `aether.compute_body_digest` in SQL."""
    return uuid.UUID(bytes=sha256(body).digest()[:16])


def compress_body(body: bytes) -> bytes:
    return zstd.compress(body + b"\n", _COMPRESSION_LEVEL)


def decompress_body(compressed: bytes, digest: uuid.UUID) -> bytes | None:
    """None unless the frame is intact and its body has this digest."""
    try:
        body = zstd.decompress(compressed)[:-1]
    except zstd.ZstdError:
        return None
    return body if compute_digest(body) == digest else None


def get_frame_bytes(content: bytes, frame: Frame) -> bytes:
    return content[frame["byte_offset"] : frame["byte_offset"] + frame["byte_count"]]


def erase_other_frames(content: bytes, frames: Iterable[Frame]) -> bytes:
    """Replace everything outside `frames`, which are in order, with zero-filled frames that zstd skips.

    No offset changes, so the object can be replaced in place while it is being read.
    """
    result = bytearray()

    def pad_to_offset(offset: int) -> None:
        if offset > len(result):
            zero_count = offset - len(result) - _SKIPPABLE_FRAME_HEADER.size
            result.extend(_SKIPPABLE_FRAME_HEADER.pack(_SKIPPABLE_FRAME_MAGIC, zero_count))
            result.extend(bytes(zero_count))

    for frame in frames:
        pad_to_offset(frame["byte_offset"])
        result.extend(get_frame_bytes(content, frame))
    pad_to_offset(len(content))
    return bytes(result)
