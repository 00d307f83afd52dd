"""`doctor --smoke`: send runs through a live deployment with the SDK."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from uuid import uuid4

import aether
from aether.client import ApiError, Client
from aether.typed_client import DeploymentApi, WorkflowApi
from aether.wire.access import Role
from aether.wire.assessment import Verdict
from aether_stack.cli.diagnostics.check_result import CheckResult
from aether_stack.cli.diagnostics.deployment_checks import INGEST_ROLES

WORKFLOW_ID = "aether-smoke"
ASSESSMENT_TIMEOUT_SECONDS = 75.0  # the slowest job schedule is once a minute
_READ_LOG_FIX = "read the function's log"


def run_smoke_test(tenant_id: str, role: Role) -> Iterator[CheckResult]:
    if role not in INGEST_ROLES:
        yield CheckResult("fail", "smoke", f"a {role} key cannot send runs", "use an agent or admin key")
        return
    try:
        with Client() as client:
            yield _check_synchronous_assessment(tenant_id)
            yield _check_guardrail(DeploymentApi(client), tenant_id)
            workflow = WorkflowApi(client, tenant_id, WORKFLOW_ID)
            yield from _check_background_delivery(workflow, can_read_runs=role != "agent")
    except ApiError as error:
        yield CheckResult("fail", "smoke", str(error), _READ_LOG_FIX)


def _check_synchronous_assessment(tenant_id: str) -> CheckResult:
    with aether.run(WORKFLOW_ID, tenant_id, simulated=True):
        aether.log_step("ping", "system")
        assessment = aether.finish()
    if not assessment.assessed:
        return CheckResult("fail", "verdict", f"a run was not assessed: {assessment.reason}", _READ_LOG_FIX)
    detail = f"a run was stored and assessed: {assessment.dashboard_url or assessment.run_id}"
    return CheckResult("ok", "verdict", detail)


def _check_guardrail(api: DeploymentApi, tenant_id: str) -> CheckResult:
    """Use a dry run, so that the violation triggers no notification."""
    run = {
        "tenant_id": tenant_id,
        "workflow_id": WORKFLOW_ID,
        "run_id": uuid4().hex,
        "started_at": datetime.now(UTC),
        "steps": [{"name": "act", "selected_action": "forbidden"}],
        "guardrail_policy": {"mode": "block", "blocked_actions": ["forbidden"]},
    }
    guardrail_result = api.observe_run(run, dry_run=True).guardrail_result
    verdict = guardrail_result.verdict if guardrail_result else None
    detail = f"a blocked action got the verdict {verdict}"
    if verdict != Verdict.BLOCK:
        return CheckResult("fail", "guardrail", detail, "migrate the database")
    return CheckResult("ok", "guardrail", detail)


def _check_background_delivery(workflow: WorkflowApi, can_read_runs: bool) -> Iterator[CheckResult]:
    losses_before = aether.losses()
    with aether.run(WORKFLOW_ID, workflow.tenant_id, simulated=True) as run:
        aether.log_step("ping", "system")
    if aether.flush() or aether.losses() != losses_before:
        yield CheckResult("fail", "delivery", "a run was not delivered from the spool", _READ_LOG_FIX)
        return
    yield CheckResult("ok", "delivery", "a run went through the spool")
    if can_read_runs:
        yield _check_background_assessment(workflow, run.run_id)
    else:
        yield CheckResult(
            "warn", "assessment", "not checked: an agent key cannot read runs", "use an admin key"
        )


def _check_background_assessment(workflow: WorkflowApi, run_id: str) -> CheckResult:
    start_time = time.monotonic()
    while not workflow.get_run(run_id).assessment.assessed:
        if time.monotonic() - start_time > ASSESSMENT_TIMEOUT_SECONDS:
            fix = "enable pg_cron, or schedule /jobs/run"
            return CheckResult("fail", "assessment", "no job assessed that run", fix)
        time.sleep(0.25)
    return CheckResult("ok", "assessment", f"a job assessed it after {time.monotonic() - start_time:.0f} s")
