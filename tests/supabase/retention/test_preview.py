"""The preview of a retention period agrees with what the job deletes."""

from datetime import UTC, datetime, timedelta

from support.runs import make_run


def test_preview_counts_the_runs_that_the_job_deletes(api, tenant, workflow_url):
    now, path = datetime.now(UTC), f"/tenants/{tenant}/retention"
    start_times = [now - timedelta(days=days) for days in (50, 40, 5)]
    api.ingest_runs([make_run(tenant, i, started_at=time.isoformat()) for i, time in enumerate(start_times)])
    harmless = api.get(f"{path}/preview", days=60)
    delay = datetime.fromisoformat(harmless["first_deletion_at"]) - start_times[0] - timedelta(days=60)
    assert harmless["run_count"] == 0 and timedelta(0) < delay <= timedelta(hours=1)
    assert (api.get(f"{path}/preview", days=30)["run_count"], api.get(path)["days"]) == (2, None)
    api.put(path, {"days": 30})
    while api.execute_sql("select aether.apply_retention() as remaining")[0]["remaining"]:
        pass
    assert [run["run_id"] for run in api.get(f"{workflow_url}/history")["items"]] == ["run-2"]
