"""Varied normal runs, then one that drifts and violates the policy."""

from aether_ingest.simulation import POLICY, generate_drift_runs
from aether_stack.demo.workflow import DemoWorkflow


def simulate_traffic(workflow: DemoWorkflow) -> None:
    workflow.set_policy(POLICY)
    workflow.record_runs(*generate_drift_runs(workflow.end_time))
