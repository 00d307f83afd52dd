"""Forks a child that shares no connection with its parent, and that never returns into the parent's code."""

import os
import signal
import socket
import stat
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, NoReturn

from aether._integrations.patching import install_patch
from aether._replay.propagation import contain_process
from aether._runtime import runtime
from aether._tracing.context import scope_variable
from aether.exceptions import ReplayError

_POLL_INTERVAL_SECONDS = 0.001
_HELPER_PROCESSES = {
    "multiprocessing.forkserver": "_forkserver",
    "multiprocessing.resource_tracker": "_resource_tracker",
}
"""By module, the singleton that refers to a child of the parent. Its fork server is not contained."""


def raise_if_cannot_fork() -> None:
    if not hasattr(os, "fork"):
        raise ReplayError(f"a replay needs os.fork, which {sys.platform} lacks; use Linux, macOS or WSL")
    if runtime.replay.is_contained:
        raise ReplayError("a replay cannot start inside another replay")


class ChildProcess:
    """Calls `main(connection)` in a contained child. The parent's end of that pipe is `self.connection`."""

    def __init__(self, main: Callable[[Connection], object]) -> None:
        self.connection, child_connection = Pipe()
        self._wait_status: int | None = None
        _flush_standard_streams()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about other threads
            self.pid = os.fork()
        if self.pid:
            child_connection.close()
            return
        try:
            _detach_from_parent(child_connection)
            main(child_connection)
        except Exception:
            traceback.print_exc()
        finally:
            exit_process()

    def ensure_exit(self, timeout_seconds: float = 0) -> str:
        """Kill the child unless it exits within `timeout_seconds`, and describe how it ended."""
        self.connection.close()
        deadline = time.monotonic() + timeout_seconds
        try:
            while not self._reap_child(os.WNOHANG) and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            if self._wait_status is None:
                os.kill(self.pid, signal.SIGKILL)
                self._reap_child(0)
        if (exit_code := os.waitstatus_to_exitcode(self._wait_status or 0)) >= 0:
            return f"the process exited with status {exit_code}"
        return f"the process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"

    def _reap_child(self, options: int) -> bool:
        if self._wait_status is None:
            try:
                pid, wait_status = os.waitpid(self.pid, options)
            except ChildProcessError:  # The host ignores SIGCHLD, or reaps children itself.
                pid, wait_status = self.pid, 0
            self._wait_status = wait_status if pid else None
        return self._wait_status is not None


def exit_process() -> NoReturn:
    """Exit without the exit hooks, which belong to the host."""
    try:
        _flush_standard_streams()
    finally:
        os._exit(0)


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _detach_from_parent(connection: Connection) -> None:
    contain_process()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _disconnect_inherited_descriptors(connection.fileno())
    for worker in runtime.workers.values():
        worker.is_started = True  # An inherited run must not start a thread that delivers the host's spool.
    runtime.workers.clear()
    scope_variable.set(None)
    for module_name, name in _HELPER_PROCESSES.items():
        if helper := getattr(sys.modules.get(module_name), name, None):
            helper.__init__()
    install_patch(ThreadPoolExecutor, "submit", _wrap_pool_submit)


def _disconnect_inherited_descriptors(own_descriptor: int) -> None:
    """Make each inherited socket and pipe look closed by its peer, so that a connection pool reconnects.

    Using one would corrupt the parent's stream. Closing it would let a new file reuse its number.
    """
    descriptors = [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208
    disconnected, peer = socket.socketpair()
    peer.close()
    with disconnected:
        for descriptor in set(descriptors) - {0, 1, 2, own_descriptor, disconnected.fileno()}:
            with suppress(OSError):
                if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                    os.dup2(disconnected.fileno(), descriptor, inheritable=False)


def _wrap_pool_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """An inherited pool has lost its threads, and its queue holds the parent's jobs."""

    @wraps(submit)
    def submit_to_live_threads(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        with pool._shutdown_lock:
            if pool._threads and not any(thread.is_alive() for thread in pool._threads):
                pool._threads, pool._work_queue = set(), SimpleQueue()
                pool._idle_semaphore = threading.Semaphore(0)
        return submit(pool, *args, **kwargs)

    return submit_to_live_threads
