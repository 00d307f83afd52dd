"""Send a simulated claims agent's runs, and print the assessment of the one that drifts.

    python examples/simulate_runs.py

The last run has an inline policy, so an `agent` key is sufficient. Each invocation uses a new environment,
and therefore a new baseline.
"""

from datetime import UTC, datetime

import aether
from aether_ingest.simulation import POLICY, generate_drift_runs

now = datetime.now(UTC)
*normal_runs, drifted_run = generate_drift_runs(now)


def record_run(run, **fields):
    steps = run.pop("steps")
    aether.init("simulated-claims", "acme", environment=f"trial-{now:%Y%m%d-%H%M%S}", **run, **fields)
    for step in steps:
        aether.log_step(**step)
    result = aether.finish()
    if not result.assessed:
        raise SystemExit(f"The run was not assessed: {result.reason}")
    return result


flagged_count = sum(record_run(run).severity in ("medium", "high", "critical") for run in normal_runs)
print(f"{len(normal_runs)} normal runs, {flagged_count} flagged")

result = record_run(drifted_run, guardrail_policy=POLICY)
print(f"The drifted run: severity {result.severity.value}, verdict {result.guardrail_result.verdict.value}")
for finding in (*result.signals, *result.guardrail_result.violations):
    print(f"  {finding.kind}: {finding.summary}")
