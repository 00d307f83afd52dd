"""Determines which workflows' policies apply to a call."""

from typing import Any, NamedTuple, Self

from aether._runtime import runtime
from aether._tracing import context
from aether._tracing.origin import list_governing_runs
from aether._tracing.run import Run, list_open_runs

MAX_CHECKED_SCOPES = 16
"""The most checks that are sent for one call whose run is unknown."""
UNKNOWN_RUN_REASON = (
    "no run is open; call it inside aether.run, wrap the job in aether.bind, or give the tool a workflow_id"
)


class PolicyScope(NamedTuple):
    """The workflow whose stored policy applies, with the inline policy and the open run, if any."""

    tenant_id: str | None
    """None for the tenant of the key."""
    workflow_id: str
    inline_policy: Any = None
    run: Run | None = None

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(run.explicit_tenant_id, run.workflow_id, run.policy, None if run.closed else run)


def resolve_policy_scopes(run: Run | None, explicit_scope: PolicyScope | None) -> list[PolicyScope]:
    """Return every scope that must allow a call. The list is empty if they cannot be determined.

    A call with no run can be a job that any earlier run queued, so it gets the policies of all of them. If
    its context has a closed run, that is narrowed to the same tenant's runs from that one onwards.
    """
    if explicit_scope and not (
        run and run.workflow_id == explicit_scope.workflow_id and run.has_tenant(explicit_scope.tenant_id)
    ):
        return [explicit_scope]
    governing_runs = list_governing_runs()
    if run and run not in governing_runs:
        return [PolicyScope.from_run(run)]
    if governing_runs:
        return _deduplicate_scopes([PolicyScope.from_run(governing_run) for governing_run in governing_runs])
    history = runtime.policy_history.copy().values()
    open_scopes = [PolicyScope.from_run(open_run)._replace(run=None) for open_run in list_open_runs()]
    if closed_scope := context.scope_variable.get():
        closed_run = closed_scope.run
        scopes = [PolicyScope.from_run(closed_run)._replace(run=None), *open_scopes]
        scopes += [PolicyScope(*fields) for fields, used_at in history if used_at > closed_run.start_counter]
        return _deduplicate_scopes([scope for scope in scopes if closed_run.has_tenant(scope.tenant_id)])
    if runtime.is_policy_history_truncated:
        return []
    return _deduplicate_scopes(open_scopes + [PolicyScope(*fields) for fields, _ in reversed(history)])


def _deduplicate_scopes(scopes: list[PolicyScope]) -> list[PolicyScope]:
    """Keep the first scope of each policy. The key is a `repr`, because an inline policy is not hashable."""
    if len(scopes) == 1:
        return scopes
    scopes_by_policy: dict[str, PolicyScope] = {}
    for scope in scopes:
        scopes_by_policy.setdefault(repr(scope[:3]), scope)
    return list(scopes_by_policy.values())
