"""Job health, and recovery from database outages."""

import psycopg

from support.runs import make_run


def terminate_connections(api, cluster):
    api.get("/me")
    name = psycopg.conninfo.conninfo_to_dict(api.database_url)["dbname"]
    with psycopg.connect(cluster, autocommit=True) as db:
        db.execute("select pg_terminate_backend(pid, 10000) from pg_stat_activity where datname = %s", [name])


def test_health_reports_stale_and_failing_jobs(create_api):
    api = create_api()
    assert api.get("/health")["status"] == "degraded"
    api.post("/jobs/run")
    assert api.get("/health")["status"] == "ok"
    api.execute_sql("insert into aether.jobs (name, run_interval) values ('missing', '1 hour')")
    assert api.post("/jobs/run") == {"remaining": 0}
    assert api.get("/health")["jobs"]["failing"] == ["missing"]


def test_job_timeout_is_reported_and_blocks_no_other_job(create_api):
    api = create_api()
    api.execute_sql(
        "create function aether.slow() returns integer language sql as 'select 0 from pg_sleep(600)'"
    )
    api.execute_sql(
        "insert into aether.jobs (name, run_interval, last_run_at) values ('slow', '1 hour', '1999-01-01Z')"
    )
    with psycopg.connect(api.database_url, options="-c statement_timeout=2s") as db:
        db.execute("select public.aether_call('work', '{}')")
    assert api.post("/jobs/run") == {"remaining": 0}
    assert api.get("/health")["jobs"]["failing"] == ["slow"]


def test_suspended_instance_reconnects_before_its_first_request(create_api, cluster):
    api = create_api()
    terminate_connections(api, cluster)
    api.db._last_used -= 300
    assert api.get("/me")["role"] == "admin"


def test_database_outage_returns_503_with_retry_after_and_then_recovers(create_api, cluster, tenant):
    api = create_api()
    terminate_connections(api, cluster)
    response = api.admin.post("/api/ingest", json={"runs": [make_run(tenant)]})
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert response.json()["code"] == "unavailable"
    assert api.post("/api/ingest", {"runs": [make_run(tenant)]})["accepted"] == 1


def test_health_reports_a_database_outage(create_api, cluster):
    api = create_api()
    terminate_connections(api, cluster)
    response = api.admin.get("/health")
    assert (response.status_code, response.json()["status"], response.json()["code"]) == (
        503,
        "down",
        "unavailable",
    )


def get_problem_codes(api):
    health = api.get("/health")
    assert health["status"] == ("degraded" if health["problems"] else "ok")
    return [problem["code"] for problem in health["problems"]]


def alter_database(api, cluster, setting):
    name = psycopg.conninfo.conninfo_to_dict(api.database_url)["dbname"]
    with psycopg.connect(cluster, autocommit=True) as db:
        db.execute(f"alter database {name} set {setting}")
    api.db._close_idle_connections()


def test_health_reports_a_read_only_database_as_down(create_api, cluster):
    api = create_api()
    api.run_jobs()
    alter_database(api, cluster, "default_transaction_read_only = on")
    for path in ("/health", "/me"):
        response = api.admin.get(path)
        assert response.status_code == 503
        assert "the database is read-only" in response.json()["detail"]


def test_health_reports_a_disk_that_has_no_room_for_the_probe(create_api, cluster):
    api = create_api()
    api.run_jobs()
    alter_database(api, cluster, "temp_file_limit = '512kB'")
    assert get_problem_codes(api) == ["disk_full"]
    alter_database(api, cluster, "temp_file_limit = '2MB'")
    assert get_problem_codes(api) == []


def test_health_reports_a_write_that_failed_on_a_full_disk_until_it_succeeds(create_api, tenant):
    api, batch = create_api(), {"runs": [make_run(tenant)]}
    api.run_jobs()
    api.execute_sql("""
        create function aether.fail() returns trigger language plpgsql as 'begin raise disk_full; end';
        create trigger fail before insert on aether.runs execute function aether.fail()
    """)
    assert "disk is full" in api.admin.post("/api/ingest", json=batch).json()["detail"]
    assert get_problem_codes(api) == ["disk_full"]
    api.execute_sql("drop trigger fail on aether.runs")
    api.post("/api/ingest", batch)
    assert get_problem_codes(api) == []


def test_health_reports_each_stalled_queue_while_the_sql_jobs_are_fresh(create_api, tenant, workflow_url):
    api = create_api()
    api.run_jobs()
    api.post("/webhooks", {"tenant_id": tenant, "url": f"{api.url}/nowhere"})
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_actions": ["pay"]})
    api.post(f"{workflow_url}/guardrails/check", {"calls": [{"action": "pay"}], "run_id": "r"})
    api.post("/api/ingest", {"runs": [make_run(tenant)]})
    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "parentSpanId": "ef" * 8, "name": "lookup"}
    span |= {"startTimeUnixNano": 10**18, "endTimeUnixNano": 10**18 + 1}
    span["attributes"] = [{"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}}]
    api.post("/v1/traces", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    assert get_problem_codes(api) == []
    api.execute_sql("""
        update aether.assessment_queue set enqueued_at = now() - interval '4 minutes';
        update aether.deliveries set next_attempt_at = now() - interval '4 minutes';
        update aether.traces set due_at = now() - interval '4 minutes'
    """)
    assert get_problem_codes(api) == ["assessment_stalled", "webhooks_stalled", "traces_stalled"]
    api.run_jobs()
    assert get_problem_codes(api) == []
