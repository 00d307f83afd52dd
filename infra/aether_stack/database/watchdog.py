"""Track the processes that use the embedded Postgres, and stop it when the last one exits.

All state is in file locks, which the kernel releases even when a process is killed:

- each client process takes a shared lock on `postgres.users`; stopping the server needs an exclusive one;
- the process that starts the server takes an exclusive lock on `postgres.lock`;
- the server's processes inherit a lock on the cluster directory, which is therefore locked while any runs.

Run as a script, this module waits until no client remains and then stops the server, so that a killed
client does not orphan it. The script runs with `python -I -S`, so it can import only the standard library.
"""

import fcntl
import hashlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CLUSTER_DIRECTORY_NAME = "postgres"
STARTUP_LOCK_NAME = "postgres.lock"
CLIENTS_LOCK_NAME = "postgres.users"
STOP_TIMEOUT_SECONDS = 60


@contextmanager
def lock_path(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[int]:
    """Lock a file or directory and yield its descriptor. A child that inherits it keeps the lock."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def acquire_startup_lock(data_directory: Path) -> Iterator[None]:
    """Prevent other processes from starting the server during the block."""
    with lock_path(data_directory / STARTUP_LOCK_NAME) as descriptor:
        try:
            yield
        finally:
            # Closing the descriptor does not release the lock if another thread has forked.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def get_socket_directory(cluster_directory: Path) -> Path:
    """Return `cluster_directory` if it is valid in a socket path and a URL, or else a directory in /tmp.

    A Unix socket path is limited to about 100 bytes.
    """
    if re.fullmatch(r"[\w./-]{1,80}", str(cluster_directory), re.ASCII):
        return cluster_directory
    return Path("/tmp") / f"aether-{hashlib.sha256(bytes(cluster_directory)).hexdigest()[:16]}"


def is_locked(path: Path) -> bool:
    try:
        with lock_path(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


def is_server_running(cluster_directory: Path) -> bool:
    return cluster_directory.exists() and is_locked(cluster_directory)


def stop_server_if_unused(data_directory: Path) -> None:
    try:
        _stop_server(data_directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        # Returns immediately if other clients remain, and blocks while the watchdog is stopping the server.
        with lock_path(data_directory / CLIENTS_LOCK_NAME, fcntl.LOCK_SH):
            pass


def _stop_server(data_directory: Path, lock_mode: int) -> None:
    cluster_directory = data_directory / CLUSTER_DIRECTORY_NAME
    # If the data directory was deleted, the server exits without a signal.
    with suppress(FileNotFoundError), lock_path(data_directory / CLIENTS_LOCK_NAME, lock_mode):
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while is_server_running(cluster_directory) and time.monotonic() < deadline:
            # The pid file is missing or incomplete during startup and shutdown.
            with suppress(FileNotFoundError, ProcessLookupError, IndexError):
                os.kill(int((cluster_directory / "postmaster.pid").read_bytes().split()[0]), signal.SIGINT)
            time.sleep(0.02)
        with suppress(OSError):
            get_socket_directory(cluster_directory).rmdir()  # succeeds only for the empty one in /tmp


if __name__ == "__main__" and os.fork() == 0:
    _stop_server(Path(sys.argv[1]), fcntl.LOCK_EX)
