"""The spool: a queue of undelivered records in append-only files, with one directory for each deployment.

A process holds a lock on each file that it writes or sends, and the operating system releases the lock when
the process dies. So any process may send any unlocked file. Files are not synced: a killed process loses
nothing, but a power failure may. A record that cannot be written to disk is buffered in memory.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from hashlib import sha256
from io import FileIO
from pathlib import Path
from threading import RLock

from aether._logging import warn_once
from aether._runtime import runtime
from aether.settings import Settings

if sys.platform != "win32":
    import fcntl

MAX_DISK_BYTES = 512_000_000
MAX_MEMORY_BYTES = 32_000_000
BATCH_BYTES = 2_000_000
BATCH_RECORDS = 200
RETRY_FILE_PREFIX = "retry-"
_DISK_RETRY_SECONDS = 1


def get_spool_directory(settings: Settings) -> Path:
    return settings.data_dir / "spool" / (_hash_text(settings.api_url) if settings.api_url else "embedded")


def close_inherited_files() -> None:
    """A forked child would otherwise keep its parent's files locked after the parent has died."""
    for file in list(runtime.open_spool_files):
        file.close()


def count_file_records(path: Path) -> int:
    try:
        return path.read_bytes().count(b"\n")
    except OSError:
        return 0


class Batch:
    """The lines of one request, and the locked file that contains them. `file` is None if in memory."""

    def __init__(self, lines: list[bytes], file: FileIO | None = None) -> None:
        self.lines, self.file = lines, file

    def delete(self) -> None:
        if self.file:
            with closing(self.file):
                Path(self.file.name).unlink(missing_ok=True)


class Spool:
    def __init__(self, settings: Settings) -> None:
        self.directory = get_spool_directory(settings)
        self._username_hash = _hash_text(settings.username or "")
        self._writer_id = os.urandom(4).hex()
        # Reentrant, because a signal handler or a finalizer may record while its thread holds the lock.
        self._lock = RLock()
        self._active_file: FileIO | None = None
        self._active_record_count = self._active_bytes = 0
        self._memory_lines: deque[bytes] = deque()
        self._memory_bytes = 0
        self._in_flight_count = 0
        """Lines that were taken from memory and are being sent."""
        self._deferred_count = 0
        """Lines that the retry queue holds in memory."""
        self._disk_retry_at = 0.0
        self._is_disk_full = False
        self._skipped_file_names: set[str] = set()

    @property
    def memory_record_count(self) -> int:
        return len(self._memory_lines) + self._in_flight_count + self._deferred_count

    def append_line(self, line: bytes) -> str | None:
        """Store `line`. Returns the drop reason if neither the disk nor the memory buffer can take it."""
        with self._lock:
            if self._active_file and (
                self._active_record_count >= BATCH_RECORDS or self._active_bytes + len(line) > BATCH_BYTES
            ):
                self._close_active_file()
            self._active_file = self._active_file or self._create_file()
            if self._active_file and self._write_file(self._active_file, line):
                self._active_record_count += 1
                self._active_bytes += len(line)
                return None
            self._close_active_file()
            if self._memory_bytes + len(line) > MAX_MEMORY_BYTES:
                return "spool_full" if self._is_disk_full else "spool_unwritable"
            self._memory_lines.append(line)
            self._memory_bytes += len(line)
            return None

    def write_locked_batch(self, lines: list[bytes], *, ignore_size_limit: bool = False) -> Batch:
        """Write `lines` to a new file, which no worker sends until it is released or this process dies."""
        file = self._create_file(ignore_size_limit)
        if file and not self._write_file(file, b"".join(lines)):
            Batch([], file).delete()
            file = None
        return Batch(lines, file)

    def release_batch(self, batch: Batch) -> None:
        """Return an unsent batch to the queue."""
        if batch.file:
            batch.file.close()
            return
        with self._lock:
            self._memory_lines.extendleft(reversed(batch.lines))
            self._memory_bytes += sum(map(len, batch.lines))

    def add_deferred_line(self, line: bytes) -> None:
        """Count a line that the retry queue holds in memory as pending, and toward the memory limit."""
        with self._lock:
            self._deferred_count += 1
            self._memory_bytes += len(line)

    def remove_deferred_line(self, line: bytes) -> None:
        with self._lock:
            self._deferred_count -= 1
            self._memory_bytes -= len(line)

    def is_from_other_key(self, batch: Batch) -> bool:
        """Whether a process with another API key wrote `batch`. That key may have other permissions."""
        return batch.file is not None and f"-{self._username_hash}-" not in Path(batch.file.name).name

    def skip_batch(self, batch: Batch) -> None:
        """Release `batch` for other processes, and never claim it again."""
        if batch.file:
            self._skipped_file_names.add(Path(batch.file.name).name)
            batch.file.close()

    def claim_batches(self) -> Generator[Batch]:
        """Yield the unlocked batches, oldest first. The caller must delete, release or skip each one."""
        for path in self.list_files():
            if path.name.startswith(RETRY_FILE_PREFIX):
                continue
            with self._lock:
                if self._active_file and self._active_file.name == str(path):
                    self._close_active_file()
            if file := claim_file(path):
                yield Batch(file.readall().splitlines(keepends=True), file)
        while self._memory_lines:
            batch = self._pop_memory_batch()
            try:
                yield batch
            finally:
                self._in_flight_count = 0

    def count_pending_records(self) -> int:
        """Count the undelivered records, excluding those in files that another live process has locked."""
        return self.memory_record_count + sum(map(count_file_records, self._iterate_pending_files()))

    def is_empty(self) -> bool:
        return not (self.memory_record_count or any(self._iterate_pending_files()))

    def has_batches(self) -> bool:
        """Whether any record is pending, other than a deferred one."""
        return self.memory_record_count > self._deferred_count or any(
            not path.name.startswith(RETRY_FILE_PREFIX) for path in self._iterate_pending_files()
        )

    def _pop_memory_batch(self) -> Batch:
        lines: list[bytes] = []
        byte_count = 0
        with self._lock:
            while self._memory_lines and len(lines) < BATCH_RECORDS and byte_count < BATCH_BYTES:
                lines.append(self._memory_lines.popleft())
                byte_count += len(lines[-1])
            self._memory_bytes -= byte_count
            self._in_flight_count = len(lines)
        return Batch(lines)

    def _iterate_pending_files(self) -> Iterator[Path]:
        for path in self.list_files():
            if self._writer_id in path.name:
                yield path
            elif file := claim_file(path):
                file.close()
                yield path

    def list_files(self) -> list[Path]:
        try:
            self._check_directory()
            paths = self.directory.glob("*.jsonl")
            return sorted(path for path in paths if path.name not in self._skipped_file_names)
        except OSError:
            return []

    def _close_active_file(self) -> None:
        file, self._active_file = self._active_file, None
        self._active_record_count = self._active_bytes = 0
        if file:
            file.close()

    def _create_file(self, ignore_size_limit: bool = False) -> FileIO | None:
        if time.monotonic() < self._disk_retry_at and not ignore_size_limit:
            return None
        path = None
        try:
            for directory in (self.directory.parent.parent, self.directory.parent, self.directory):
                directory.mkdir(0o700, parents=True, exist_ok=True)
            self._check_directory()
            self._is_disk_full = self._measure_disk_usage() >= MAX_DISK_BYTES
            if self._is_disk_full and not ignore_size_limit:
                raise OSError(f"the spool has reached its limit of {MAX_DISK_BYTES // 1_000_000} MB")
            while True:
                path = self.directory / f"{time.time_ns()}-{self._username_hash}-{self._writer_id}.jsonl"
                with suppress(FileExistsError):
                    file = FileIO(str(path), "x", opener=lambda name, flags: os.open(name, flags, 0o600))
                    # Another process may claim the new, empty file first and delete it.
                    if _lock_file(file):
                        return file
        except OSError as error:
            self._handle_disk_error(error)
            if path:
                with suppress(OSError):
                    path.unlink()
            return None

    def _write_file(self, file: FileIO, data: bytes) -> bool:
        try:
            if (written_bytes := file.write(data) or 0) != len(data):
                file.truncate(file.tell() - written_bytes)
                raise OSError("the disk is full")
        except OSError as error:
            self._handle_disk_error(error)
            return False
        return True

    def _handle_disk_error(self, error: OSError) -> None:
        self._disk_retry_at = time.monotonic() + _DISK_RETRY_SECONDS
        warn_once(
            "spool",
            "cannot write the spool in %s (%s); records are buffered in memory",
            self.directory,
            error,
        )

    def _check_directory(self) -> None:
        if sys.platform == "win32":
            raise OSError("the spool requires POSIX file locks")
        if self.directory.stat().st_uid != os.geteuid():
            raise OSError("the directory belongs to another user")

    def _measure_disk_usage(self) -> int:
        total_bytes = 0
        for entry in os.scandir(self.directory):
            with suppress(FileNotFoundError):
                total_bytes += entry.stat().st_size
        return total_bytes


def claim_file(path: Path) -> FileIO | None:
    """Open and lock `path`. Returns None if it is locked or has been deleted."""
    try:
        file = FileIO(str(path), "r+")
        return file if _lock_file(file) else None
    except OSError:
        return None


def _lock_file(file: FileIO) -> bool:
    """Lock `file` without blocking. Closes it and returns False if it is locked or has been deleted."""
    runtime.open_spool_files.add(file)
    is_locked = False
    try:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = os.fstat(file.fileno()).st_nlink > 0
    finally:
        if not is_locked:
            file.close()
    return is_locked


def _hash_text(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
