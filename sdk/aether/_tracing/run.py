"""A run that is being recorded, with its steps. No method raises."""

import os
import time
from collections.abc import Callable
from itertools import count
from typing import Any, Self

from pydantic_core import from_json, to_json

from aether._import_lock import hold_import_lock
from aether._logging import log_internal_error
from aether._runtime import runtime
from aether._serialization import redaction
from aether._serialization.serializer import encode_if_plain_json, snapshot_value
from aether._tracing import context
from aether._tracing.delivery import get_active_worker, wait_if_serverless, warn_about_configuration
from aether._tracing.replay_state import is_contained
from aether._tracing.scope import Scope
from aether._tracing.scores import convert_score_value, redact_comment, send_score
from aether._tracing.shared_run_detector import SharedRunDetector
from aether._tracing.step import Step
from aether._tracing.usage_tracker import UsageTracker
from aether._transport.spool_format import add_recorder, encode_line
from aether._transport.worker import DeliveryWorker
from aether.limits import MAX_STEPS
from aether.masking import mask_json
from aether.normalization.status import get_exception_outcome
from aether.normalization.tool_results import get_returned_error
from aether.settings import DEFAULT_TENANT, ConfigurationError, build_dashboard_url
lazy from aether._sharing.sharing_encoder import SharingEncoder
lazy from aether.wire.assessment import Assessment

_MAX_CHARACTERS_IN_OVERSIZED_RUN = 1_000
"""The limit on each further value once a run has reached `MAX_RUN_BYTES`."""
_MAX_LATENCY_MS = 1e11
_EVICTION_INTERVAL_STEPS = 1_000
MAX_POLICY_HISTORY = 10_000


class Run(Scope):
    """One run of a workflow. `aether.init` and `aether.run` open one."""

    _usage_tracker: UsageTracker | None = None
    _sharing_encoder: SharingEncoder | None = None
    _checked_started_at: Any = None
    """The `started_at` at the first check. It identifies this attempt in all checks, even if it changes."""

    def __init__(self, workflow_id: str, tenant_id: str | None = None, **fields: Any) -> None:
        self.closed, self.outer_scope, self.message_table = True, None, None
        self.explicit_tenant_id = _convert_to_id(tenant_id) or None
        """None if the run belongs to the tenant of its key. Records and checks use this, not `tenant_id`."""
        self.workflow_id = _convert_to_id(workflow_id)
        run_id = fields.pop("run_id", None)
        self.run_id = os.urandom(16).hex() if run_id in (None, "") else _convert_to_id(run_id)
        self.open_browser = fields.pop("open_browser", False)
        self.policy = _snapshot_policy(fields.pop("guardrail_policy", None))
        self.assessment: Assessment | None = None
        self.worker: DeliveryWorker | None = None
        """None if nothing is recorded: monitoring is disabled or misconfigured, or this is a replay."""
        self.configuration_error: ConfigurationError | None = None
        self.owner_id: tuple[int, int] | None = None
        """The thread and task that called `init`. None for a `with` block, which always closes its run."""
        self.shared_run_detector: SharedRunDetector | None = None
        self.progress_reported_at = time.monotonic()
        self.reported_step_count: int | None = None
        self.is_inherited = False
        """Whether this is a forked child's copy of its parent's run."""
        self.step_entries: dict[str, bytes | Step] = {}
        """By step id, in start order: a finished step's JSON, or an open `Step`."""
        self.future_pollers: set[Callable[[], None]] = set()
        """For each step whose result is a future, a function that ends the step if the future is done."""
        self._excess_step_count = 0
        self._step_numbers = count(1)
        self._close_counter = count()  # `next` is atomic, so only one thread closes the run.
        self._encoded_bytes = 0
        self._may_repeat_messages = fields.get("standalone") is not True
        """A run of one model call shares its messages only to exceed the size limit of a field."""
        self._resumed_step_index = 0
        self._status_override: str | None = None
        self._has_paused_step = False
        self._scores: dict[str, Any] = {}
        self._score_comments: dict[str, Any] = {}
        try:
            self.worker = get_active_worker()
        except ConfigurationError as error:
            self.configuration_error = error
            warn_about_configuration(error)
        except Exception as error:
            log_internal_error(error)
        self._shapes_only = self.worker is not None and self.worker.settings.shapes_only
        if self.worker and self.explicit_tenant_id is None:
            self.worker.needs_key_tenant = True
        self._record_start(self.ids | fields)
        self.closed = False
        if self.worker or not is_contained():
            runtime.open_runs[id(self)] = self
            self._add_to_policy_history()

    def __repr__(self) -> str:
        return f"<aether run {self.tenant_id}/{self.workflow_id}/{self.run_id}>"

    def __del__(self) -> None:
        if not self.closed and self.worker and not self.is_inherited:
            runtime.abandoned_runs.append(self)

    @property
    def run(self) -> Self:
        return self

    @property
    def tenant_id(self) -> str:
        """For a run that names none, `default` until a check or a delivery has found the key's tenant."""
        return self._resolve_tenant(self.explicit_tenant_id) or DEFAULT_TENANT

    @property
    def ids(self) -> dict[str, str | None]:
        return {"tenant_id": self.explicit_tenant_id, "workflow_id": self.workflow_id, "run_id": self.run_id}

    @property
    def url(self) -> str | None:
        """The run's page in the dashboard."""
        dashboard_url = self.worker.settings.dashboard_url if self.worker else None
        ids = self.ids | {"tenant_id": self._resolve_tenant(self.explicit_tenant_id)}
        return dashboard_url and build_dashboard_url(dashboard_url, **ids)

    @property
    def step_count(self) -> int:
        return len(self.step_entries) + (self._usage_tracker.evicted_step_count if self._usage_tracker else 0)

    def build_usage_report(self, approval_wait_seconds: float = 0.0) -> dict[str, Any]:
        """Return the fields of `aether.wire.check.Check` that describe this run."""
        self._poll_futures()
        report = self._get_usage_tracker().build_report(self.json, self.step_entries)
        if not self.closed:
            self._checked_started_at = self._checked_started_at or report["run_started_at"]
            report["run_started_at"] = self._checked_started_at
        elapsed_seconds = time.perf_counter() - self.start_counter - approval_wait_seconds
        return report | {"run_id": self.run_id, "latency_ms": max(elapsed_seconds, 0) * 1000}

    def matches_ids(self, ids: dict[str, Any]) -> bool:
        """Whether each of `tenant_id`, `workflow_id` and `run_id` in `ids` is None or equals this run's."""
        own_ids = self.ids | {"tenant_id": self.tenant_id}
        return all(ids[name] is None or str(ids[name]) == value for name, value in own_ids.items())

    def has_tenant(self, tenant_id: str | None) -> bool:
        """A `tenant_id` of None is the key's tenant."""
        return (self._resolve_tenant(tenant_id) or DEFAULT_TENANT) == self.tenant_id

    def log_step(self, name: str, kind: str | None = None, **fields: Any) -> str | None:
        """Add a finished step to this run, from any thread. Returns its id, or None if it is not recorded."""
        return self.add_finished_step({"name": name, "kind": kind, **fields})

    def open_step(self, name: str, kind: str | None = None, **fields: Any) -> Step:
        """Start a step that `Step.end` finishes, from any thread. It does not become the current step."""
        return Step(self, {"name": name, "kind": kind, **fields})

    def score(self, name: str, value: float | bool | str, comment: str | None = None) -> None:
        """Attach a number or label, also after the run has ended."""
        if not self.closed and not self.is_inherited:
            name = _convert_to_id(name)
            self._scores[name] = convert_score_value(value)
            self._score_comments.pop(name, None)
            if comment is not None and self.worker:
                self._score_comments[name] = redact_comment(self.worker, comment)
        elif self.worker and not is_contained():
            # A retry may have become the latest attempt of this run_id.
            attempt_ids = self.ids | {"run_started_at": self.get("started_at")}
            send_score(self.worker, attempt_ids, name, value, comment)

    def mark_status(self, status: str) -> None:
        """Override the run's final status. `blocked` is permanent; a failure still replaces `paused`."""
        if self._status_override != "blocked":
            self._status_override = status

    def clear_pause(self) -> None:
        """Resume the run, so that the steps paused so far no longer make its status `paused`."""
        self._resumed_step_index = self.step_count
        if self._status_override == "paused":
            self._status_override = None

    def add_finished_step(self, fields: dict[str, Any]) -> str | None:
        """Like `log_step`, but takes ownership of `fields` instead of copying them."""
        step_id = self.reserve_step(fields)
        if step_id:
            if fields.get("kind") == "tool" and fields.get("error") is None and fields.get("status") is None:
                if returned_error := get_returned_error(fields.get("output_payload")):
                    fields |= get_exception_outcome(returned_error)
            elif fields.get("error") is not None:
                fields = get_exception_outcome(fields.pop("error")) | fields
            if fields.get("started_at") is None and fields.get("finished_at") is None:
                fields["started_at"] = _infer_start_time(fields)
            self.step_entries[step_id] = self.encode_fields(fields)
        return step_id

    def reserve_step(self, fields: dict[str, Any]) -> str | None:
        """Append an empty entry under a unique id, and set `fields["step_id"]`. None if not recorded."""
        if self.worker is None:
            return None
        entries = self.step_entries
        if self.closed or self.is_inherited or len(entries) >= MAX_STEPS:
            self._record_drop(
                "forked" if self.is_inherited else "no_run" if self.closed else "too_many_steps"
            )
            if "incomplete" not in self._field_names:
                self.set(incomplete=True)
            if self.closed or self.is_inherited:
                return None
            # The step is not sent, but budgets, limits and order still count it.
            self._excess_step_count += 1
            if self._excess_step_count % _EVICTION_INTERVAL_STEPS == 0:
                self._evict_excess_steps()
        if self.shared_run_detector and fields.get("parent_step_id") is None:
            self.shared_run_detector.observe_step(fields.get("name"))
        requested_id = fields.get("step_id")
        step_id = f"s{next(self._step_numbers)}" if requested_id is None else _convert_to_id(requested_id)
        while step_id in entries:
            step_id = f"{step_id}-{next(self._step_numbers)}"
        entries[step_id], fields["step_id"] = b"{}", step_id
        return step_id

    def store_step(self, step_id: str, step: bytes | Step) -> None:
        self.step_entries[step_id] = step

    def encode_fields(self, fields: dict[str, Any]) -> bytes:
        """Encode fields of this run or of one of its steps, and count them towards the run's size limit."""
        if self.worker is None:
            return b"{}"
        try:
            table = self.message_table
            if self._encoded_bytes + (table.byte_count if table else 0) >= redaction.MAX_RUN_BYTES:
                encoded = redaction.encode_redacted_fields(
                    fields, self._shapes_only, _MAX_CHARACTERS_IN_OVERSIZED_RUN
                )
            elif table or self._shapes_only or runtime.user_mask:
                encoded = self.get_sharing_encoder().encode_fields(fields)
            else:
                plain_json = encode_if_plain_json(fields, reject_messages=self._may_repeat_messages)
                encoded = plain_json or self.get_sharing_encoder().encode_fields(fields)
        except Exception as error:
            self._record_drop("sdk_fault", error)
            return b"{}"
        self._encoded_bytes += len(encoded)
        if "status" in fields and b'"paused"' in encoded:
            self._has_paused_step = True
        return encoded

    def get_sharing_encoder(self) -> SharingEncoder:
        """Created on first use, because a run of plain values needs none. `setdefault` is atomic."""
        if (encoder := self._sharing_encoder) is None:
            with hold_import_lock():
                encoder = vars(self).setdefault("_sharing_encoder", SharingEncoder(self._shapes_only))
        self.message_table = encoder.table
        return encoder

    def get_steps(self, start: int = 0) -> list[dict[str, Any]]:
        """Return the steps from index `start`, with secrets masked. An open step has no `finished_at`."""
        if start > MAX_STEPS:
            start = max(start - (self.step_count - len(self.step_entries)), MAX_STEPS)
        table, encoded = self.message_table, self._encode_steps(start)
        return from_json(mask_json(table.expand_json(encoded) if table else encoded))  # type: ignore[no-any-return]

    def close_and_serialize(self, error: BaseException | None = None, /, **fields: Any) -> bytes | None:
        """Close the run in every context. The first call returns its spool line, if it is to be sent."""
        if next(self._close_counter):
            return None
        self.closed = True
        runtime.open_runs.pop(id(self), None)
        if self.worker is None or self.is_inherited:
            return None
        try:
            self._poll_futures()
            for step in list(self.step_entries.values()):
                if isinstance(step, Step):
                    step.end(status="cancelled")
            self._resolve_paused_status(error, fields)
            self._record_end(error, fields)
            if self._excess_step_count:
                self._mark_understated_totals()
            encoded = self._encode_run()
            if self.explicit_tenant_id is None:
                encoded = add_recorder(encoded, self.worker.settings.username)
            return encode_line("runs", encoded)
        except Exception as internal_error:
            self._record_drop("sdk_fault", internal_error)
            return None
        finally:
            self.step_entries = {}
            if table := self.message_table:
                self.json, self.message_table = table.expand_json(self.json), None
                vars(self).pop("_sharing_encoder", None)
                table.clear_caches()

    def close(self, error: BaseException | None = None, /, *, wait: bool = True, **fields: Any) -> None:
        """End the run, with the status that `error` implies, and enqueue it for background delivery."""
        try:
            if (line := self.close_and_serialize(error, **fields)) and self.worker:
                self.worker.enqueue_line(line)
                if wait:
                    wait_if_serverless(self.worker)
        except Exception as internal_error:
            log_internal_error(internal_error)

    def abandon(self, error: BaseException | None = None) -> None:
        """Close and deliver, as incomplete, a run that the application will never close."""
        fields: dict[str, Any] = {} if error else {"status": "cancelled"}
        self.close(error, wait=False, incomplete=True, **fields)

    def _get_usage_tracker(self) -> UsageTracker:
        """Created on first use, because most runs send no check. `setdefault` is atomic."""
        return self._usage_tracker or vars(self).setdefault("_usage_tracker", UsageTracker())

    def _poll_futures(self) -> None:
        for poll_future in list(self.future_pollers):
            poll_future()

    def _evict_excess_steps(self) -> None:
        try:
            self._get_usage_tracker().evict_excess_steps(self.step_entries)
        except Exception as error:
            log_internal_error(error)

    def _mark_understated_totals(self) -> None:
        """A budget must not pass on the sum of only the first `MAX_STEPS` steps."""
        self._evict_excess_steps()
        if self._get_usage_tracker().has_evicted_usage:
            statuses = self.get("measure_status")
            statuses = statuses if isinstance(statuses, dict) else {}
            self._update_fields(
                {"measure_status": statuses | {"tokens": "unavailable", "cost": "unavailable"}}
            )

    def _add_to_policy_history(self) -> None:
        tenant_id = self.explicit_tenant_id
        key, history = (tenant_id, self.workflow_id, repr(self.policy)), runtime.policy_history
        if key in history or len(history) < MAX_POLICY_HISTORY:
            history[key] = (tenant_id, self.workflow_id, self.policy), time.perf_counter()
        else:
            runtime.is_policy_history_truncated = True

    def _resolve_tenant(self, tenant_id: str | None) -> str | None:
        return tenant_id or (self.worker.key_tenant_id if self.worker else None)

    def _resolve_paused_status(self, error: BaseException | None, fields: dict[str, Any]) -> None:
        has_outcome = error is not None or "status" in fields or "status" in self._field_names
        if self._has_paused_step and not has_outcome and self._is_awaiting_approval():
            self.mark_status("paused")
        elif (
            self._status_override == "paused" and get_exception_outcome(error or "").get("status") == "failed"
        ):
            self._status_override = None

    def _is_awaiting_approval(self) -> bool:
        """Whether the latest attempt of any action is paused."""
        latest_statuses = {
            str(step["selected_action"]): step.get("status")
            for step in self.get_steps(self._resumed_step_index)
            if "selected_action" in step
        }
        return "paused" in latest_statuses.values()

    def _encode_run(self) -> bytes:
        """Return the JSON to send: with its steps, with secrets masked, and within the size limits."""
        encoded = to_json(self.ids) if self.json == b"{}" else self.json
        if self._scores or self._status_override or self.policy is not None:
            fields = from_json(encoded)
            if self._scores:
                field_scores = fields["scores"] if isinstance(fields.get("scores"), dict) else {}
                fields["scores"] = field_scores | self._scores
            if self._score_comments:
                fields["score_comments"] = self._score_comments
            overrides = {"status": self._status_override, "guardrail_policy": self.policy}
            encoded = to_json(
                fields | {name: value for name, value in overrides.items() if value is not None}
            )
        steps = self._encode_steps(0, MAX_STEPS)
        if self._sharing_encoder:
            encoded = self._sharing_encoder.encode_run(encoded, steps)
        else:
            encoded = redaction.truncate_run(mask_json(b'%b,"steps":%b}' % (encoded[:-1], steps)))
        if self._checked_started_at is not None and self._checked_started_at != self.get("started_at"):
            return b'%b,"checked_started_at":%b}' % (encoded[:-1], to_json(self._checked_started_at))
        return encoded

    def _encode_steps(self, start: int, stop: int | None = None) -> bytes:
        steps = list(self.step_entries.values())[start:stop]
        encoded = [step if isinstance(step, bytes) else step.json for step in steps]
        return b"[%b]" % b",".join([step for step in encoded if step != b"{}"])

    def _update_fields(self, fields: dict[str, Any]) -> None:
        if "guardrail_policy" in fields:
            self.policy = _snapshot_policy(fields.pop("guardrail_policy"))
        if "tenant_id" in fields:
            fields["tenant_id"] = self.explicit_tenant_id = (
                _convert_to_id(fields["tenant_id"]) or self.explicit_tenant_id
            )
        for name in fields.keys() & {"workflow_id", "run_id"}:
            setattr(self, name, _convert_to_id(fields[name]))
        if self.worker and not self.closed:
            self._add_to_policy_history()
        super()._update_fields(fields)

    def _record_drop(self, reason: str, error: Exception | None = None) -> None:
        if self.worker:
            self.worker.start()
            self.worker.drop_counter.record_drop(self.explicit_tenant_id, self.workflow_id, reason)
        if error:
            log_internal_error(error)


def current_run() -> Run | None:
    """Return the run that the calling code is in, if it is still open."""
    scope = context.get_current_scope()
    return scope.run if scope else None


def get_latest_run() -> Run | None:
    """Return the current run or, if it has closed, that closed run, whose policy still applies."""
    scope = context.get_current_scope() or context.scope_variable.get()
    return scope.run if scope else None


def list_open_runs() -> list[Run]:
    """Return this process's open runs. Other threads may open and close runs during the call."""
    return [run for reference in runtime.open_runs.valuerefs() if (run := reference())]


def _infer_start_time(fields: dict[str, Any]) -> float:
    """A step that is logged without timestamps is assumed to have finished now."""
    latency_ms = fields.get("latency_ms")
    if isinstance(latency_ms, (int, float)) and 0 < latency_ms < _MAX_LATENCY_MS:
        return time.time() - latency_ms / 1000
    return time.time()


def _convert_to_id(value: Any) -> str:
    if type(value) is str and value.isascii():
        return value
    return "" if value is None else str(snapshot_value(value))


def _snapshot_policy(policy: Any) -> Any:
    """A policy is neither masked nor truncated, because an altered rule would give a wrong verdict."""
    if hasattr(policy, "model_dump"):
        policy = policy.model_dump(mode="json", exclude_unset=True, by_alias=True)
    return None if policy is None else snapshot_value(policy, redaction.MAX_RUN_BYTES)
