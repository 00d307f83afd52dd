"""A job that the SDK records more than once under one run_id."""

import time

import pytest

import aether
from support.guardrails import GuardedWorkflow

pytestmark = pytest.mark.usefixtures("configured")


def list_attempts(api, workflow_url):
    assert aether.flush(60) == 0
    api.run_jobs()
    attempts = api.get(f"{workflow_url}/runs/job")["attempts"]
    return [api.get(f"{workflow_url}/runs/{attempt['attempt_id']}") for attempt in attempts]


def test_scores_and_comments_stay_with_their_attempt(api, tenant, workflow_url):
    runs = []
    for index in range(2):
        with aether.run("support", tenant, run_id="job") as run:
            aether.score("quality", index, f"attempt {index}")
        runs.append(run)
    runs[0].score("review", "slow", "late")
    assert [(item["scores"], item["score_comments"]) for item in list_attempts(api, workflow_url)] == [
        ({"quality": 0, "review": "slow"}, {"quality": "attempt 0", "review": "late"}),
        ({"quality": 1}, {"quality": "attempt 1"}),
    ]


def test_checks_stay_with_a_run_whose_start_time_changes(api, tenant, workflow_url):
    workflow = GuardedWorkflow(api, tenant)
    workflow.put_policy(require_approval_actions=["refund"], blocked_actions=["delete"])
    for attempt_count in (1, 2):
        with aether.run("support", tenant, run_id="job") as run:
            for _ in range(2):
                with pytest.raises(aether.WorkflowGuardrailStop):
                    aether.check("delete")
                run.set(started_at=time.time())
        attempts = list_attempts(api, workflow_url)
        assert len(attempts) == attempt_count
        assert {(item["attempt_id"], item["stopped_calls"]) for item in workflow.list_incidents()} == {
            (attempt["attempt_id"], 2) for attempt in attempts
        }


def test_imported_incident_counts_its_stopped_calls(api, create_api, tenant):
    source, target = GuardedWorkflow(api, tenant), GuardedWorkflow(create_api(), tenant)
    for workflow in (source, target):
        workflow.put_policy(blocked_actions=["delete"])
    with aether.run("support", tenant):
        for _ in range(2):
            with pytest.raises(aether.WorkflowGuardrailStop):
                aether.tool(name="delete")(lambda: None)()
    assert aether.flush(60) == 0
    api.run_jobs()
    target.api.ingest_runs(api.get(f"/tenants/{tenant}/export", list="runs")["items"])
    for workflow in (source, target):
        (incident,) = workflow.list_incidents()
        assert (incident["stopped"], incident["stopped_calls"]) == (True, 2)
