import json

import pytest

from aether.client import workflow_path
from aether_ingest.operations import ASSESS_QUEUED_RUNS
from support.runs import make_run, make_tool_step


def test_observe_returns_the_assessment_and_a_dashboard_url(api, tenant):
    first, second = api.observe_run(make_run(tenant, 0)), api.observe_run(make_run(tenant, 1))
    assert (first["baseline_run_count"], second["baseline_run_count"]) == (0, 1)
    assert (
        second["dashboard_url"]
        == f"https://aether.example/?tenant_id={tenant}&workflow_id=support&run_id=run-1"
    )
    assert api.observe_run(make_run(tenant, 0)) == first


def test_different_body_with_a_stored_id_is_a_conflict(api, tenant):
    api.observe_run(make_run(tenant))
    response = api.admin.post("/observe", json=make_run(tenant, status="failed"))
    assert response.status_code == 409
    assert "run-0" in response.json()["detail"]


def test_dry_run_stores_nothing_and_may_reuse_a_stored_id(api, tenant, workflow_url):
    assert api.observe_run(make_run(tenant), dry_run=True)["assessed"]
    assert api.get("/workflows", tenant_id=tenant)["items"] == []
    api.observe_run(make_run(tenant))
    assessment = api.observe_run(make_run(tenant, status="failed"), dry_run=True)
    assert (assessment["run_id"], assessment["baseline_run_count"]) == ("run-0", 0)
    assert [item["status"] for item in api.get(f"{workflow_url}/history")["items"]] == ["success"]


def test_observe_waits_for_a_short_queue(api, tenant):
    api.post("/api/ingest", {"runs": [make_run(tenant, index) for index in range(10)]})
    assessment = api.observe_run(make_run(tenant, 10))
    assert (assessment["baseline_run_count"], assessment["lag"]) == (10, 0)


def test_observe_skips_a_long_queue_and_reports_the_lag(api, tenant):
    api.post("/api/ingest", {"runs": [make_run(tenant, index) for index in range(80)]})
    assessment = api.observe_run(make_run(tenant, 80))
    assert (assessment["assessed"], assessment["baseline_run_count"], assessment["lag"]) == (True, 0, 80)
    api.run_jobs()
    assert api.get("/workflows", tenant_id=tenant)["items"][0]["runs"] == 81


def test_paths_accept_ids_with_slashes_percent_signs_and_non_ascii_characters(api):
    tenant_id, workflow_id, run_id = "a/b 50%", "請求/%2F?", "r/1 #é"
    api.observe_run(make_run(tenant_id, workflow_id=workflow_id, run_id=run_id))
    viewer = api.create_role_client("viewer", tenant_id)
    path = workflow_path(tenant_id, workflow_id)
    assert viewer.get(f"{path}/history").json()["items"][0]["run_id"] == run_id
    assert viewer.get(f"{path}/runs/r%2F1%20%23%C3%A9").json()["run"]["run_id"] == run_id


def test_failed_assessment_blocks_no_other_run_and_can_be_retried(create_api, tenant, workflow_url):
    api = create_api()
    api.execute_sql(
        """alter table aether.assessments
        add constraint injected_failure check (run_id <> 'run-3' or error is not null)"""
    )
    api.post("/api/ingest", {"runs": [make_run(tenant, index) for index in range(7)]})
    api.run_jobs()
    assert [
        item["run_id"] for item in api.get(f"{workflow_url}/history")["items"] if not item["assessed"]
    ] == ["run-3"]
    assert "injected_failure" in api.get(f"{workflow_url}/runs/run-3")["assessment"]["reason"]
    assert api.get(f"{workflow_url}/runs/run-6")["assessment"]["baseline_run_count"] == 5

    api.execute_sql("alter table aether.assessments drop constraint injected_failure")
    api.post("/jobs/run", retry_set_aside=True)
    assert api.get(f"{workflow_url}/runs/run-3")["assessment"]["assessed"]


def test_busy_workflow_does_not_starve_another(create_api, tenant):
    api = create_api()
    api.post("/api/ingest", {"runs": [make_run(tenant, index, workflow_id="busy") for index in range(500)]})
    api.post("/api/ingest", {"runs": [make_run(tenant)]})
    for _ in range(2):
        api.db.execute(ASSESS_QUEUED_RUNS, {})
    assert api.get("/health")["jobs"]["waiting_runs"] == 300
    assert api.get(f"/workflows/{tenant}/support/runs/run-0")["assessment"]["assessed"]


@pytest.mark.parametrize("depth", [94, 101, 199, 250])
def test_deeply_nested_run_is_either_readable_or_rejected_with_the_cause(api, tenant, workflow_url, depth):
    payload = json.loads('{"a":' * depth + '"password: hunter2-hunter2"' + "}" * depth)
    run = make_run(tenant, input_payload=payload, steps=[make_tool_step("t", x=payload)])
    response = api.admin.post("/observe", json=run)
    if depth <= 100:
        assert api.get(f"{workflow_url}/runs/run-0")["assessment"]["assessed"]
        assert api.get(f"/tenants/{tenant}/export")["items"]
    else:
        assert response.status_code == 422
        assert "nested" in response.json()["detail"]
        assert "nested" in api.admin.post("/keys", json=payload).json()["detail"]


def test_batch_timeout_does_not_block_other_workflows(create_api, tenant, workflow_url):
    api = create_api()
    api.post("/api/ingest", {"runs": [make_run(tenant, workflow_id="slow", run_id="slow")]})
    api.post("/api/ingest", {"runs": [make_run(tenant)]})
    api.execute_sql(
        """
        create function cancel() returns trigger language plpgsql as 'begin raise query_canceled; end';
        create trigger cancel before insert on aether.assessments for each row
        when (new.run_id = 'slow') execute function cancel()
        """
    )
    assert [api.db.execute(ASSESS_QUEUED_RUNS, {}) for _ in range(2)] == [2, 1]
    assert api.get(f"{workflow_url}/runs/run-0")["assessment"]["assessed"]
