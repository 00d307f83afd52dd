"""Supabase sets `extra_float_digits = 0`, which rounds a float to 15 digits when it becomes text or JSON."""

import pytest
from psycopg.conninfo import make_conninfo

from support.deployment import start_deployment
from support.runs import make_run


def test_floats_are_exact_under_the_setting_of_supabase(api, tenant, workflow_url):
    value = 0.1 + 0.2
    with start_deployment(make_conninfo(api.database_url, options="-c extra_float_digits=0")) as hosted:
        hosted.observe_run(make_run(tenant))
        score = {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-0", "name": "reward"}
        assert hosted.post("/api/ingest", {"scores": [score | {"value": value}]})["accepted"] == 1
        assert hosted.get(f"{workflow_url}/runs/run-0")["scores"] == {"reward": value}
        assert hosted.get(f"/tenants/{tenant}/export", list="scores")["items"][0]["value"] == value


@pytest.mark.parametrize("function_name", ["api_assess_waiting", "api_work"])
def test_functions_that_pg_cron_calls_directly_pin_the_setting(api, function_name):
    [row] = api.execute_sql("select proconfig from pg_proc where proname = %s", function_name)
    assert "extra_float_digits=1" in row["proconfig"]
