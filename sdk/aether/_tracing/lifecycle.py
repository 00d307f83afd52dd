"""Handles runs that stay open or are abandoned, and delivery at `flush`, fork and process exit."""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress

from aether._logging import log_internal_error, logger
from aether._runtime import runtime
from aether._tracing.delivery import get_active_worker
from aether._tracing.run import Run, list_open_runs
from aether._transport.worker import DeliveryWorker, list_started_workers
from aether.settings import ConfigurationError

PROGRESS_INTERVAL_SECONDS = 30.0


def flush(timeout: float = 10) -> int:
    """Wait until every finished record has been delivered, or for `timeout` seconds.

    Returns the number of undelivered records, including those of earlier processes. They stay in the spool.
    """
    deadline = time.monotonic() + timeout
    try:
        with suppress(ConfigurationError):
            get_active_worker()  # Starts the worker, in case only earlier processes have spooled records.
        workers = list_started_workers()
        for worker in workers:
            worker.request_delivery(timeout=0)
        for worker in workers:
            worker.flush(deadline)
        return sum(worker.spool.count_pending_records() for worker in workers)
    except Exception as error:
        log_internal_error(error)
        return 1


def monitor_open_runs(worker: DeliveryWorker) -> None:
    """A periodic callback: closes abandoned runs, and reports the progress of long-running ones."""
    with suppress(IndexError):
        while True:
            runtime.abandoned_runs.popleft().abandon()
    now = time.monotonic()
    for run in list_open_runs():
        if run.worker is worker and now - run.progress_reported_at >= PROGRESS_INTERVAL_SECONDS:
            run.progress_reported_at = now
            if run.reported_step_count != run.step_count:
                _report_progress(run, worker)


def register_process_hooks() -> None:
    atexit.register(_handle_exit)
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_handle_thread_shutdown)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_detach_inherited_runs)


def _report_progress(run: Run, worker: DeliveryWorker) -> None:
    run.reported_step_count = run.step_count
    last_steps = run.get_steps(start=-1)
    progress = {
        "started_at": run.get("started_at"),
        "environment": run.get("environment") or "default",
        "step_count": run.step_count,
        "last_step": last_steps[0].get("name") if last_steps else None,
    }
    if not run.closed:
        worker.enqueue_record("open_runs", run.ids | progress)


def _list_unclosed_runs() -> list[Run]:
    return [*runtime.abandoned_runs, *list_open_runs()]


def _deliver_before_exit(close_open_runs: bool = True) -> None:
    """Records that are not delivered within the timeout stay in the spool."""
    try:
        if close_open_runs:
            is_interactive = hasattr(sys, "ps1")
            uncaught_error = None if is_interactive else getattr(sys, "last_value", None)
            for run in _list_unclosed_runs():
                run.abandon(uncaught_error)
        for worker in list_started_workers():
            worker.drain_before_exit()
    except Exception as error:
        log_internal_error(error)


def _handle_exit() -> None:
    _deliver_before_exit()
    for worker in list_started_workers():
        spool = worker.spool
        if spool.is_empty():
            continue
        memory_count = spool.memory_record_count
        if disk_count := spool.count_pending_records() - memory_count:
            logger.warning(
                "Aether: %d records remain in %s for the next process", disk_count, spool.directory
            )
        if memory_count:
            logger.warning("Aether: %d records were only in memory and are lost", memory_count)


def _handle_thread_shutdown() -> None:
    """A multiprocessing child skips `atexit` hooks, but runs those of `threading`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        has_other_threads = any(
            not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()
        )
        _deliver_before_exit(close_open_runs=not has_other_threads)


def _detach_inherited_runs() -> None:
    """The parent delivers its own runs, so a forked child must not."""
    for run in _list_unclosed_runs():
        run.is_inherited = True
    runtime.abandoned_runs.clear()
    runtime.open_runs.clear()
