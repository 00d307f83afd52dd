"""Moves the content of due runs into a new object."""

import time
from collections.abc import Iterator
from datetime import date
from typing import TypedDict

from aether_ingest.archive.format import (
    Frame,
    build_object_key,
    compress_body,
    compute_digest,
    decompress_body,
    get_frame_bytes,
)
from aether_ingest.archive.leases import Lease, LocationArgument, check_lease_age, record_failure
from aether_ingest.archive.storage import ArchiveError, Storage
from aether_ingest.database import Database, Operation

# An object ends with the run that reaches any of these limits.
MAX_OBJECT_BYTES, MAX_UNCOMPRESSED_BYTES, MAX_READ_SECONDS = 8_000_000, 64_000_000, 4


class _RunVersion(TypedDict):
    run_id: str
    version: str


class _RunList(TypedDict):
    workflow: int
    runs: list[_RunVersion]


class _Batch(_RunList):
    tenant_id: str
    workflow_id: str
    day: date


class _BeginArguments(LocationArgument):
    tenant_id: str
    workflow: int
    key: str


class _Intent(TypedDict):
    id: str
    lease: str


class _RunFrame(Frame, _RunVersion):
    body_bytes: int


class _CommitArguments(Lease):
    byte_count: int
    frames: list[_RunFrame]


FIND_RUNS = Operation[LocationArgument, _Batch | None]("find_archivable_runs")
BEGIN_UPLOAD = Operation[_BeginArguments, _Intent | None]("begin_archive_upload")
READ_BODIES = Operation[_RunList, list[str | None]]("archivable_bodies")
COMMIT_UPLOAD = Operation[_CommitArguments, int]("commit_archive_upload")


def _read_bodies(db: Database, batch: _Batch) -> Iterator[tuple[_RunVersion, bytes]]:
    """Yield each run that has not changed, with its body."""
    runs = batch["runs"]
    while runs:
        bodies = db.execute(READ_BODIES, {"workflow": batch["workflow"], "runs": runs})
        for run, body in zip(runs, bodies, strict=False):
            if body is not None:
                yield run, body.encode().replace(b"\n", b" ")  # in JSON, a line break is only whitespace
        runs = runs[len(bodies) :]


def _build_object(db: Database, batch: _Batch) -> tuple[bytes, list[_RunFrame]]:
    content, frames = bytearray(), list[_RunFrame]()
    total_bytes, deadline = 0, time.monotonic() + MAX_READ_SECONDS
    for run, body in _read_bodies(db, batch):
        compressed = compress_body(body)
        frame = Frame(byte_offset=len(content), byte_count=len(compressed), digest=compute_digest(body))
        frames.append({**run, **frame, "body_bytes": len(body)})
        content += compressed
        total_bytes += len(body)
        is_full = len(content) >= MAX_OBJECT_BYTES or total_bytes >= MAX_UNCOMPRESSED_BYTES
        if is_full or time.monotonic() > deadline:
            break
    return bytes(content), frames


def _verify_object(storage: Storage, key: str, content: bytes, frames: list[_RunFrame]) -> None:
    stored = storage.read_object(key)
    if stored != content or not all(
        decompress_body(get_frame_bytes(stored, frame), frame["digest"]) for frame in frames
    ):
        raise ArchiveError(f"{key} differs from what was uploaded")


def upload_next_object(db: Database, storage: Storage) -> int:
    """Return the number of runs that were due. It is 0 if the storage failed."""
    if (batch := db.execute(FIND_RUNS, {"location": storage.location})) is None:
        return 0
    location, workflow, claimed_at = storage.location, batch["workflow"], time.time()
    key = build_object_key(batch["tenant_id"], batch["workflow_id"], batch["day"])
    intent = db.execute(
        BEGIN_UPLOAD,
        {"location": location, "workflow": workflow, "key": key, "tenant_id": batch["tenant_id"]},
    )
    if intent is None:
        return len(batch["runs"])
    lease: Lease = {**intent, "location": location, "workflow": workflow, "key": key}
    content, frames = _build_object(db, batch)
    with record_failure(db, lease):
        if frames:
            check_lease_age(claimed_at)
            storage.write_object(key, content)
            _verify_object(storage, key, content, frames)
        db.execute(COMMIT_UPLOAD, {**lease, "byte_count": len(content), "frames": frames})
        return len(batch["runs"])
    return 0
