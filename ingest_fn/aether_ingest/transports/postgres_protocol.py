"""One call of `aether_call` with a statement timeout, in one round trip on a libpq connection.

It uses libpq's pipeline mode directly, so that a thread and an event loop can drive the same connection.
"""

import asyncio
import select
import time
from collections.abc import Generator
from contextlib import suppress

import psycopg
from psycopg import errors, pq
from psycopg.pq.abc import PGresult

from aether_ingest.cancellation import is_cancelled

# Postgres starts a statement's timer before it runs the statement, so the timeout needs a statement of its
# own. Both statements are in one implicit transaction, so the setting cannot leak through a pooler.
_SET_TIMEOUT_SQL = b"select set_config('statement_timeout', $1, true)"
_CALL_SQL = b"select public.aether_call($1, convert_from($2, 'utf8'))"
_CANCELLATION_POLL_SECONDS = 0.1
_CANCEL_REQUEST_TIMEOUT_SECONDS = 2
# A server that has not reported its own timeout after this much longer is treated as unreachable.
_RESPONSE_GRACE_SECONDS = 5


class FunctionCall:
    """After `run` or `run_async`, the connection can serve another call only if `is_connection_reusable`."""

    def __init__(
        self, connection: psycopg.Connection, operation: str, document: bytes, timeout_seconds: float
    ) -> None:
        self._connection = connection
        self._deadline = time.monotonic() + timeout_seconds + _RESPONSE_GRACE_SECONDS
        self._results: list[PGresult] = []
        self._poll_events = self._exchange_messages(operation, document, timeout_seconds)
        self._is_cancel_sent = False
        self.is_connection_reusable = False

    def run(self) -> bytes:
        poller = select.poll()
        for events in self._poll_events:
            poller.register(self._connection.pgconn.socket, events)
            while not poller.poll(_CANCELLATION_POLL_SECONDS * 1000):
                if self._should_cancel():
                    self._send_cancel_request()
        return self._get_result()

    async def run_async(self) -> bytes:
        for events in self._poll_events:
            while not await _wait_for_socket(self._connection.pgconn.socket, events):
                if self._should_cancel():
                    await asyncio.to_thread(self._send_cancel_request)
        return self._get_result()

    def _exchange_messages(self, operation: str, document: bytes, timeout_seconds: float) -> Generator[int]:
        """Yields the poll events to wait for whenever the socket would block."""
        pgconn = self._connection.pgconn
        pgconn.enter_pipeline_mode()
        pgconn.send_query_params(_SET_TIMEOUT_SQL, [b"%d" % max(1, timeout_seconds * 1000)])
        pgconn.send_query_params(
            _CALL_SQL, [operation.encode(), document], param_formats=[pq.Format.BINARY] * 2
        )
        pgconn.pipeline_sync()
        while pgconn.flush():
            yield select.POLLIN | select.POLLOUT
            pgconn.consume_input()
        while True:
            while pgconn.is_busy():
                yield select.POLLIN
                pgconn.consume_input()
            if pgconn.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError(pgconn.get_error_message())
            if (result := pgconn.get_result()) is None:  # the end of one statement's results
                continue
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                break
            self._results.append(result)
        pgconn.exit_pipeline_mode()
        # A cancel request that arrives late would cancel the connection's next call.
        self.is_connection_reusable = not self._is_cancel_sent

    def _should_cancel(self) -> bool:
        if time.monotonic() > self._deadline:
            raise psycopg.OperationalError("the server did not respond within the statement timeout")
        return is_cancelled() and not self._is_cancel_sent

    def _send_cancel_request(self) -> None:
        self._is_cancel_sent = True
        with suppress(psycopg.Error):  # The statement timeout still applies.
            self._connection.cancel_safe(timeout=_CANCEL_REQUEST_TIMEOUT_SECONDS)

    def _get_result(self) -> bytes:
        for result in self._results:  # A failed commit follows the function's result.
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
        return self._results[-1].get_value(0, 0) or b"null"


async def _wait_for_socket(socket: int, events: int) -> bool:
    """Returns False if none of the poll `events` occurs within _CANCELLATION_POLL_SECONDS."""
    loop = asyncio.get_running_loop()
    is_ready: asyncio.Future[bool] = loop.create_future()

    def resolve_future(value: bool) -> None:
        if not is_ready.done():
            is_ready.set_result(value)

    timer = loop.call_later(_CANCELLATION_POLL_SECONDS, resolve_future, False)
    loop.add_reader(socket, resolve_future, True)
    if events & select.POLLOUT:
        loop.add_writer(socket, resolve_future, True)
    try:
        return await is_ready
    finally:
        timer.cancel()
        loop.remove_reader(socket)
        if events & select.POLLOUT:
            loop.remove_writer(socket)
