"""The transport that uses the Postgres wire protocol."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock

import psycopg

from aether_ingest.database import Database, convert_database_error
from aether_ingest.settings import Settings
from aether_ingest.transports.postgres_protocol import FunctionCall

_PING_AFTER_IDLE_SECONDS = 10
_CLOSE_AFTER_IDLE_SECONDS = 60
_CONNECT_RETRY_SECONDS = 3
_CONNECT_RETRY_INTERVAL_SECONDS = 0.2


class PostgresDatabase(Database):
    """A direct connection, or a pooler in transaction mode.

    Admission control bounds the number of connections, so a call never waits for one. Idle connections are a
    stack that threads and the event loop share: the most recently used one has its query plans cached.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._lock = Lock()
        self._idle_connections = deque[tuple[psycopg.Connection, float]]()
        """Each with the time of its release, oldest first."""
        self._last_used = time.time()
        self._is_closed = False
        self.on_connect: Callable[[int], object] | None = None
        """Called with the backend's process id for each new connection."""

    def _call_function(self, operation: str, document: bytes, timeout_seconds: float) -> bytes:
        connection = self._pop_recent_connection() or self._open_connection()
        with self._start_call(connection, operation, document, timeout_seconds) as call:
            return call.run()

    async def _call_function_async(self, operation: str, document: bytes, timeout_seconds: float) -> bytes:
        connection = self._pop_recent_connection() or await self.run_in_reserved_thread(self._open_connection)
        with self._start_call(connection, operation, document, timeout_seconds) as call:
            return await call.run_async()

    def close(self) -> None:
        self._is_closed = True
        self._close_idle_connections()
        super().close()

    @contextmanager
    def _start_call(
        self, connection: psycopg.Connection, operation: str, document: bytes, timeout_seconds: float
    ) -> Iterator[FunctionCall]:
        call = FunctionCall(connection, operation, document, timeout_seconds)
        try:
            yield call
        except psycopg.Error as error:
            if isinstance(error, psycopg.OperationalError) and not error.sqlstate:
                self._close_idle_connections()  # when one connection is lost, the others usually are too
            raise convert_database_error(error.sqlstate, error.diag.message_primary or str(error)) from error
        finally:
            if call.is_connection_reusable and not self._is_closed:
                self._release_connection(connection)
            else:
                connection.close()

    def _pop_idle_connection(self) -> psycopg.Connection | None:
        with self._lock:
            return self._idle_connections.pop()[0] if self._idle_connections else None

    def _pop_recent_connection(self) -> psycopg.Connection | None:
        # A serverless host suspends the process between invocations, which can close its connections.
        is_recent = time.time() - self._last_used <= _PING_AFTER_IDLE_SECONDS
        return self._pop_idle_connection() if is_recent else None

    def _open_connection(self) -> psycopg.Connection:
        """Returns an idle connection that responds to a ping, or else a new one."""
        if connection := self._pop_idle_connection():
            with suppress(psycopg.Error):
                connection.execute("")
                return connection
            connection.close()
            self._close_idle_connections()
        deadline = time.monotonic() + _CONNECT_RETRY_SECONDS
        while True:
            try:
                connection = psycopg.connect(
                    self.settings.database_url or "",
                    autocommit=True,
                    prepare_threshold=None,
                    client_encoding="utf8",
                    connect_timeout=5,
                    tcp_user_timeout=5_000,
                )
                if self.on_connect:
                    self.on_connect(connection.info.backend_pid)
                return connection
            except psycopg.Error as error:
                if time.monotonic() >= deadline:
                    raise convert_database_error(error.sqlstate, str(error)) from error
                time.sleep(_CONNECT_RETRY_INTERVAL_SECONDS)  # the server may be restarting

    def _release_connection(self, connection: psycopg.Connection) -> None:
        with self._lock:
            self._last_used = time.time()
            self._idle_connections.append((connection, self._last_used))
            while self._last_used - self._idle_connections[0][1] > _CLOSE_AFTER_IDLE_SECONDS:
                self._idle_connections.popleft()[0].close()

    def _close_idle_connections(self) -> None:
        while connection := self._pop_idle_connection():
            connection.close()
