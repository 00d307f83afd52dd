"""A job that the agent retries under its own run_id."""

import aether
from support.guarded_runs import call_ignoring_stop


def test_each_attempt_has_its_own_limits_and_incident(workflow, workflow_url, refund, effects):
    workflow.put_policy(limits=[{"action": "refund", "max_calls": 1}])
    for amounts in ([1, 2], [3], [4, 5, 6]):
        with aether.run("support", workflow.tenant, run_id="job"):
            for amount in amounts:
                call_ignoring_stop(refund, amount)
    aether.flush()
    workflow.api.run_jobs()
    assert effects == [1, 3, 4]
    attempts = workflow.api.get(f"{workflow_url}/runs/job")["attempts"]
    assert [attempt["guardrail_verdict"] for attempt in attempts] == ["block", "pass", "block"]
    stopped_calls = {item["attempt_id"]: item["stopped_calls"] for item in workflow.list_incidents()}
    assert stopped_calls == {attempts[0]["attempt_id"]: 1, "job": 2}
