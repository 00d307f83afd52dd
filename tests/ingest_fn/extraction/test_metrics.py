from datetime import timedelta

import pytest

from support.runs import START, make_run


def make_timestamps(elapsed_ms):
    finished_at = START + timedelta(milliseconds=elapsed_ms)
    return {"started_at": START.isoformat(), "finished_at": finished_at.isoformat()}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (make_timestamps(12.5), 12.5),
        (make_timestamps(0), 0),
        (make_timestamps(12.5) | {"latency_ms": 7}, 7),
        ({"latency_ms": 7, "measure_status": {"latency": "unavailable"}}, None),
        ({}, None),
    ],
    ids=["measured", "zero", "reported", "unavailable", "missing"],
)
def test_api_and_sql_view_have_the_same_step_latency(api, tenant, workflow_url, fields, expected):
    api.ingest_runs([make_run(tenant, steps=[{"name": "plan"} | fields])])
    assert api.get(f"{workflow_url}/runs/run-0")["measures"]["step_latencies_ms"] == [expected]
    [step] = api.execute_sql("select latency_ms from public.aether_steps where tenant_id = %s", tenant)
    assert step["latency_ms"] == expected
