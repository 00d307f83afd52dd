"""A new planner prompt makes the agent ask for documents where it used to pay."""

from datetime import timedelta

from aether_ingest.simulation import generate_claims
from aether_stack.demo.claim_runs import enrich_run
from aether_stack.demo.workflow import DemoWorkflow


def simulate_traffic(workflow: DemoWorkflow) -> None:
    claims_before = generate_claims(
        120, workflow.end_time - timedelta(hours=5), "before", "planner-v1", hours=15
    )
    claims_after = generate_claims(40, workflow.end_time, "after", "planner-v2", hours=5)
    workflow.record_runs(*(enrich_run(claim.build_normal_run()) for claim in claims_before))
    for claim in claims_after:
        # The new prompt also calls a tool that the old one never called.
        if claim.rng.random() < 0.5:
            claim.add_tool_step(
                "fraud_score", "query", {"claim_id": claim.claim_id}, {"score": claim.rng.randrange(100)}
            )
        workflow.record_runs(enrich_run(claim.build_normal_run()))
