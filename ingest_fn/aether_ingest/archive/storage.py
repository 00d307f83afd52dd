"""The two kinds of archive storage: an S3 bucket, and a directory."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

lazy import obstore.exceptions
lazy import obstore.store

from aether.wire.error_codes import ErrorCode
from aether_ingest.errors import ApiException
from aether_ingest.settings import Settings

REQUEST_TIMEOUT_SECONDS = 8

type ByteRange = tuple[int, int]
"""An offset and a length."""


class ArchiveError(ApiException):
    """The archive could not be read or written."""

    def __init__(self, reason: str) -> None:
        super().__init__(503, ErrorCode.ARCHIVE_UNAVAILABLE, f"the archive is unavailable: {reason}")


class MissingObjectError(ArchiveError):
    def __init__(self, key: str) -> None:
        super().__init__(f"its bucket or the object {key} does not exist")


class Storage(ABC):
    """Every method raises ArchiveError if it fails."""

    location: str
    """Identifies the storage. It has no credentials."""

    @abstractmethod
    def read_ranges(self, key: str, ranges: Sequence[ByteRange]) -> list[bytes]: ...

    @abstractmethod
    def read_object(self, key: str) -> bytes: ...

    @abstractmethod
    def write_object(self, key: str, content: bytes) -> None:
        """Create or replace an object, atomically and durably."""

    @abstractmethod
    def delete_object(self, key: str) -> None:
        """A missing object is no error. A missing bucket or directory raises MissingObjectError."""


class S3Storage(Storage):
    def __init__(self, url: str, settings: Settings) -> None:
        endpoint = settings.archive_endpoint_url
        self.location = f"{url} at {endpoint}" if endpoint else url
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        options: dict[str, Any] = {"endpoint": endpoint, "region": settings.archive_region}
        if settings.archive_access_key_id:
            # As plain options, the keys would be combined with the AWS_SESSION_TOKEN of Lambda's role.
            options["credential_provider"] = lambda: {
                "access_key_id": settings.archive_access_key_id,
                "secret_access_key": settings.archive_secret_access_key,
                "token": None,
                "expires_at": None,
            }
        with self._convert_errors(""):
            self._store = obstore.store.S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": bool(endpoint and endpoint.startswith("http://")),
                    "connect_timeout": timedelta(seconds=3),
                    "timeout": timedelta(seconds=REQUEST_TIMEOUT_SECONDS),
                },
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=2)},
                **{name: value for name, value in options.items() if value},
            )

    @contextmanager
    def _convert_errors(self, key: str) -> Iterator[None]:
        """The library's message is not used, because S3's response can quote the request's credentials."""
        try:
            yield
        except FileNotFoundError:
            raise MissingObjectError(key) from None
        except (obstore.exceptions.BaseError, OSError, ValueError) as error:
            if match := re.search(r"<Code>(\w+)</Code>|status code: (\d{3})", str(error)):
                code = re.search(r"<Code>(\w+)</Code>", str(error)) or match
                raise ArchiveError(f"the storage responded with {code[1] or code[2]}") from None
            raise ArchiveError("the request to the storage failed or timed out") from None

    def read_ranges(self, key: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        offsets, lengths = zip(*ranges, strict=True)
        with self._convert_errors(key):
            return [bytes(part) for part in self._store.get_ranges(key, starts=offsets, lengths=lengths)]

    def read_object(self, key: str) -> bytes:
        with self._convert_errors(key):
            return bytes(self._store.get(key).bytes())

    def write_object(self, key: str, content: bytes) -> None:
        with self._convert_errors(key):  # The parts of an interrupted multipart upload would stay behind.
            self._store.put(key, content, use_multipart=False)

    def delete_object(self, key: str) -> None:
        with self._convert_errors(key):  # DeleteObjects reports a missing key as deleted, never with a 404.
            self._store.delete(key)


class DirectoryStorage(Storage):
    """It does not use obstore, because a file must be synced to disk before Postgres drops its content."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self.location = directory

    @contextmanager
    def _convert_errors(self, key: str) -> Iterator[Path]:
        try:
            yield self._directory / key
        except FileNotFoundError:
            raise MissingObjectError(key) from None
        except OSError as error:
            raise ArchiveError(f"its directory reports: {error.strerror}") from None

    def read_ranges(self, key: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        with self._convert_errors(key) as path, path.open("rb") as file:
            return [os.pread(file.fileno(), length, offset) for offset, length in ranges]

    def read_object(self, key: str) -> bytes:
        with self._convert_errors(key) as path:
            return path.read_bytes()

    def write_object(self, key: str, content: bytes) -> None:
        with self._convert_errors(key) as path:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".tmp").write_bytes(content)
            _sync_path(path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
            for directory in Path(key).parents:
                _sync_path(self._directory / directory)

    def delete_object(self, key: str) -> None:
        with self._convert_errors(key) as path:
            if not self._directory.exists():  # its volume may be unmounted, and still have the object
                raise MissingObjectError(key)
            path.with_suffix(".tmp").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
            # The directories' names have the tenant's id.
            for directory in path.parents[: key.count("/")]:
                if directory.exists() and not any(directory.iterdir()):
                    directory.rmdir()


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@cache
def get_storage(settings: Settings) -> Storage | None:
    """None if AETHER_ARCHIVE_URL is not set."""
    if (url := settings.archive_url) is None:
        return None
    return S3Storage(url, settings) if url.startswith("s3://") else DirectoryStorage(url)
