"""The guardrail check that an agent makes before it calls a tool."""

import asyncio
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request

from aether.wire.check import Check, CheckResult
from aether_ingest.api.admission import admit_request
from aether_ingest.api.auth import Agent
from aether_ingest.api.dependencies import GUARDRAILS_PATH, PathId
from aether_ingest.api.responses import JsonResponse, create_router
from aether_ingest.database import Database, Operation
from aether_ingest.ingestion.checks import reduce_check
from aether_ingest.jobs import webhooks
from aether_ingest.operations import WorkflowKey

router = create_router("guardrails")

WEBHOOK_WAIT_SECONDS = 2
CHECK_TIMEOUT_SECONDS = 4  # The SDK waits 5 seconds for a check.
# A larger check is reduced in a thread, so that it does not block the event loop.
MAX_INLINE_BODY_BYTES = 2_000


class _CheckRow(CheckResult):
    requested: bool = False
    """This check created an approval request."""


CHECK_CALLS = Operation[Mapping[str, object], _CheckRow]("check", CHECK_TIMEOUT_SECONDS)
"""The arguments are the workflow's key and the result of `reduce_check`."""


async def _deliver_approval_requests(db: Database, workflow: WorkflowKey) -> None:
    # The wait is bounded: a webhook that hangs must not make the agent's check time out.
    executor = ThreadPoolExecutor(1)
    delivery = executor.submit(webhooks.process_batch, db, **workflow)
    executor.shutdown(wait=False)
    await asyncio.wait([asyncio.wrap_future(delivery)], timeout=WEBHOOK_WAIT_SECONDS)


@router.post(GUARDRAILS_PATH + "/check")
async def check_calls(
    _: Agent, tenant_id: PathId, workflow_id: PathId, check: Check, request: Request
) -> JsonResponse[CheckResult]:
    """Evaluate calls before they are made. Allowed calls count toward limits and consume approvals."""
    # Not the dependencies Db and Workflow: FastAPI takes a tenth of this request's CPU time to resolve them.
    db: Database = request.app.state.db
    workflow: WorkflowKey = {"tenant_id": tenant_id, "workflow_id": workflow_id}
    async with admit_request(request.app.state.limiters.checks):
        if len(await request.body()) <= MAX_INLINE_BODY_BYTES:
            arguments = reduce_check(check)
        else:
            arguments = await db.run_in_reserved_thread(lambda: reduce_check(check))
        row = await db.execute_async(CHECK_CALLS, {**workflow, **arguments})
    if row.requested:
        await _deliver_approval_requests(db, workflow)
    row.check_id = secrets.token_hex(12)
    # `policy_version` is absent when the workflow has no policy, and null when it has only an inline one.
    omitted_fields = {"requested"} | ({"policy_version", "needs_sources"} - row.model_fields_set)
    return JsonResponse(row.model_dump(mode="json", exclude=omitted_fields))
