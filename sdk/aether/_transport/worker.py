"""Delivers the spool's records to their deployment, from one background thread for each deployment."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from pydantic_core import to_json

from aether._import_lock import hold_import_lock
from aether._logging import log_internal_error, logger, warn_once
from aether._runtime import runtime
from aether._transport.backoff import Backoff
from aether._transport.drop_counter import DroppedRecordCounter, record_local_drop
from aether._transport.retry_queue import RetryQueue
from aether._transport.spool import Batch, Spool, close_inherited_files
from aether._transport.spool_format import (
    add_recorder,
    build_request_body,
    encode_line,
    group_records_by_kind,
    parse_leading_fields,
)
from aether.masking import mask_json
from aether.settings import DEFAULT_TENANT, INGEST_PATH, Settings
lazy from aether.client import ApiError, Client

THREAD_NAME = "aether-delivery"
WAKE_INTERVAL_SECONDS = 0.5
SPOOL_SCAN_INTERVAL_SECONDS = 5.0
"""How often an idle worker looks for files that other processes have left."""
EXIT_IDLE_TIMEOUT_SECONDS = 4.0
"""At exit, the wait continues while requests succeed at least this often, up to the total timeout."""
EXIT_TOTAL_TIMEOUT_SECONDS = 30.0
EMBEDDED_EXIT_TIMEOUT_SECONDS = 60.0
"""Longer, because the first run on a machine installs and starts Postgres."""
KEY_TENANT_TIMEOUT_SECONDS = 2.0
INVALID_BATCH_STATUS_CODES = (400, 403, 413, 422)
"""A firewall responds with 403 to a body that it refuses."""
PROBE_TIMEOUT_SECONDS = 5.0
EXIT_PROBE_TIMEOUT_SECONDS = 1.0
_MAX_RESEND_ELAPSED_SECONDS = 2.0
_MAX_CONSECUTIVE_FAILURES = 3
"""After this many batches or deferred records fail in a row, the cause is assumed to be an outage."""

type PeriodicCallback = Callable[[DeliveryWorker], None]


def get_worker(settings: Settings) -> DeliveryWorker:
    """Return the worker for `settings`, creating and starting it if necessary."""
    workers: dict[Settings, DeliveryWorker] = runtime.workers
    worker = workers.get(settings) or workers.setdefault(settings, DeliveryWorker(settings))
    worker.start()
    return worker


def list_started_workers() -> list[DeliveryWorker]:
    return [worker for worker in list(runtime.workers.values()) if worker.is_started]


class DeliveryWorker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._periodic_callbacks: dict[PeriodicCallback, None] = {}  # an ordered set
        self.key_tenant_id = DEFAULT_TENANT if settings.username in (None, "admin") else None
        """The tenant of records that name none. None until the server has reported it."""
        self.needs_key_tenant = False
        """Whether to request `key_tenant_id` after the next delivery."""
        self.reset_process_state()

    def reset_process_state(self) -> None:
        """Create everything that a forked child must not share with its parent: files, locks and counts."""
        self.is_started = False
        self.spool = Spool(self.settings)
        self._retry_queue = RetryQueue(self.spool)
        self._retry_thread: threading.Thread | None = None
        self._batch_in_flight: Batch | None = None
        self.backoff = Backoff()
        self.drop_counter = DroppedRecordCounter()
        self._client: Client | None = None
        self._client_lock = threading.RLock()
        self._delivery_requests: SimpleQueue[threading.Event] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_loop, name=THREAD_NAME, daemon=True)
        self._is_stopped = self._is_draining = self._has_new_records = self._has_exit_wait_ended = False
        self._success_count = self._consecutive_deferral_count = 0
        self._next_scan_at = 0.0

    @property
    def has_pending_records(self) -> bool:
        """Whether a record that this process enqueued may not have been sent yet."""
        return self._has_new_records or self._is_draining

    def start(self) -> None:
        if self.is_started:
            return
        self.is_started = True
        if self.settings.embedded:
            warn_once(
                "embedded",
                "no deployment is configured, so runs go to the embedded database in %s; "
                "view them with `aether-observer serve`",
                self.settings.data_dir,
            )
        with suppress(RuntimeError):  # The interpreter is exiting. The next process delivers the spool.
            self._thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        self._delivery_requests.put(threading.Event())

    def add_periodic_callback(self, callback: PeriodicCallback) -> None:
        """Call `callback(self)` on the worker's thread each time it wakes. Adding it again has no effect."""
        self._periodic_callbacks[callback] = None

    def get_client(self) -> Client:
        """Return the client that all requests to this deployment share. Raises ApiError on failure."""
        if self._client is None:
            with hold_import_lock(), self._client_lock:
                settings = self.settings
                try:
                    self._client = self._client or Client(
                        settings.api_url, settings.username, settings.password
                    )
                except (
                    OSError,
                    ImportError,
                    ValueError,
                ) as error:  # such as an invalid proxy or SSL_CERT_FILE
                    raise ApiError(None, f"cannot create an HTTP client: {error}") from error
        return self._client

    def fetch_key_tenant(self, timeout: float) -> str:
        """Return `key_tenant_id`, which never changes, requesting it if necessary. Raises ApiError."""
        if self.key_tenant_id is None:
            match self.get_client().request("GET", "/me", timeout=timeout):
                case {"tenant_id": str() | None as tenant_id}:
                    self.key_tenant_id = tenant_id or DEFAULT_TENANT
                case _:
                    raise ApiError(None, "the response to GET /me has no tenant_id")
        return self.key_tenant_id

    def enqueue_line(self, line: bytes) -> None:
        self.start()
        if drop_reason := self.spool.append_line(line):
            self._record_drop(line, drop_reason)
        self._has_new_records = True

    def enqueue_record(self, kind: str, record: dict[str, Any]) -> None:
        """Enqueue a record of JSON values for the list `kind` of `/api/ingest`, with its secrets masked."""
        self.enqueue_line(self._encode_record(kind, record))

    def request_delivery(self, timeout: float) -> bool:
        """Make the thread attempt delivery now, unless rate limited, and wait for it. False on timeout."""
        finished = threading.Event()
        self._delivery_requests.put(finished)
        return self._thread.is_alive() and finished.wait(timeout)

    def flush(self, deadline: float) -> None:
        """Retry until the spool is empty, an error is permanent, or `time.monotonic()` reaches `deadline`."""
        while self.request_delivery(deadline - time.monotonic()):
            if self.backoff.has_permanent_error or not self._has_due_records(deadline - time.monotonic()):
                return
            delay = max(self.backoff.retry_at - time.monotonic(), 0.02)
            time.sleep(max(0, min(delay, 1, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return

    def drain_before_exit(self) -> None:
        """Wait while delivery makes progress. After one wait has failed, later exit hooks do not wait."""
        self._spool_drop_counts()
        idle_timeout = EMBEDDED_EXIT_TIMEOUT_SECONDS if self.settings.embedded else EXIT_IDLE_TIMEOUT_SECONDS
        deadline = time.monotonic() + max(idle_timeout, EXIT_TOTAL_TIMEOUT_SECONDS)
        while not self._has_exit_wait_ended and self._has_due_records():
            previous_count = self._success_count
            idle_deadline = min(time.monotonic() + idle_timeout, deadline)
            self.request_delivery(idle_deadline - time.monotonic())
            if retry_thread := self._retry_thread:
                retry_thread.join(max(0, idle_deadline - time.monotonic()))
            if (
                self._success_count == previous_count
                or self.backoff.last_error
                or time.monotonic() >= deadline
            ):
                self._has_exit_wait_ended = True
                # Otherwise a batch that always hangs would be first in line for every short-lived process.
                batch = self._batch_in_flight
                if batch and batch.file and self._probe_deployment(EXIT_PROBE_TIMEOUT_SECONDS):
                    self._retry_queue.defer_batch(batch)

    def post_lines(self, lines: list[bytes], timeout: float | None = None, **params: Any) -> dict[str, Any]:
        """Send `lines` in one request. Raises ApiError unless the response is an ingest result."""
        response = self._post_body(build_request_body(lines), timeout, params)
        self.backoff.record_success()
        self._success_count += 1
        if self.needs_key_tenant:
            self.needs_key_tenant = False
            with suppress(ApiError):
                self.fetch_key_tenant(KEY_TENANT_TIMEOUT_SECONDS)
        self._consecutive_deferral_count = 0
        return response

    def handle_rejection(self, line: bytes, reason: str) -> None:
        """Drop a rejected record, unless it is a run that can be repaired and sent again."""
        kind, _, encoded_record = line.partition(b"\t")
        with hold_import_lock():
            from aether._transport.record_repair import INVALID_FIELDS_KEY, repair_run

            repaired_run = kind == b"runs" and repair_run(encoded_record)
        if repaired_run:
            field_name = reason.partition(":")[0].rpartition(".")[2]
            message = "%s; the run is stored with that field under metadata.%s"
            warn_once(f"repair {field_name}", message, reason, INVALID_FIELDS_KEY)
            self.enqueue_line(encode_line("runs", repaired_run))
        elif kind != b"losses":
            run_id = parse_leading_fields(line).get("run_id", "a record")
            logger.warning("Aether: the server rejected %s: %s", run_id, reason)
            self._record_drop(line, "rejected")

    def _post_body(self, body: bytes, timeout: float | None, params: dict[str, Any]) -> dict[str, Any]:
        response = self.get_client().request("POST", INGEST_PATH, body, params=params, timeout=timeout)
        if not isinstance(response, dict) or "accepted" not in response:
            raise ApiError(None, f"the response from {self.get_client().url} is not an Aether ingest result")
        return response

    def _probe_deployment(self, timeout: float = PROBE_TIMEOUT_SECONDS) -> bool:
        """Return whether the deployment accepts an empty batch."""
        try:
            self._post_body(build_request_body([]), timeout, {})
        except ApiError:
            return False
        return True

    def _is_caused_by_body(self, error: ApiError) -> bool:
        may_depend_on_body = error.status is None or error.status == 408 or error.status >= 500
        return may_depend_on_body and self._probe_deployment()

    def _is_retry_thread_alive(self) -> bool:
        return self._retry_thread is not None and self._retry_thread.is_alive()

    def _has_due_records(self, within_seconds: float = 0) -> bool:
        return (
            self.spool.has_batches()
            or self._is_retry_thread_alive()
            or bool(self._retry_queue.list_due_records(within_seconds))
        )

    def _encode_record(self, kind: str, record: dict[str, Any]) -> bytes:
        encoded = mask_json(to_json(record, inf_nan_mode="strings"))
        if not record.get("tenant_id"):
            encoded = add_recorder(encoded, self.settings.username)
        return encode_line(kind, encoded)

    def _record_drop(self, line: bytes, reason: str) -> None:
        ids = parse_leading_fields(line)
        if ids.get("workflow_id"):
            tenant_id = str(ids.get("tenant_id") or "") or None
            self.drop_counter.record_drop(tenant_id, str(ids["workflow_id"]), reason)
        else:
            record_local_drop(reason)

    def _spool_drop_counts(self) -> None:
        records = self.drop_counter.pop_loss_records()
        self._spool_as_batch([self._encode_record("losses", record) for record in records])

    def _spool_as_batch(self, lines: list[bytes]) -> None:
        """Add `lines` to the spool as a separate batch, even if the spool is full."""
        if lines:
            self.spool.release_batch(self.spool.write_locked_batch(lines, ignore_size_limit=True))

    def _run_loop(self) -> None:
        while not self._is_stopped:
            requests = self._wait_for_requests()
            try:
                for callback in list(self._periodic_callbacks):
                    callback(self)
                if not self._is_stopped and self._should_deliver(is_requested=bool(requests)):
                    self._is_draining = True
                    self._drain_spool()
            except Exception as error:
                log_internal_error(error)
            finally:
                self._is_draining = False
                for request in requests:
                    request.set()
        if self._client:
            self._client.close()

    def _wait_for_requests(self) -> list[threading.Event]:
        requests = []
        with suppress(Empty):
            requests.append(self._delivery_requests.get(timeout=WAKE_INTERVAL_SECONDS))
            while True:
                requests.append(self._delivery_requests.get_nowait())
        return requests

    def _should_deliver(self, is_requested: bool) -> bool:
        if is_requested:
            return not self.backoff.is_rate_limited
        if self.backoff.is_active:
            return False
        if self.backoff.has_permanent_error:
            return self._has_new_records
        return (
            self._has_new_records
            or self.backoff.last_error is not None
            or self.drop_counter.has_unreported_drops
            or time.monotonic() >= self._next_scan_at
        )

    def _drain_spool(self) -> None:
        self._has_new_records, self._next_scan_at = False, time.monotonic() + SPOOL_SCAN_INTERVAL_SECONDS
        with closing(self.spool.claim_batches()) as batches:
            if not all(map(self._deliver_batch, batches)):
                return
        if self.drop_counter.has_unreported_drops:
            self._spool_drop_counts()
            self._drain_spool()
        if not self._is_retry_thread_alive() and self._retry_queue.list_due_records():
            # A separate thread, so that new records never wait for a request that hangs.
            thread = threading.Thread(target=self._retry_deferred_records, name=THREAD_NAME, daemon=True)
            try:
                thread.start()
                self._retry_thread = thread
            except RuntimeError:  # The interpreter is exiting.
                self._retry_deferred_records()

    def _retry_deferred_records(self) -> None:
        failure_count = 0
        try:
            for record, batch in self._retry_queue.claim_due_records():
                if self._is_stopped or self.backoff.is_rate_limited:
                    return
                try:
                    rejections = self._send_lines(batch.lines)
                except ApiError as error:
                    if not (record.is_expired and self._is_caused_by_body(error)):
                        failure_count += 1
                        if failure_count >= _MAX_CONSECUTIVE_FAILURES or error.status == 429:
                            return
                        continue
                    rejections = [(line, str(error)) for line in batch.lines]
                failure_count = 0
                if self._handle_rejections(batch, rejections):
                    self._retry_queue.delete_record(record, batch)
        except Exception as error:
            log_internal_error(error)

    def _deliver_batch(self, batch: Batch) -> bool:
        """Return whether to continue with the next batch."""
        try:
            rejections = self._send_batch(batch)
        except ApiError as error:
            if error.status == 403 and self.spool.is_from_other_key(batch):
                self.spool.skip_batch(batch)
                return True
            self.backoff.record_failure(error)
            self.spool.release_batch(batch)
            return False
        except BaseException:
            self.spool.release_batch(batch)
            raise
        if rejections is None:
            self._retry_queue.defer_batch(batch)
            return not self.backoff.is_active
        if self._handle_rejections(batch, rejections):
            batch.delete()
        return True

    def _send_batch(self, batch: Batch) -> list[tuple[bytes, str]] | None:
        """Returns None if `batch` fails although an empty one succeeds, so that it must be deferred."""
        is_resend = False
        while True:
            started_at, self._batch_in_flight = time.monotonic(), batch
            try:
                return self._send_lines(batch.lines)
            except ApiError as error:
                if not self._is_caused_by_body(error):
                    raise
                # A quick failure may be transient, and sending the batch again preserves the order of runs.
                if is_resend or time.monotonic() - started_at > _MAX_RESEND_ELAPSED_SECONDS:
                    self._consecutive_deferral_count += 1
                    if self._consecutive_deferral_count > _MAX_CONSECUTIVE_FAILURES:
                        self.backoff.record_failure(error)
                    warn_once("deferred", "a batch failed (%s); its records are retried one by one", error)
                    return None
                is_resend = True
            finally:
                self._batch_in_flight = None

    def _handle_rejections(self, batch: Batch, rejections: list[tuple[bytes, str]]) -> bool:
        """Return whether `batch` is finished. One that another key recorded is left for that key."""
        if rejections and self.spool.is_from_other_key(batch):
            self.spool.skip_batch(batch)
            return False
        for line, reason in rejections:
            self.handle_rejection(line, reason)
        return True

    def _send_lines(self, lines: list[bytes]) -> list[tuple[bytes, str]]:
        """Send `lines`, bisecting a batch that is rejected whole. Returns the rejected lines with reasons."""
        if not lines:
            return []
        try:
            rejections = self.post_lines(lines).get("rejected", [])
        except ApiError as error:
            if error.status not in INVALID_BATCH_STATUS_CODES:
                raise
            # A proxy may return this status for every request. Then this raises too, and nothing is dropped.
            self._post_body(build_request_body([]), None, {})
            if middle := len(lines) // 2:
                return self._send_lines(lines[:middle]) + self._send_lines(lines[middle:])
            return [(lines[0], str(error))]
        records_by_kind = group_records_by_kind(lines) if rejections else {}
        rejected_lines = []
        for rejection in rejections:
            kind = rejection["list"]
            encoded_record = records_by_kind[kind.encode()][rejection["index"]]
            rejected_lines.append((encode_line(kind, encoded_record), rejection["reason"]))
        return rejected_lines


def _reset_after_fork() -> None:
    close_inherited_files()
    runtime.drop_counts.clear()
    for worker in runtime.workers.values():
        worker.reset_process_state()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
