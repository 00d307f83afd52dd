"""Makes the SDK's lazy imports safe in a process that forks.

A child that is forked while another thread is importing a module deadlocks when it imports that module. This
is a readers-writer lock: imports share it, and a fork waits until no other thread holds it. Its state is not
in `_runtime`, because it guards the import of that module too and must never be reset.
"""

# The fork hooks of these two modules acquire locks that an import may need. Before-fork hooks run in reverse
# order of registration, so importing them first makes the hook below run before theirs.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

FORK_TIMEOUT_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.002

_fork_lock = threading.RLock()
_importing_thread_ids: list[int] = []


@contextmanager
def hold_import_lock() -> Iterator[None]:
    """Delay a fork in any other thread until the block ends. Reentrant."""
    thread_id = threading.get_ident()
    if thread_id in _importing_thread_ids:
        yield
        return
    with _fork_lock:
        _importing_thread_ids.append(thread_id)
    try:
        yield
    finally:
        _importing_thread_ids.remove(thread_id)


def _wait_for_imports() -> None:
    _fork_lock.acquire()
    deadline = time.monotonic() + FORK_TIMEOUT_SECONDS
    while set(_importing_thread_ids) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_imports, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
    )
