"""Database access: calling a SQL function with a JSON document, directly or through Supabase's Data API."""

import asyncio
import copy
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any, Self, get_args

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from aether.wire.error_codes import ErrorCode
from aether_ingest.cancellation import raise_if_cancelled
from aether_ingest.errors import ApiException
from aether_ingest.settings import Settings

log = logging.getLogger("aether.ingest")
_MISSING_FUNCTION_CODES = ("42883", "3F000", "PGRST202")  # undefined function, undefined schema, PostgREST's
_DEADLOCK_SQLSTATE = "40P01"
_QUERY_CANCELED_SQLSTATE = "57014"
_DISK_FULL_SQLSTATE = "53100"
READ_ONLY_SQLSTATE = "25006"
_DISK_FULL_REPORT_SECONDS = 60
_RESERVED_THREAD_COUNT = 20  # one for each slot of authentication and checks

DEFAULT_TIMEOUT_SECONDS = 25
"""The statement timeout of an operation that sets none. The SDK waits 30 seconds for a response."""


class Operation[Arguments, Result]:
    """The SQL function `aether.api_<name>`, with the types of its argument and its result.

    `Arguments` is a TypedDict, or `bytes` for a document that is already encoded. Supabase's Data API
    ignores `timeout_seconds`, and applies the `statement_timeout` that `aether_call` declares.
    """

    __orig_class__: Any  # set by `typing` on an instance of a subscripted class

    def __init__(self, name: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.name, self.timeout_seconds = name, timeout_seconds

    def copy_with_timeout(self, timeout_seconds: float) -> Self:
        operation = copy.copy(self)
        operation.timeout_seconds = timeout_seconds
        return operation

    @property
    def result_adapter(self) -> TypeAdapter[Result]:
        return _get_result_adapter(self.__orig_class__)


@cache
def _get_result_adapter(operation_type: Any) -> TypeAdapter[Any]:
    """Building an adapter takes milliseconds, so the copies of an operation share one."""
    return TypeAdapter(get_args(operation_type)[1])


class _DeadlockError(ApiException):
    """Postgres aborted this transaction to resolve a deadlock."""


class _DiskFullError(ApiException):
    """Postgres could not extend a file."""


class StatementTimeoutError(ApiException):
    """Postgres cancelled the statement, and rolled its transaction back."""


def _encode_arguments(arguments: object) -> bytes:
    return arguments if isinstance(arguments, bytes) else to_json(arguments, inf_nan_mode="strings")


def _parse_result(text: str | bytes) -> Any:
    match from_json(text):
        case {"refusal": [status, message]} as error:
            # Without a code, the database is not migrated, and the message may say so.
            raise ApiException(status, error.get("code", ErrorCode.MIGRATION_REQUIRED), message)
        case result:
            return result


class Database(ABC):
    """Each operation is one transaction, committed when it returns."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.disk_full_times: dict[str, float] = {}
        """For each operation whose last call failed on a full disk, the time of that call."""
        self._reserved_threads = ThreadPoolExecutor(_RESERVED_THREAD_COUNT)

    def execute[Arguments, Result](
        self, operation: Operation[Arguments, Result], arguments: Arguments
    ) -> Result:
        return operation.result_adapter.validate_python(self.execute_unvalidated(operation, arguments))

    def execute_unvalidated[Arguments](
        self, operation: Operation[Arguments, Any], arguments: Arguments
    ) -> Any:
        """Returns the result as parsed JSON."""
        return self.send_document(operation.name, _encode_arguments(arguments), operation.timeout_seconds)

    def send_document(
        self, operation: str, document: bytes, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    ) -> Any:
        """Run `aether.api_<operation>` on an encoded document. An error result is raised as ApiException."""
        raise_if_cancelled()
        try:
            text = self._call_function(operation, document, timeout_seconds)
        except _DeadlockError:  # this transaction was rolled back, and the other one has proceeded
            text = self._call_function(operation, document, timeout_seconds)
        except _DiskFullError:
            self.disk_full_times[operation] = time.monotonic()
            raise
        self.disk_full_times.pop(operation, None)
        return _parse_result(text)

    def has_recent_disk_full_error(self) -> bool:
        """A large write can fail, or a tablespace can be full, while the health probe still succeeds."""
        since = time.monotonic() - _DISK_FULL_REPORT_SECONDS
        return any(failed_at > since for failed_at in self.disk_full_times.copy().values())

    async def execute_async[Arguments, Result](
        self, operation: Operation[Arguments, Result], arguments: Arguments
    ) -> Result:
        """`execute` for authentication and checks, which must not depend on other requests' threads."""
        raise_if_cancelled()
        call = operation.name, _encode_arguments(arguments), operation.timeout_seconds
        try:
            text = await self._call_function_async(*call)
        except _DeadlockError:
            text = await self._call_function_async(*call)
        return operation.result_adapter.validate_python(_parse_result(text))

    async def run_in_reserved_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Run blocking work of authentication or a check."""
        return await asyncio.wrap_future(self._reserved_threads.submit(copy_context().run, function))

    def close(self) -> None:
        self._reserved_threads.shutdown(wait=False)

    @abstractmethod
    def _call_function(self, operation: str, document: bytes, timeout_seconds: float) -> str | bytes: ...

    async def _call_function_async(
        self, operation: str, document: bytes, timeout_seconds: float
    ) -> str | bytes:
        return await self.run_in_reserved_thread(
            lambda: self._call_function(operation, document, timeout_seconds)
        )


def convert_database_error(code: str | None, message: str) -> ApiException:
    """An error that the request did not cause is a 503, so that senders keep their data and retry.

    `code` is a SQLSTATE or a PostgREST error code, or None when there was no response.
    """
    log.error("database call failed (%s): %s", code or "no response", message)
    if code in _MISSING_FUNCTION_CODES:
        detail = "the database lacks Aether's functions; run aether-observer db migrate"
        return ApiException(503, ErrorCode.MIGRATION_REQUIRED, detail)
    if code == _DISK_FULL_SQLSTATE:
        detail = f"the database's disk is full ({code}); nothing was confirmed"
        return _DiskFullError(503, ErrorCode.UNAVAILABLE, detail)
    if code == READ_ONLY_SQLSTATE:
        detail = f"the database is read-only ({code}): it is a standby, or its host has found its disk full"
        return ApiException(503, ErrorCode.UNAVAILABLE, detail)
    if code == _QUERY_CANCELED_SQLSTATE:
        detail = f"the database cancelled the operation ({code}: {message}); nothing was confirmed"
        return StatementTimeoutError(503, ErrorCode.UNAVAILABLE, detail)
    error_type = _DeadlockError if code == _DEADLOCK_SQLSTATE else ApiException
    detail = f"the database is unavailable ({code or 'no response'}); nothing was confirmed"
    return error_type(503, ErrorCode.UNAVAILABLE, detail)
