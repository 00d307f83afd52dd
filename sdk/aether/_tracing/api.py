"""Opens runs, and records steps and scores into the current run."""

from typing import Any

from aether._runtime import runtime
from aether._tracing import context, lifecycle
from aether._tracing.delivery import get_active_worker_or_warn
from aether._tracing.run import Run, current_run
from aether._tracing.scores import send_score
from aether._tracing.step import Step
from aether._transport import drop_counter

lifecycle.register_process_hooks()


def create_run(workflow_id: str, tenant_id: str | None = None, **fields: Any) -> Run:
    """Open a run without making it the current one."""
    run = Run(workflow_id, tenant_id, **fields)
    if run.worker:
        run.worker.add_periodic_callback(lifecycle.monitor_open_runs)
        if runtime.on_run_open:
            runtime.on_run_open(run)
    return run


def open_run(workflow_id: str, tenant_id: str | None, fields: dict[str, Any]) -> Run:
    """Open a run and make it the current one."""
    run = create_run(workflow_id, tenant_id, **fields)
    run.outer_scope = context.get_current_scope()
    context.scope_variable.set(run)
    runtime.last_workflow = (run.explicit_tenant_id, run.workflow_id)
    return run


def log_step(name: str, kind: str | None = None, **fields: Any) -> str | None:
    """Add a finished step to the current run, as a child of the current step. Returns the step's id."""
    scope = context.get_current_scope()
    if scope is None:
        record_missing_run()
        return None
    if isinstance(scope, Step) and fields.get("parent_step_id") is None:
        fields["parent_step_id"] = scope.step_id
    fields["name"], fields["kind"] = name, kind
    run: Run = scope.run
    return run.add_finished_step(fields)


log = log_step


def score(
    name: str,
    value: float | bool | str,
    comment: str | None = None,
    *,
    run_id: str | None = None,
    workflow_id: str | None = None,
    tenant_id: str | None = None,
) -> None:
    """Attach a number or label to the current run or, given `run_id` and `workflow_id`, to any run."""
    run = current_run()
    ids = {"tenant_id": tenant_id, "workflow_id": workflow_id, "run_id": run_id}
    if run and (run_id is None or run.matches_ids(ids)):
        run.score(name, value, comment)
    elif run_id is None:
        record_missing_run()
    elif worker := get_active_worker_or_warn():
        tenant_id = tenant_id or (run.explicit_tenant_id if run else None)
        workflow_id = workflow_id or (run.workflow_id if run else "")
        send_score(
            worker,
            {"tenant_id": tenant_id, "workflow_id": workflow_id, "run_id": run_id},
            name,
            value,
            comment,
        )


def record_missing_run() -> None:
    """Count a `no_run` drop, under the latest workflow of this context or else of this process."""
    if worker := get_active_worker_or_warn():
        closed_scope = context.scope_variable.get()
        closed_run: Run | None = closed_scope.run if closed_scope else None
        workflow = (
            (closed_run.explicit_tenant_id, closed_run.workflow_id) if closed_run else runtime.last_workflow
        )
        if workflow:
            worker.drop_counter.record_drop(*workflow, "no_run")
        else:
            drop_counter.record_local_drop("no_run")
