"""Resolves the pointers that SQL returns in place of archived bodies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

from pydantic import TypeAdapter
from pydantic_core import from_json

from aether.wire.response import EmptyResponse
from aether_ingest.archive.format import Frame, decompress_body
from aether_ingest.archive.storage import ArchiveError, MissingObjectError, Storage, get_storage
from aether_ingest.cancellation import raise_if_cancelled
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException

MAX_PREFETCH_BYTES = 4_000_000
"""Of compressed frames. Each is decompressed only when its run is consumed."""
MAX_CONCURRENT_READS = 8
_CONTENT_ARCHIVED = "content_archived"  # raised by aether.read_archived_body


class _Pointer(Frame):
    id: int
    location: str
    key: str


class _RestoreArguments(TypedDict):
    id: int
    body: str


_POINTER_ADAPTER = TypeAdapter(_Pointer)
RESTORE_BODY = Operation[_RestoreArguments, EmptyResponse]("restore_archived_body")


def is_pointer(body: Any) -> bool:
    """A run cannot imitate a pointer, because it always has other keys."""
    return isinstance(body, dict) and body.keys() == {"archive_frame"}


def _parse_pointer(body: Any) -> _Pointer | None:
    return _POINTER_ADAPTER.validate_python(body["archive_frame"]) if is_pointer(body) else None


def build_relocation_error(key: str, location: str) -> ArchiveError:
    return ArchiveError(
        f"{key} was written to {location}; copy it to the current AETHER_ARCHIVE_URL, or change that back"
    )


def _read_object_frames(storage: Storage, pointers: list[_Pointer]) -> list[bytes]:
    key, location = pointers[0]["key"], pointers[0]["location"]
    try:
        return storage.read_ranges(key, [(item["byte_offset"], item["byte_count"]) for item in pointers])
    except MissingObjectError:
        if location != storage.location:
            raise build_relocation_error(key, location) from None
        raise


def _read_frames(db: Database, pointers: list[_Pointer]) -> dict[int, bytes]:
    """Return each compressed frame by its id."""
    if not pointers:
        return {}
    if (storage := get_storage(db.settings)) is None:
        raise ArchiveError("this run is archived, and AETHER_ARCHIVE_URL is not set")
    raise_if_cancelled()
    pointers_by_key = defaultdict[str, list[_Pointer]](list)
    for pointer in pointers:
        pointers_by_key[pointer["key"]].append(pointer)
    groups = pointers_by_key.values()
    with ThreadPoolExecutor(MAX_CONCURRENT_READS) as pool:
        results = list(pool.map(lambda group: _read_object_frames(storage, group), groups))
    return {
        pointer["id"]: frame
        for group, frames in zip(groups, results, strict=True)
        for pointer, frame in zip(group, frames, strict=True)
    }


def _decompress_frame(frames: dict[int, bytes], pointer: _Pointer) -> bytes:
    if (body := decompress_body(frames[pointer["id"]], pointer["digest"])) is None:
        raise ArchiveError(f"{pointer['key']} is damaged at byte {pointer['byte_offset']}")
    return body


def _group_by_size(bodies: Iterable[Any]) -> Iterator[list[tuple[Any, _Pointer | None]]]:
    group: list[tuple[Any, _Pointer | None]] = []
    group_bytes = 0
    for body in bodies:
        group.append((body, pointer := _parse_pointer(body)))
        if pointer and (group_bytes := group_bytes + pointer["byte_count"]) >= MAX_PREFETCH_BYTES:
            yield group
            group, group_bytes = [], 0
    yield group


def resolve_bodies(db: Database, bodies: Iterable[Any]) -> Iterator[Any]:
    """Yield each result of `read_run_body` or `read_run_content`, with a pointer replaced by its run."""
    for group in _group_by_size(bodies):
        frames = _read_frames(db, [pointer for _, pointer in group if pointer])
        for body, pointer in group:
            yield from_json(_decompress_frame(frames, pointer)) if pointer else body


def resolve_body(db: Database, body: Any) -> Any:
    return next(resolve_bodies(db, [body]))


def retry_with_restored_bodies[Result](db: Database, store_runs: Callable[[], Result]) -> Result:
    """Call `store_runs` until SQL has each archived body that it must compare with a resent run."""
    while True:
        try:
            return store_runs()
        except ApiException as error:
            if error.code != _CONTENT_ARCHIVED or not (pointer := _parse_pointer(from_json(error.detail))):
                raise
        body = _decompress_frame(_read_frames(db, [pointer]), pointer)
        db.execute(RESTORE_BODY, {"id": pointer["id"], "body": body.decode()})
