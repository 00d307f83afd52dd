"""One policy check: the request, polling for an approval, and the fallback when the request fails."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from aether import settings
from aether._guardrails import policy_cache
from aether._guardrails.policy_scope import PolicyScope
from aether._guardrails.run_state import GuardrailState, get_guardrail_state
from aether._logging import log_internal_error
from aether._runtime import runtime
from aether._serialization.redaction import mark_masked_arguments, redact_value
from aether._serialization.serializer import snapshot_value
from aether._tracing.run import Run
from aether._transport.worker import DeliveryWorker
from aether.exceptions import WorkflowGuardrailStop
from aether.masking import mask_json
from aether.normalization.arguments import hash_arguments, matches_requested_arguments
lazy from aether.client import ApiError
lazy from aether.wire.check import CheckResult

FAILURE_MODE_VARIABLE = "AETHER_GUARDRAILS_ON_NO_ANSWER"
APPROVAL_TIMEOUT_SECONDS = 300.0
_MAX_REPORTED_WAIT_SECONDS = 1e9  # JSON has no infinity.
_INITIAL_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 2.0
_POLL_GROWTH_FACTOR = 1.3
_INVALID_REQUEST_STATUS_CODES = (400, 413, 422)


class ActionCall(NamedTuple):
    """A call that has not executed yet."""

    action: str
    arguments: Mapping[str, Any]
    is_query: bool = False
    """Whether the call has no side effect."""
    extra_fields: Mapping[str, str | bool | None] = {}
    """Other fields of the call in the request, such as `tool` or `step_id`."""
    is_identified: bool = True
    """False if `action` is only a placeholder, such as `<lambda>`, which no rule is written for."""


def should_fail_closed(default: bool) -> bool:
    """Whether to stop a call that cannot be checked. A misspelled setting fails closed."""
    failure_mode = settings.get_variable(FAILURE_MODE_VARIABLE)
    return default if failure_mode is None else failure_mode.lower() != "run"


def create_unchecked_stop(calls: list[ActionCall], reason: str | None) -> WorkflowGuardrailStop:
    return WorkflowGuardrailStop(
        f"{_format_actions(calls)} did not run, because its policy could not be checked: {reason}"
    )


def _format_actions(calls: list[ActionCall]) -> str:
    return ", ".join(dict.fromkeys(call.action for call in calls))


class CheckRequest:
    """A check of `calls`. Call `poll` until it returns None.

    An explicit check, from `aether.check`, is sent in every policy mode; any other only in `block` mode.
    A preview, for a model's turn, consumes no limit or approval. A mode-only request sends no check.
    """

    def __init__(
        self,
        worker: DeliveryWorker,
        scope: PolicyScope,
        calls: list[ActionCall],
        wait: float,
        is_explicit: bool,
        is_preview: bool,
        is_mode_only: bool = False,
    ) -> None:
        self._is_mode_only = is_mode_only
        self._worker, self._scope, self._calls = worker, scope, calls
        self._approval_timeout = APPROVAL_TIMEOUT_SECONDS if wait is True else float(wait)
        self._is_explicit, self._is_preview = is_explicit, is_preview
        self._mode_cache = policy_cache.get_mode_cache(worker, scope.tenant_id, scope.workflow_id)
        self._state = get_guardrail_state(scope.run) if scope.run else GuardrailState()
        self._run_fields: dict[str, Any] | None = None
        self._wait_started_at: float | None = None
        self._poll_interval = _INITIAL_POLL_SECONDS
        self._model_requests = [None if is_preview else self._find_model_request(call) for call in calls]
        self.result: CheckResult | None = None
        """None if the calls may run unchecked."""
        self.failure_reason: str | None = None
        """The error of the failed request, if the calls run unchecked because of it."""

    @property
    def mode(self) -> str | None:
        return self._mode_cache.get_effective_mode(self._scope.inline_policy)

    @property
    def needs_round_trip(self) -> bool:
        return self._is_explicit or self.mode == "block" or self._should_refresh_mode

    @property
    def _is_side_effect_with_unknown_mode(self) -> bool:
        return self.mode is None and not all(call.is_query for call in self._calls)

    @property
    def _should_refresh_mode(self) -> bool:
        # A call that an unknown mode would stop always retries. Other calls wait only for a stale cache.
        return self._is_side_effect_with_unknown_mode or self._mode_cache.is_stale

    def poll(self) -> float | None:
        """Send the check, blocking. Returns the seconds until the next poll, or None when it is complete.

        Raises WorkflowGuardrailStop if the calls must not run. The caller handles a pending `result`.
        """
        if not self._is_explicit and self._wait_started_at is None and self.mode != "block":
            if self._should_refresh_mode:
                self._mode_cache.refresh_mode()
            if self.mode != "block":
                if self._mode_cache.last_error:
                    self._handle_failure(self._mode_cache.last_error, self._is_side_effect_with_unknown_mode)
                return None
        if self._is_mode_only:
            return None
        if not all(call.is_identified for call in self._calls):
            self._reject_unidentified_calls()
            return None
        elapsed = 0.0 if self._wait_started_at is None else time.monotonic() - self._wait_started_at
        has_timed_out = self._wait_started_at is not None and elapsed >= self._approval_timeout
        try:
            self.result = self._send_request(has_timed_out, self._approval_timeout - elapsed)
        except ApiError as error:
            # A call that is known to need approval, or whose request is invalid, never runs unchecked.
            if has_timed_out or error.status in _INVALID_REQUEST_STATUS_CODES:
                raise create_unchecked_stop(self._calls, str(error)) from error
            if self._wait_started_at is None:
                self._handle_failure(str(error), fail_closed_by_default=True)
                return None
        assert self.result is not None
        if self.result.pending and self._approval_timeout > 0 and not has_timed_out:
            if self._wait_started_at is None:
                self._wait_started_at = time.monotonic()
            self._poll_interval = min(self._poll_interval * _POLL_GROWTH_FACTOR, _MAX_POLL_SECONDS)
            return min(self._poll_interval, self._approval_timeout - elapsed)
        self._state.approval_wait_seconds += elapsed
        if not self.result.allowed and not self.result.pending:
            raise WorkflowGuardrailStop.from_result(
                f"{_format_actions(self._calls)} did not run", self.result
            )
        return None

    def _reject_unidentified_calls(self) -> None:
        """Raise, unless a refresh of a stale cache shows that the mode is no longer `block`."""
        if self._mode_cache.is_stale:
            self._mode_cache.refresh_mode()
        if self.mode == "block":
            reason = "the name of the function that it calls is unknown; pass name= to aether.tool"
            raise create_unchecked_stop(self._calls, reason)

    def _handle_failure(self, reason: str, fail_closed_by_default: bool) -> None:
        if should_fail_closed(fail_closed_by_default):
            raise create_unchecked_stop(self._calls, reason)
        self.failure_reason = reason

    def _send_request(self, give_up: bool, wait_seconds: float, needs_sources: bool = False) -> CheckResult:
        if self._run_fields is None:
            self._run_fields = self._build_run_fields()
        # Encoded on every poll, so that an approval does not cover arguments that changed during the wait.
        argument_fields = [self._build_argument_fields(call.arguments) for call in self._calls]
        calls = [
            snapshot_value({"action": call.action, **call.extra_fields})
            | fields
            | {"requested": model_request}
            for call, fields, model_request in zip(
                self._calls, argument_fields, self._model_requests, strict=True
            )
        ]
        approval_ids = [approval.id for approval in self.result.approvals] if self.result is not None else []
        body = self._run_fields | {"calls": calls, "waiting_for": approval_ids, "give_up": give_up}
        if wait_seconds > 0:
            body["wait_seconds"] = min(wait_seconds, _MAX_REPORTED_WAIT_SECONDS)
        actions, traced_actions = {call.action for call in self._calls}, self._mode_cache.traced_actions
        is_traced = needs_sources or not traced_actions.keys().isdisjoint(actions)
        if self._scope.run and is_traced:
            self._add_sources(self._scope.run, calls)
        elif self._scope.run:
            body["can_trace"] = True
        path = f"{self._mode_cache.guardrails_path}/check"
        response = self._worker.get_client().request(
            "POST", path, body, timeout=policy_cache.get_request_timeout()
        )
        try:
            result = CheckResult.model_validate(response)
        except ValueError:
            raise ApiError(None, f"the response to POST {path} is not a check result") from None
        self._mode_cache.update_mode(result.stored_mode or "block")
        if result.needs_sources and not is_traced:
            traced_actions |= dict.fromkeys(actions, result.policy_version)
            return self._send_request(give_up, wait_seconds, needs_sources=True)
        for action in actions if is_traced else ():
            if traced_actions.get(action) != result.policy_version:  # The new version may have no rule.
                traced_actions.pop(action, None)
        if self._is_preview:
            self._store_model_requests(argument_fields if result.approvals else [])
        return result

    def _add_sources(self, run: Run, calls: list[dict[str, Any]]) -> None:
        """Set `sources` on each of `calls`. After an internal error they are unknown, which fails closed."""
        try:
            if not self._state.has_flushed_session and run.get("session_id") is not None:
                # The server looks up values in the session's earlier runs, which may still be queued.
                self._worker.request_delivery(policy_cache.get_request_timeout())
                self._state.has_flushed_session = True
            sources = self._state.get_source_tracker().trace_calls(run, [call["arguments"] for call in calls])
        except Exception as error:
            log_internal_error(error)
            return
        for call, call_sources in zip(calls, sources, strict=True):
            call["sources"] = call_sources

    def _build_run_fields(self) -> dict[str, Any]:
        fields = {"guardrail_policy": self._scope.inline_policy, "preview": self._is_preview}
        if run := self._scope.run:
            fields |= run.build_usage_report(self._state.approval_wait_seconds)
            checked_step_count = sum(bool(call.extra_fields.get("step_id")) for call in self._calls)
            fields["step_count"] = max(run.step_count - checked_step_count, 0)
        return fields

    def _build_argument_fields(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        # A policy must not treat a model's hidden field as an absent one.
        original = snapshot_value(dict(arguments), mark_hidden=True)
        redacted = redact_value(original, self._worker.settings.shapes_only)
        if runtime.user_mask:
            redacted = mark_masked_arguments(original, redacted)
        (masked,) = from_json(mask_json(to_json([redacted])))
        return {"arguments": masked, "digest": hash_arguments(dict(arguments))}

    def _store_model_requests(self, argument_fields: list[dict[str, Any]]) -> None:
        requests: dict[str, list[tuple[Any, dict[str, Any]]]] = {call.action: [] for call in self._calls}
        for call, fields in zip(self._calls, argument_fields, strict=False):
            requests[call.action].append((snapshot_value(call.arguments), fields))
        self._state.requested_calls |= requests

    def _find_model_request(self, call: ActionCall) -> dict[str, Any] | None:
        """Find the model's request that `call` executes, so that one approval covers both."""
        requests = self._state.requested_calls.get(call.action)
        if not requests:
            return None
        arguments = snapshot_value(call.arguments)
        matches = [request for request in requests if matches_requested_arguments(arguments, request[0])]
        return max(matches, key=lambda request: len(request[0]))[1] if matches else None
