"""Checks tool calls and model turns against the policy, and records the outcome on the run."""

from contextlib import suppress
from typing import Any

from aether._guardrails.check_flow import CheckFlow
from aether._guardrails.check_request import (
    APPROVAL_TIMEOUT_SECONDS,
    ActionCall,
    CheckRequest,
    create_unchecked_stop,
    should_fail_closed,
)
from aether._guardrails.policy_scope import (
    MAX_CHECKED_SCOPES,
    UNKNOWN_RUN_REASON,
    PolicyScope,
    resolve_policy_scopes,
)
from aether._guardrails.requested_calls import claim_passed_check
from aether._guardrails.run_state import get_guardrail_state
from aether._tracing.delivery import get_active_worker
from aether._tracing.origin import list_governing_runs
from aether._tracing.replay_state import get_case_playback, is_contained
from aether._tracing.run import Run
from aether._tracing.step import Step, get_current_step
from aether.exceptions import ApprovalPending, WorkflowGuardrailStop
from aether.settings import ENABLED_VARIABLE, ConfigurationError
lazy from aether.wire.check import CheckResult


def check_tool_call(
    step: Step | None,
    call: ActionCall,
    wait: float = APPROVAL_TIMEOUT_SECONDS,
    explicit_scope: PolicyScope | None = None,
    outer_scopes: list[PolicyScope] | None = None,
) -> CheckFlow[None]:
    """Check `call`, whose `step` is open. A stop, including ApprovalPending, ends `step` and is raised.

    `outer_scopes` must allow the call too.
    """
    if get_case_playback():  # It replaces the tool's body.
        return
    run = getattr(step, "run", None)
    call = call._replace(extra_fields={**call.extra_fields, "step_id": step.step_id if step else None})
    try:
        raise_if_contained(call)
        scopes = resolve_policy_scopes(run, explicit_scope)
        if not scopes:
            _handle_missing_workflow(call)
        if len(scopes) > 1 and not list_governing_runs():
            scopes = yield from select_blocking_scopes(scopes, call, wait)
        if outer_scopes:
            scopes = (yield from select_blocking_scopes(outer_scopes, call, wait)) + scopes
        passed_check = claim_passed_check(run, call.action, call.arguments) if call.is_identified else None
        for scope in scopes:
            checked_call = call
            if passed_check and scope[:2] in passed_check.workflows:
                if len(scopes) == len(call.extra_fields) == 1 and passed_check.covers(call.arguments):
                    if step:
                        step.set(check_id=passed_check.check_id)
                    return
                checked_call = call._replace(extra_fields={**call.extra_fields, "counted": True})
            if request := (yield from request_check(scope, [checked_call], wait)):
                _apply_tool_result(request, call, step)
    except WorkflowGuardrailStop as stop:
        if step:
            step.end(**record_stop(run, stop))
        raise


def check_model_turn(
    run: Run, calls: list[ActionCall], wait: float = APPROVAL_TIMEOUT_SECONDS
) -> CheckFlow[CheckResult | None]:
    """Check a model's `calls` together, before any starts.

    This consumes no limit or approval, because each call goes through `check_tool_call` later. The result is
    None if no check was needed, and `pending` if `wait` is false and an approval is outstanding.
    """
    try:
        request = yield from request_check(PolicyScope.from_run(run), calls, wait, is_preview=True)
    except WorkflowGuardrailStop as stop:
        log_call_steps(run, calls, **record_stop(run, stop))
        raise
    result = request.result if request else None
    if result is not None and result.pending:
        log_call_steps(run, calls, status="paused")
    return result


def request_check(
    scope: PolicyScope,
    calls: list[ActionCall],
    wait: float,
    is_explicit: bool = False,
    is_preview: bool = False,
    is_mode_only: bool = False,
) -> CheckFlow[CheckRequest | None]:
    """Return the completed request, or None if there is no deployment to check with and `calls` may run."""
    try:
        worker = get_active_worker()
    except ConfigurationError as error:
        if should_fail_closed(default=not all(call.is_query for call in calls)):
            raise create_unchecked_stop(calls, f"{error}; or set {ENABLED_VARIABLE}=false") from error
        return None
    if worker is None or not calls or is_contained():
        return None
    request = CheckRequest(worker, scope, calls, wait, is_explicit, is_preview, is_mode_only)
    if request.needs_round_trip:
        yield request
    else:
        request.poll()
    return request


def raise_if_contained(call: ActionCall) -> None:
    """A replay checks no policy and simulates only `aether.tool`, so any other action would execute."""
    if playback := get_case_playback():
        playback.stop_case(f"{call.action} is guarded by aether.check, so Aether cannot contain it")
    if is_contained():
        reason = "this is a replay, in which only an @aether.tool can be simulated"
        raise create_unchecked_stop([call], reason)


def get_latest_stop(run: Run) -> WorkflowGuardrailStop | None:
    """Return the latest stop of `run`, even if a framework caught it."""
    return get_guardrail_state(run).latest_stop


def record_stop(run: Run | None, stop: WorkflowGuardrailStop) -> dict[str, Any]:
    """Mark `run` as blocked, unless `stop` is a pending approval. Returns the fields for the call's step."""
    if isinstance(stop, ApprovalPending):
        return {"status": "paused"}
    if run:
        run.mark_status("blocked")
        get_guardrail_state(run).latest_stop = stop
    return {"status": "blocked", "error": stop, "check_id": getattr(stop.result, "check_id", None)}


def build_step_fields(call: ActionCall) -> dict[str, Any]:
    fields = dict(call.extra_fields)
    function_call = {"function_name": fields.pop("function", call.action), "arguments": dict(call.arguments)}
    tool_name = fields.pop("tool", call.action)
    return fields | {
        "tool_name": tool_name,
        "selected_action": call.action,
        "function_calls": [function_call],
    }


def log_call_steps(run: Run | None, calls: list[ActionCall], kind: str = "tool", **fields: Any) -> None:
    if run is None:
        return
    parent = get_current_step()
    parent_step_id = parent.step_id if parent and parent.run is run else None
    for call in calls:
        run.log_step(call.action, kind, parent_step_id=parent_step_id, **build_step_fields(call), **fields)


def select_blocking_scopes(
    scopes: list[PolicyScope], call: ActionCall, wait: float
) -> CheckFlow[list[PolicyScope]]:
    """Return the scopes in `block` mode, for a call that could belong to any of `scopes`.

    A check stores the arguments, so none is sent if the call could belong to another tenant.
    """
    has_several_named_tenants = len({scope.tenant_id for scope in scopes} - {None}) > 1
    blocking_scopes = []
    for scope in scopes:
        request = yield from request_check(scope, [call], wait, is_mode_only=True)
        if request and request.mode == "block":
            blocking_scopes.append(scope)
            if has_several_named_tenants or len(blocking_scopes) > MAX_CHECKED_SCOPES:
                raise create_unchecked_stop([call], UNKNOWN_RUN_REASON)
    # Tested last, because requesting a mode also finds the key's tenant.
    if blocking_scopes and _has_several_tenants(scopes):
        raise create_unchecked_stop([call], UNKNOWN_RUN_REASON)
    return blocking_scopes


def _has_several_tenants(scopes: list[PolicyScope]) -> bool:
    worker = get_active_worker()
    key_tenant_id = worker.key_tenant_id if worker else None
    return len({scope.tenant_id or key_tenant_id for scope in scopes}) > 1


def _apply_tool_result(request: CheckRequest, call: ActionCall, step: Step | None) -> None:
    result = request.result
    if result is not None and result.pending:
        approval_ids = ", ".join(str(approval.id) for approval in result.approvals)
        raise ApprovalPending(f"{call.action} is waiting for approval (request {approval_ids})", result)
    if step and result is not None:
        step.set(check_id=result.check_id)
    elif step and (request.failure_reason or request.mode != "none"):
        step.set(unchecked=True)


def _handle_missing_workflow(call: ActionCall) -> None:
    """Without a workflow the policy mode is unknown, so by default only a query may run."""
    with suppress(ConfigurationError):
        if get_active_worker() is None:
            return
    if should_fail_closed(default=not call.is_query):
        raise create_unchecked_stop([call], UNKNOWN_RUN_REASON)
