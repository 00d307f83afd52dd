"""`aether.check` and `aether.acheck`, which check an action that is not an `aether.tool`."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from aether._guardrails.check_flow import CheckFlow, arun_check_flow, run_check_flow
from aether._guardrails.check_request import APPROVAL_TIMEOUT_SECONDS, ActionCall
from aether._guardrails.enforcement import log_call_steps, raise_if_contained, record_stop, request_check
from aether._guardrails.policy_scope import PolicyScope, resolve_policy_scopes
from aether._tracing.delivery import get_active_worker
from aether._tracing.run import current_run
from aether.exceptions import WorkflowGuardrailStop
from aether.settings import ENABLED_VARIABLE, ConfigurationError
lazy from aether.wire.assessment import Verdict
lazy from aether.wire.check import CheckResult


class CheckOptions(TypedDict, total=False):
    wait: float
    """The approval timeout in seconds, after which the action is denied. False returns a pending result."""
    tool: str
    function: str
    decision_name: str
    decision_value: str
    workflow_id: str
    """Required outside a run."""
    tenant_id: str


def check(
    action: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CheckOptions]
) -> CheckResult:
    """Check `action` against the policy. Raises WorkflowGuardrailStop if it is blocked or unchecked."""
    return run_check_flow(_check_action(action, arguments or {}, **options))


async def acheck(
    action: str, arguments: Mapping[str, Any] | None = None, **options: Unpack[CheckOptions]
) -> CheckResult:
    """Like `check`, but does not block the event loop."""
    return await arun_check_flow(_check_action(action, arguments or {}, **options))


def _check_action(
    action: str,
    arguments: Mapping[str, Any],
    wait: float = APPROVAL_TIMEOUT_SECONDS,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
    **extra_fields: str,
) -> CheckFlow[CheckResult]:
    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments must be a mapping of names to values, not {type(arguments).__name__}")
    if unknown_options := extra_fields.keys() - CheckOptions.__annotations__:
        raise TypeError(
            f"check() has no option {min(unknown_options)!r}; pass the action's arguments as a dict"
        )
    call = ActionCall(action, arguments, extra_fields=extra_fields)
    raise_if_contained(call)
    if get_active_worker() is None:
        raise ConfigurationError(f"an action cannot be checked while {ENABLED_VARIABLE} is false")
    run = current_run()
    if run is None and workflow_id is None:
        raise ValueError("no run is open: open one with aether.run, or pass workflow_id")
    tenant_id = tenant_id or (run.explicit_tenant_id if run else None)
    scope, *origin_scopes = resolve_policy_scopes(
        run, PolicyScope(tenant_id, workflow_id) if workflow_id else None
    )
    try:
        for origin_scope in origin_scopes:
            request = yield from request_check(origin_scope, [call], wait)
            if request and request.result is not None and request.result.pending:
                return request.result
        request = yield from request_check(scope, [call], wait, is_explicit=True)
    except WorkflowGuardrailStop as stop:
        log_call_steps(scope.run, [call], **record_stop(run, stop))
        raise
    result = request.result if request else None
    if result is None:
        log_call_steps(scope.run, [call], kind="guardrail", unchecked=True)
        reason = request.failure_reason if request else None
        return CheckResult(mode="none", verdict=Verdict.WARN, assessed=False, reason=reason)
    step_fields = {"status": "paused"} if result.pending else {"kind": "guardrail"}
    log_call_steps(scope.run, [call], check_id=result.check_id, **step_fields)
    return result
