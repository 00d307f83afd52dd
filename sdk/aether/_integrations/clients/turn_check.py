"""Checks the tool calls of a model's response before the application receives them."""

from collections.abc import Sequence

from aether._guardrails import policy_cache
from aether._guardrails.check_flow import CheckFlow
from aether._guardrails.check_request import APPROVAL_TIMEOUT_SECONDS, ActionCall
from aether._guardrails.enforcement import log_call_steps, record_stop, request_check, select_blocking_scopes
from aether._guardrails.policy_cache import PolicyModeCache
from aether._guardrails.policy_scope import PolicyScope, resolve_policy_scopes
from aether._guardrails.requested_calls import PassedCheck, apply_tool_defaults
from aether._integrations.instrumented_run import DEFAULT_WORKFLOW_ID
from aether._serialization.serializer import snapshot_value
from aether._tracing.origin import list_governing_runs
from aether._tracing.replay_state import get_case_playback
from aether._tracing.run import Run, get_latest_run
from aether.exceptions import WorkflowGuardrailStop
from aether.normalization.model_apis.base import ToolCall

_UNNAMED_TOOL = "(unnamed)"


class TurnCheck:
    """The check is final: it consumes limits and approvals, since the tools may be plain functions."""

    def __init__(self, run: Run, is_standalone: bool) -> None:
        # Code that outlives its run, or that another run deferred, is subject to that run's policy too.
        outer_runs = list_governing_runs() or filter(None, [get_latest_run()])
        self._run, self._runs = run, [*(outer for outer in outer_runs if outer is not run), run]
        self._candidate_scopes: list[PolicyScope] = []
        """The policies of a call that names no workflow and has no run, as in a bare thread."""
        if is_standalone and run.workflow_id == DEFAULT_WORKFLOW_ID and len(self._runs) == 1:
            own_policy = PolicyScope.from_run(run)[:3]
            scopes = resolve_policy_scopes(None, None)
            self._candidate_scopes = [scope for scope in scopes if scope[:3] != own_policy]
        self.has_failed = False
        """Whether the calls passed because their policy could not be checked."""

    def is_mode_stale(self) -> bool:
        return any(cache.is_stale for cache, _ in self._list_mode_caches())

    def refresh_mode(self) -> None:
        for cache, _ in self._list_mode_caches():
            if cache.is_stale:
                cache.refresh_mode()

    def list_modes(self) -> list[str | None]:
        """Return the mode of each policy that applies, or None for one that is unknown."""
        if get_case_playback():  # A stream must withhold a call that could stop the case.
            return ["block"]
        return [cache.get_effective_mode(scope.inline_policy) for cache, scope in self._list_mode_caches()]

    def check_calls(self, tool_calls: Sequence[ToolCall], is_forced: bool) -> CheckFlow[list[PassedCheck]]:
        """Return the check of each call, or an empty list if none was sent.

        Raises WorkflowGuardrailStop, after recording each call as a blocked step.
        """
        if playback := get_case_playback():
            playback.require_contained([call.name for call in tool_calls], is_forced)
            return []
        if self._is_known_not_to_block():
            return []
        # As for a query, a mode that was never learned does not stop the call.
        calls = [
            ActionCall(call.name or _UNNAMED_TOOL, apply_tool_defaults(call), True) for call in tool_calls
        ]
        flags = {"forced": True} if is_forced else {}
        flagged_calls = [call._replace(extra_fields=flags) for call in calls]
        checked_workflows, check_id = [], None
        try:
            scopes = yield from select_blocking_scopes(self._candidate_scopes, calls[0], 0)
            for scope in scopes + self._list_scopes():
                request = yield from request_check(scope, flagged_calls, APPROVAL_TIMEOUT_SECONDS)
                self.has_failed |= request is not None and request.failure_reason is not None
                if request and request.result is not None:
                    checked_workflows.append(scope[:2])
                    check_id = request.result.check_id
        except WorkflowGuardrailStop as stop:
            log_call_steps(None if self._run.closed else self._run, calls, **record_stop(self._run, stop))
            raise
        return [
            PassedCheck(check_id, checked_workflows, snapshot_value(call.arguments), is_forced)
            for call in calls
            if checked_workflows
        ]

    def _is_known_not_to_block(self) -> bool:
        """A fast path for the usual case, in which no request would be sent."""
        caches = self._list_mode_caches()
        return bool(caches) and not any(
            cache.is_stale
            or cache.last_error
            or cache.get_effective_mode(scope.inline_policy) in ("block", None)
            for cache, scope in caches
        )

    def _list_scopes(self) -> list[PolicyScope]:
        """Of the runs that share a policy, only the last is checked, so that a call is counted once."""
        scopes = [PolicyScope.from_run(run) for run in self._runs]
        keys = [scope[:3] for scope in scopes]
        return [scope for index, scope in enumerate(scopes) if scope[:3] not in keys[index + 1 :]]

    def _list_mode_caches(self) -> list[tuple[PolicyModeCache, PolicyScope]]:
        worker = self._run.worker
        return [
            (policy_cache.get_mode_cache(worker, scope.tenant_id, scope.workflow_id), scope)
            for scope in self._candidate_scopes + self._list_scopes()
            if worker and not get_case_playback()
        ]
