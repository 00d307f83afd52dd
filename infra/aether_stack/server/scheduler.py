"""The job scheduler of the local server, which replaces pg_cron."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

from aether.settings import INGEST_PATH
from aether_ingest.database import Database
from aether_ingest.discovery import import_submodules
from aether_ingest.jobs import archiving, assessment, is_blocked, periodic, text_indexing, traces
from aether_stack.errors import StackError
from aether_stack.server.worker_pool import WorkerPool
from aether_stack.server.worker_protocol import JobRequest

POLL_INTERVAL_SECONDS, STOP_TIMEOUT_SECONDS = 1, 5
# A complete trace is due 10 seconds after its last span, so traces are polled more often for that long.
TRACE_POLL_INTERVAL_SECONDS, TRACE_POLL_PERIOD_SECONDS = 0.1, 11
TRACE_BACKLOG_SECONDS = 0.05  # a batch of traces that takes longer has found work
BATCH_DELAY_SECONDS = 0.02  # lets a burst of runs accumulate into one batch
IDLE_DELAY_SECONDS = 0.25  # bounds how often steady ingest triggers a job that found no work
# A batch's fixed cost equals that of about ten runs, so during ingest a short queue is left to grow.
MIN_QUEUED_RUNS_DURING_INGEST, MAX_ASSESSMENT_DELAY_SECONDS = 25, 0.25
WORKER_JOBS = (archiving, assessment, periodic, text_indexing, traces)
"""The jobs whose CPU time, in Python or in Postgres, grows with ingest."""
logger = logging.getLogger("aether.stack")


class JobScheduler:
    """Runs each job of `POST /jobs/run` in its own thread, so that a slow webhook delays no assessment."""

    def __init__(self, db: Database, pool: WorkerPool, restart_database: Callable[[], object] | None) -> None:
        self._db, self._pool = db, pool
        self._restart_database = restart_database
        self._is_stopping = False
        self._ingest_request_count = 0
        self._ingest_idle = threading.Event()
        self._ingest_idle.set()
        self._fast_trace_poll_deadline = 0.0
        # More threads assess other baselines and assemble other traces, on other cores. With one more trace
        # thread than workers, each worker has a batch while another is in the database.
        thread_counts = {assessment: max(2, pool.size), traces: pool.size + 1}
        self._triggers = {
            job: [threading.Event() for _ in range(thread_counts.get(job, 1))]
            for job in import_submodules("aether_ingest.jobs")
        }
        self._threads = [
            threading.Thread(target=self._run_job_loop, args=(job, trigger), daemon=True)
            for job, triggers in self._triggers.items()
            for trigger in triggers
        ]
        for thread in self._threads:
            thread.start()

    @contextmanager
    def track_ingest_request(self, path: str) -> Iterator[None]:
        """On exit, trigger assessment, and later jobs if no other request is active. Not thread-safe."""
        if path != INGEST_PATH:  # Spans are only staged, and become due later.
            yield
            if self._fast_trace_poll_deadline < time.monotonic():
                self._triggers[traces][0].set()
            self._fast_trace_poll_deadline = time.monotonic() + TRACE_POLL_PERIOD_SECONDS
            return
        self._ingest_request_count += 1
        self._ingest_idle.clear()
        try:
            yield
        finally:
            self._ingest_request_count -= 1
            if not self._ingest_request_count:
                self._ingest_idle.set()
                for job, (first_trigger, *_) in self._triggers.items():
                    if job is not traces:
                        first_trigger.set()
            self._trigger_threads(assessment)

    def close(self) -> None:
        self._is_stopping = True
        self._ingest_idle.set()
        for job in self._triggers:
            self._trigger_threads(job)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _trigger_threads(self, job: ModuleType, start_index: int = 0) -> None:
        for trigger in self._triggers[job][start_index:]:
            trigger.set()

    def _process_batch(self, job: ModuleType) -> int:
        if job not in WORKER_JOBS or not self._pool.has_ready_worker():
            return int(job.process_batch(self._db))
        reply = asyncio.run(self._pool.send_request(JobRequest(job.__name__)))
        if reply.job_error is not None:
            raise StackError(reply.job_error)
        return reply.remaining_count

    def _process_trace_batch(self, trigger: threading.Event) -> int:
        """The polling thread wakes the others during its batch, so that no core waits for its result."""
        timer = threading.Timer(TRACE_BACKLOG_SECONDS, self._trigger_threads, [traces, 1])
        if trigger is self._triggers[traces][0]:
            timer.start()
        try:
            with self._pool.track_demand():
                return self._process_batch(traces)
        finally:
            timer.cancel()
            self._triggers[assessment][0].set()  # The batch may have queued runs.

    def _get_poll_interval(self, job: ModuleType, trigger: threading.Event) -> float | None:
        """None for a thread that runs only when another thread of its job has found a backlog."""
        if job is traces and trigger is not self._triggers[job][0]:
            return None
        if job is traces and time.monotonic() < self._fast_trace_poll_deadline:
            return TRACE_POLL_INTERVAL_SECONDS
        return POLL_INTERVAL_SECONDS

    def _run_job_loop(self, job: ModuleType, trigger: threading.Event) -> None:
        previous_count = 0
        while True:
            if job is assessment and previous_count < MIN_QUEUED_RUNS_DURING_INGEST:
                self._ingest_idle.wait(MAX_ASSESSMENT_DELAY_SECONDS)
            trigger.clear()
            if self._is_stopping:  # after `clear`, which could otherwise erase the signal of `close`
                return
            try:
                remaining_count = (
                    self._process_trace_batch(trigger) if job is traces else self._process_batch(job)
                )
            except Exception as error:
                logger.warning("%s failed and will be retried: %s", job.__name__, error)
                with suppress(StackError, OSError):
                    if self._restart_database and not self._is_stopping:
                        self._restart_database()
                time.sleep(POLL_INTERVAL_SECONDS)
                continue
            if remaining_count:
                self._trigger_threads(job)
            if not remaining_count or is_blocked(remaining_count, previous_count):
                is_urgent = remaining_count or job in (assessment, traces)
                time.sleep(BATCH_DELAY_SECONDS if is_urgent else IDLE_DELAY_SECONDS)
            if not remaining_count:
                trigger.wait(self._get_poll_interval(job, trigger))
            previous_count = remaining_count
