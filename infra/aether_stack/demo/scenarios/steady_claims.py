"""A healthy workflow: every run differs, but the distribution is stable."""

from aether_ingest.simulation import generate_claims
from aether_stack.demo.claim_runs import enrich_run
from aether_stack.demo.workflow import DemoWorkflow

OUTCOME_BY_TYPE = {"auto": "pay_claim", "home": "request_documents", "travel": "decline_claim"}


def simulate_traffic(workflow: DemoWorkflow) -> None:
    for claim in generate_claims(100, workflow.end_time, "steady", hours=14 * 24):
        claim.route["claim_type"] = list(OUTCOME_BY_TYPE)[claim.sample_index([5, 3, 2])]
        outcome = claim.add_decision_steps(OUTCOME_BY_TYPE[claim.route["claim_type"]])
        claim.steps[-1]["model"] = "gpt-4o"  # a second model, for the cost-by-model chart
        claim.add_tool_step(outcome, "side_effect", {"claim_id": claim.claim_id}, {"done": True})
        workflow.record_runs(enrich_run(claim.build_run(outcome)))
