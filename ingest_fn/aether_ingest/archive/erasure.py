"""Removes from an object the bytes that no run refers to, and adopts objects copied to a new location."""

import time
from typing import TypedDict

from aether_ingest.archive.format import Frame, decompress_body, erase_other_frames, get_frame_bytes
from aether_ingest.archive.leases import Lease, LocationArgument, check_lease_age, record_failure
from aether_ingest.archive.reading import build_relocation_error
from aether_ingest.archive.storage import ArchiveError, MissingObjectError, Storage
from aether_ingest.database import Database, Operation


class _Erasures(TypedDict):
    erasure_ids: list[int]


class _ClaimedObject(Lease, _Erasures):
    byte_count: int
    frames: list[Frame]


class _FinishArguments(Lease, _Erasures):
    run_count: int


CLAIM_ERASURE = Operation[LocationArgument, _ClaimedObject | None]("claim_archive_erasure")
FINISH_ERASURE = Operation[_FinishArguments, bool]("finish_archive_erasure")


def _verify_copy(storage: Storage, claimed: _ClaimedObject) -> None:
    """Raise unless the current location has an intact copy of an object that was written to another."""
    try:
        content = storage.read_object(claimed["key"])
    except MissingObjectError:
        raise build_relocation_error(claimed["key"], claimed["location"]) from None
    if not all(decompress_body(get_frame_bytes(content, item), item["digest"]) for item in claimed["frames"]):
        raise ArchiveError(f"the copy of {claimed['key']} is damaged")


def _erase_object(storage: Storage, claimed: _ClaimedObject, claimed_at: float) -> None:
    key = claimed["key"]
    # An upload that was never committed, such as one to a mistyped URL, has no size and need not exist.
    if claimed["location"] != storage.location and claimed["byte_count"]:
        _verify_copy(storage, claimed)
    if not claimed["frames"]:
        try:
            storage.delete_object(key)
        except MissingObjectError:
            if claimed["byte_count"]:
                raise
        return
    content = storage.read_object(key)
    if len(content) != claimed["byte_count"]:
        raise ArchiveError(f"{key} has {len(content)} bytes instead of {claimed['byte_count']}")
    if (erased := erase_other_frames(content, claimed["frames"])) == content:
        return
    # The object is the only copy of its other runs, so a faulty read must not be written back.
    if storage.read_object(key) != content:
        raise ArchiveError(f"{key} changed while it was being read")
    check_lease_age(claimed_at)
    storage.write_object(key, erased)
    if storage.read_object(key) != erased:
        raise ArchiveError(f"{key} differs from what was uploaded")


def erase_next_object(db: Database, storage: Storage) -> bool:
    """Return whether an object was processed."""
    claimed_at = time.time()
    if (claimed := db.execute(CLAIM_ERASURE, {"location": storage.location})) is None:
        return False
    lease: Lease = {
        "id": claimed["id"],
        "lease": claimed["lease"],
        "workflow": claimed["workflow"],
        "key": claimed["key"],
        "location": storage.location,
    }
    with record_failure(db, lease):
        _erase_object(storage, claimed, claimed_at)
        db.execute(
            FINISH_ERASURE,
            {**lease, "erasure_ids": claimed["erasure_ids"], "run_count": len(claimed["frames"])},
        )
        return True
    return False
