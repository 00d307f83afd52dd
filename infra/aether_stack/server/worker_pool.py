"""The worker processes of `serve`. They start when ingest and jobs keep the main process busy."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from starlette.types import Receive

from aether.wire.error_codes import ErrorCode
from aether_ingest.database import Database
from aether_ingest.errors import ApiException
from aether_stack.server.child_process import ChildServer, start_child_server
from aether_stack.server.worker_protocol import (
    SetupRequest,
    WorkerReply,
    WorkerRequest,
    read_message,
    write_message,
)

# A leaky bucket: busy time drains at the rate IDLE_UTILIZATION, and workers start at START_BUSY_SECONDS.
START_BUSY_SECONDS, IDLE_UTILIZATION = 2, 0.1
logger = logging.getLogger("aether.stack")


@dataclass(eq=False)
class _Worker:
    child: ChildServer
    is_ready: bool = False
    request_count: int = 0


class WorkerPool:
    """Thread-safe. While no worker is ready, the caller does the work in the main process."""

    def __init__(self, db: Database, size: int, is_database_embedded: bool) -> None:
        self.size = size
        self._db = db
        self._setup_request = SetupRequest(db.settings, is_database_embedded)
        self._lock = threading.RLock()
        self._workers: list[_Worker] = []
        self._busy_seconds, self._busy_updated_at = 0.0, time.monotonic()

    def has_ready_worker(self) -> bool:
        return bool(self._list_ready_workers())

    @contextmanager
    def track_demand(self) -> Iterator[None]:
        """Count the block as busy time. If there is enough of it, start the workers that are missing."""
        start_time = time.monotonic()
        yield
        with self._lock:
            now = time.monotonic()
            leaked_seconds = (now - self._busy_updated_at) * IDLE_UTILIZATION
            self._busy_seconds = max(0, self._busy_seconds - leaked_seconds) + now - start_time
            self._busy_updated_at = now
            if self._busy_seconds >= START_BUSY_SECONDS:
                self._busy_seconds = 0
                self._start_missing_workers()

    async def send_request(self, request: WorkerRequest, receive: Receive | None = None) -> WorkerReply:
        """Send `request` to the least busy worker, and forward a disconnect from `receive`. Raises a 503."""
        with self._lock:
            worker = min(self._list_ready_workers(), key=lambda each: each.request_count, default=None)
            if worker is None:
                raise _create_exit_error()
            worker.request_count += 1
        try:
            reply = await _exchange_messages(worker.child, request, receive)
        except EOFError, OSError:
            raise _create_exit_error() from None
        finally:
            with self._lock:
                worker.request_count -= 1
        source = f"worker {worker.child.process.pid}"
        if reply.disk_full_time is None:
            self._db.disk_full_times.pop(source, None)
        else:
            self._db.disk_full_times[source] = reply.disk_full_time
        return reply

    def close(self) -> None:
        """Kill the workers. Each of their writes is one transaction, and an unconfirmed batch is resent."""
        with self._lock:
            self.size = 0
            while self._workers:
                self._workers.pop().child.kill_process()

    def _list_ready_workers(self) -> list[_Worker]:
        with self._lock:
            for worker in [each for each in self._workers if each.child.process.poll() is not None]:
                process = worker.child.process
                logger.warning("worker %d exited with status %d", process.pid, process.returncode)
                worker.child.kill_process()
                self._workers.remove(worker)
            return [worker for worker in self._workers if worker.is_ready]

    def _start_missing_workers(self) -> None:
        while len(self._workers) < self.size:
            try:
                worker = _Worker(start_child_server("aether_stack.server.worker_process", dict(os.environ)))
            except OSError as error:
                logger.warning("a worker could not be started: %s", error)
                return
            self._workers.append(worker)
            threading.Thread(target=self._set_up_worker, args=(worker,), daemon=True).start()

    def _set_up_worker(self, worker: _Worker) -> None:
        try:
            asyncio.run(_exchange_messages(worker.child, self._setup_request, None))
        except EOFError, OSError:
            worker.child.process.kill()
        else:
            worker.is_ready = True


def _create_exit_error() -> ApiException:
    return ApiException(503, ErrorCode.UNAVAILABLE, "the worker process exited; nothing was confirmed")


async def _forward_disconnect(receive: Receive, writer: asyncio.StreamWriter) -> None:
    await receive()  # after the body, the only message is http.disconnect
    writer.write_eof()


async def _exchange_messages(
    child: ChildServer, request: WorkerRequest, receive: Receive | None
) -> WorkerReply:
    reader, writer = await asyncio.open_unix_connection(child.socket_path)
    with closing(writer):
        write_message(writer, request)
        watcher = asyncio.create_task(_forward_disconnect(receive, writer)) if receive else None
        try:
            reply: WorkerReply = await read_message(reader)
            return reply
        finally:
            if watcher:
                watcher.cancel()
