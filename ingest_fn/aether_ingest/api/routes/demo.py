"""Simulated traffic, for evaluating a deployment."""

import zlib
from datetime import UTC, datetime

from aether.wire.fields import Id
from aether.wire.guardrails import PolicyDocument
from aether.wire.policy import StrictModel
from aether.wire.system import SeedResult
from aether_ingest.api.auth import Operator
from aether_ingest.api.dependencies import Db
from aether_ingest.api.responses import create_router
from aether_ingest.database import Operation
from aether_ingest.ingestion import pipeline
from aether_ingest.operations import AWAIT_ASSESSMENTS, ActorArgument, RunKey, WorkflowKey
from aether_ingest.simulation import POLICY, generate_drift_runs

router = create_router("demo")


class SeedTarget(StrictModel):
    tenant_id: Id
    workflow_id: Id
    environment: Id = "default"


class _DemoArguments(WorkflowKey, ActorArgument):
    policy: PolicyDocument
    first_run_id: str


BEGIN_DEMO = Operation[_DemoArguments, datetime | None]("begin_demo")
"""Stores the policy, and returns the start time of the run `first_run_id` if that is already stored."""


@router.post("/demo/seed", response_model_exclude_unset=True)
def seed_demo(caller: Operator, db: Db, target: SeedTarget) -> SeedResult:
    """Store a policy, normal runs, and a drifted run that violates the policy. Idempotent.

    409 if the workflow contains real runs or a real policy.
    """
    caller.authorize_tenant(target.tenant_id)
    workflow: WorkflowKey = {"tenant_id": target.tenant_id, "workflow_id": target.workflow_id}
    id_prefix = f"simulated-{zlib.crc32(target.environment.encode()):08x}"  # distinct for each environment
    now = datetime.now(UTC)
    templates = generate_drift_runs(now)
    previous_start = db.execute(
        BEGIN_DEMO,
        {
            **workflow,
            "policy": {**POLICY, **workflow},
            "first_run_id": f"{id_prefix}-000",
            "actor": caller.actor,
        },
    )
    if previous_start:  # generate the same timestamps again, so that the runs are duplicates
        templates = generate_drift_runs(now - (templates[0]["started_at"] - previous_start))
    runs = [
        template | target.model_dump() | {"run_id": f"{id_prefix}-{index:03d}"}
        for index, template in enumerate(templates)
    ]
    result = pipeline.store_records(db, caller, runs)
    last_run: RunKey = {**workflow, "run_id": runs[-1]["run_id"]}
    while (assessments := db.execute(AWAIT_ASSESSMENTS, {"runs": [last_run]})) is None:
        pass
    return SeedResult(
        accepted=result.accepted,
        duplicates=result.duplicates,
        rejected=result.rejected,
        drifted_run=assessments[0],
    )
