from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.rows import reduce_run
from aether_stack.cli import main
from support.deployment import wait_until
from support.guardrails import GuardedWorkflow
from support.runs import make_run, make_tool_step
from support.spans import format_trace_id, make_export_request, make_span, to_otlp_json
from support.stored_rows import find_tables_containing
from support.traffic import TrafficGenerator, list_shift_alerts, subscribe_webhook

DELETED_MESSAGE = "run_id: this was deleted, or is older than the tenant's retention"
DELETED_ERROR = {"detail": DELETED_MESSAGE, "code": "record_deleted"}


def make_recent_run(tenant, index, **fields):
    started_at = datetime.now(UTC) - timedelta(minutes=100 - index)
    return make_run(tenant, index, started_at=started_at.isoformat(), finished_at=None, **fields)


def make_batch_for_run(tenant, run):
    reference = {"tenant_id": tenant, "workflow_id": "support", "run_id": run["run_id"]}
    decision = {
        "decision_id": f"d-{run['run_id']}",
        "timestamp": run["started_at"],
        "chosen": {"action": "keep"},
    }
    score = {"name": "tone", "value": "curt", "scored_at": run["started_at"]}
    return {"runs": [run], "scores": [reference | score], "decisions": [reference | decision]}


@pytest.fixture
def populated_api(create_api, tenant, workflow_url):
    """Twelve normal runs, then a run of user `marker` that causes an alert, an incident and a delivery."""
    api = create_api()
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", "blocked_actions": ["leak"]})
    api.post("/webhooks", {"tenant_id": tenant, "url": f"{api.url}/nowhere"})
    api.ingest_runs([make_recent_run(tenant, index, user_id="other") for index in range(12)])
    steps = [
        {"name": "plan", "model": "marker-model", "input_tokens": 5},
        make_tool_step("leak", to="marker"),
    ]
    run = make_recent_run(
        tenant, 12, run_id="marker-run", user_id="marker", steps=steps, input_payload="marker words"
    )
    api.batch = make_batch_for_run(tenant, run)
    assert api.post("/api/ingest", api.batch, assess=True)["accepted"] == 3
    expected = {"runs", "facts", "alerts", "incidents", "deliveries", "daily_usage", "scores", "decisions"}
    assert find_tables_containing(api, "marker") >= expected
    return api


def assert_retry_is_rejected(api):
    response = api.post("/api/ingest", api.batch)
    assert [rejection["reason"] for rejection in response["rejected"]] == [DELETED_MESSAGE] * 3


def run_second_deletion_pass(api):
    api.execute_sql("update aether.deletions set due_at = now()")
    api.run_jobs()


def test_deleted_run_leaves_only_its_id_in_the_audit_log(populated_api, workflow_url):
    assert populated_api.admin.delete(f"{workflow_url}/runs/marker-run").json() == {
        "deleted": 1,
        "remaining": 0,
    }
    assert_retry_is_rejected(populated_api)
    assert find_tables_containing(populated_api, "marker") == {"audit_log", "deletions"}
    run_second_deletion_pass(populated_api)
    assert find_tables_containing(populated_api, "marker") == {"audit_log"}
    [workflow] = populated_api.get("/workflows")["items"]
    assert (workflow["runs"], workflow["flagged_runs"], workflow["violating_runs"]) == (12, 0, 0)


def test_deleted_user_leaves_no_rows_and_can_send_new_runs(populated_api, tenant, workflow_url):
    assert populated_api.admin.delete(f"/tenants/{tenant}/users/marker").json() == {
        "deleted": 1,
        "remaining": 0,
    }
    assert_retry_is_rejected(populated_api)
    spooled, other = (
        make_recent_run(tenant, 13, user_id="marker"),
        make_recent_run(tenant, 14, user_id="other"),
    )
    response = populated_api.post("/api/ingest", {"runs": [spooled, other]})
    assert (response["accepted"], [rejection["id"] for rejection in response["rejected"]]) == (1, ["run-13"])
    run_second_deletion_pass(populated_api)
    assert find_tables_containing(populated_api, "marker") == set()
    assert populated_api.observe_run(make_recent_run(tenant, 101, user_id="marker"))["assessed"]


def test_late_run_of_a_deleted_user_deletes_its_dependent_records(populated_api, tenant, workflow_url):
    early, late = (
        make_batch_for_run(tenant, make_recent_run(tenant, index, run_id=f"late-{index}", user_id="ada"))
        for index in (1, 2)
    )
    populated_api.post("/api/ingest", early | {"runs": []})
    populated_api.admin.delete(f"/tenants/{tenant}/users/ada")
    run_with_existing_id = make_recent_run(tenant, 3, user_id="ada")
    response = populated_api.post(
        "/api/ingest", late | {"runs": [*early["runs"], *late["runs"], run_with_existing_id]}
    )
    assert [rejection["reason"] for rejection in response["rejected"]] == [DELETED_MESSAGE] * 5
    assert find_tables_containing(populated_api, "late-") == set()
    assert populated_api.get(f"{workflow_url}/runs/run-3")["run"]["user_id"] == "other"


def test_late_run_of_a_deleted_user_deletes_its_dependent_records_through_observe(populated_api, tenant):
    late = make_batch_for_run(tenant, make_recent_run(tenant, 1, run_id="late-1", user_id="ada"))
    populated_api.post("/api/ingest", late | {"runs": []})
    populated_api.admin.delete(f"/tenants/{tenant}/users/ada")
    assert populated_api.admin.post("/observe?dry_run=true", json=late["runs"][0]).status_code == 422
    assert find_tables_containing(populated_api, "late-") >= {"decisions", "scores"}
    response = populated_api.admin.post("/observe", json=late["runs"][0])
    assert (response.status_code, response.json()) == (422, DELETED_ERROR)
    assert find_tables_containing(populated_api, "late-") == set()


def test_decision_of_a_deleted_run_is_not_linked_to_another_run_with_its_id(api, tenant, workflow_url):
    decision = {"tenant_id": tenant, "run_id": "run-0", "decision_id": "d", "chosen": {"action": "keep"}}
    api.ingest_runs([make_run(tenant)])
    api.post("/decisions", decision)
    api.admin.delete(f"{workflow_url}/runs/run-0")
    api.ingest_runs([make_run(tenant, workflow_id="billing")])
    response = api.admin.post("/decisions", json=decision)
    assert (response.status_code, response.json()) == (422, DELETED_ERROR)
    api.post("/decisions", decision | {"decision_id": "own", "workflow_id": "billing"})
    assert [item["decision_id"] for item in api.get("/decisions", tenant_id=tenant)["items"]] == ["own"]


def test_expired_batch_is_rejected_in_few_calls_regardless_of_the_message(create_api, tenant, monkeypatch):
    api, calls = create_api(), []
    api.execute_sql(
        "create or replace function aether.get_tombstone_message() returns text language sql return 'too old'"
    )
    api.put(f"/tenants/{tenant}/retention", {"days": 30})
    send = api.db.send_document
    monkeypatch.setattr(api.db, "send_document", lambda *call: calls.append(call) or send(*call))
    runs = [*(make_run(tenant, index) for index in range(200)), make_recent_run(tenant, 0, run_id="fresh")]
    response = api.post("/api/ingest", {"runs": runs})
    assert (response["accepted"], len(response["rejected"])) == (1, 200)
    assert len(calls) < 10


def test_tenant_deletion_leaves_no_rows_and_keeps_other_tenants(populated_api, tenant):
    populated_api.ingest_runs([make_recent_run("neighbour", index) for index in range(3)])
    agent = populated_api.create_role_client("agent", tenant)
    assert populated_api.admin.delete(f"/tenants/{tenant}?confirm=yes").status_code == 422
    assert populated_api.admin.delete(f"/tenants/{tenant}?confirm={tenant}").json() == {
        "deleted": 13,
        "remaining": 0,
    }
    assert agent.get("/me").status_code == 401
    assert_retry_is_rejected(populated_api)
    assert [(item["tenant_id"], item["runs"]) for item in populated_api.get("/workflows")["items"]] == [
        ("neighbour", 3)
    ]
    for table in populated_api.execute_sql("select aether.list_tables_with_column('workflow')::text as name"):
        assert not populated_api.execute_sql(
            f"select from {table['name']} where workflow not in (select id from aether.workflows)"
        )
    assert [entry["action"] for entry in populated_api.get("/audit", tenant_id=tenant)["items"]] == [
        "tenant.delete"
    ]


def test_jobs_finish_a_deletion_that_exceeds_the_request_deadline(populated_api, tenant, monkeypatch):
    monkeypatch.setattr("aether_ingest.api.routes.retention.DELETION_BUDGET_SECONDS", 0)
    assert populated_api.admin.delete(f"/tenants/{tenant}?confirm={tenant}").json() == {
        "deleted": 0,
        "remaining": 1,
    }
    assert populated_api.get("/workflows")["items"] == []
    populated_api.run_jobs()
    assert find_tables_containing(populated_api, "marker") == set()


def test_second_pass_deletes_an_in_flight_run(populated_api, tenant, workflow_url):
    rows = pipeline.encode_rows([reduce_run(make_recent_run(tenant, 13, input_payload="in flight"))])
    with psycopg.connect(populated_api.database_url) as sender:
        sender.execute("select public.aether_call('store_runs', %s)", [rows.decode()])
        assert populated_api.admin.delete(f"{workflow_url}/runs/run-13").json()["deleted"] == 0
    assert find_tables_containing(populated_api, "in flight") == {"runs", "run_texts"}
    run_second_deletion_pass(populated_api)
    assert find_tables_containing(populated_api, "in flight") == set()


def test_user_deletion_covers_every_workflow_in_both_passes(create_api, tenant):
    api = create_api()
    api.ingest_runs([make_recent_run(tenant, 1, workflow_id=name, user_id="marker") for name in "abc"])
    rows = pipeline.encode_rows([reduce_run(make_recent_run(tenant, 2, workflow_id="a", user_id="marker"))])
    with psycopg.connect(api.database_url) as sender:
        sender.execute("select public.aether_call('store_runs', %s)", [rows.decode()])
        assert api.admin.delete(f"/tenants/{tenant}/users/marker").json()["deleted"] == 3
    assert "runs" in find_tables_containing(api, "marker")
    run_second_deletion_pass(api)
    assert find_tables_containing(api, "marker") == set()


@pytest.mark.parametrize("path_suffix", ["/users/marker", "?confirm={}"])
def test_second_pass_deletes_an_in_flight_run_of_a_new_workflow(create_api, tenant, path_suffix):
    api = create_api()
    runs = [make_recent_run(tenant, 1, workflow_id=name, user_id="marker") for name in ("dropped", "resumed")]
    rows = pipeline.encode_rows([reduce_run(run) for run in runs])
    with psycopg.connect(api.database_url) as sender:
        sender.execute("select public.aether_call('store_runs', %s)", [rows.decode()])
        assert api.admin.delete(f"/tenants/{tenant}{path_suffix.format(tenant)}").json()["deleted"] == 0
    api.ingest_runs([make_recent_run(tenant, 101, workflow_id="resumed")])
    assert "runs" in find_tables_containing(api, "marker")
    run_second_deletion_pass(api)
    assert find_tables_containing(api, "marker") == set()
    kept = {item["workflow_id"]: item["runs"] for item in api.get("/workflows")["items"]}
    assert kept == {"resumed": 1} | ({"dropped": 0} if "users" in path_suffix else {})


def test_runs_with_the_same_id_in_other_workflows_are_kept(populated_api, tenant, workflow_url):
    runs_with_same_ids = [
        make_recent_run(tenant, 1, workflow_id="billing"),
        make_recent_run("neighbour", 1),
        make_recent_run(tenant, 2, workflow_id="b"),
    ]
    populated_api.ingest_runs(runs_with_same_ids[:2])
    populated_api.admin.delete(f"{workflow_url}/runs/run-1")
    populated_api.admin.delete(f"{workflow_url}/runs/run-2")
    run_second_deletion_pass(populated_api)
    response = populated_api.post("/api/ingest", {"runs": runs_with_same_ids})
    assert (response["accepted"], response["duplicates"]) == (1, 2)


@pytest.mark.parametrize("path", ["{w}/runs/" + format_trace_id(1), "/tenants/{tenant}/users/marker"])
def test_resent_spans_do_not_restore_a_deleted_run(create_api, tenant, workflow_url, path):
    api = create_api()

    def export_spans(*spans):
        assert (
            api.create_role_client("agent", tenant)
            .post("/v1/traces", json=to_otlp_json(make_export_request(*spans)))
            .is_success
        )
        api.execute_sql("update aether.traces set due_at = now()")
        api.run_jobs()

    root = make_span(1, attributes={"user.id": "marker"})
    export_spans(root)
    assert api.admin.delete(path.format(w=workflow_url, tenant=tenant)).json()["deleted"] == 1
    export_spans(root, make_span(2, 1, name="marker"))
    run_second_deletion_pass(api)
    assert find_tables_containing(api, "marker") == set()


@pytest.mark.parametrize("path", ["{w}/runs/open", "/tenants/{tenant}/users/ada"])
def test_deleted_open_run_is_still_blocked_and_stores_nothing(create_api, tenant, workflow_url, path):
    api = create_api()
    guarded = GuardedWorkflow(api, tenant)
    guarded.put_policy(require_approval_actions=["refund"], allowed_actions=["refund"])
    api.post("/webhooks", {"tenant_id": tenant, "url": f"{api.url}/nowhere"})
    check_request = {
        "run_id": "open",
        "user_id": "ada",
        "calls": [{"action": "refund", "arguments": {"to": "marker"}}],
    }
    assert api.post(f"{guarded.path}/check", check_request)["pending"]
    guarded.check_action("marker", user_id="ada")
    assert find_tables_containing(api, "marker") == {"approvals", "incidents", "deliveries"}

    api.admin.delete(path.format(w=workflow_url, tenant=tenant))
    assert api.admin.post(f"{guarded.path}/check", json=check_request).json() == DELETED_ERROR
    assert guarded.check_action("marker", user_id="ada")["verdict"] == "block"
    assert find_tables_containing(api, "marker") == set()


def test_shift_delivery_is_kept_without_the_deleted_run_ids(create_api, tenant, workflow_url):
    api = create_api()
    list_queued_events = subscribe_webhook(api, tenant)
    traffic = TrafficGenerator(
        tenant, start=datetime.now(UTC) - timedelta(minutes=110), interval=timedelta(minutes=1)
    )
    api.ingest_runs(
        traffic.generate_runs(80) + traffic.generate_runs(30, refund=0.9, llm={"model": "small-2"})
    )
    [alert] = list_shift_alerts(api, workflow_url)
    for run_id in (alert["onset_run_id"], alert["detected_run_id"]):
        assert "deliveries" in find_tables_containing(api, run_id)
        api.admin.delete(f"{workflow_url}/runs/{run_id}")
        assert not {"deliveries", "alerts"} & find_tables_containing(api, run_id)
    assert list_queued_events() == ["shift"]


def test_deleting_a_run_keeps_a_fact_recorded_again_after_pruning(api, tenant, workflow_url):
    runs = [make_run(tenant, index, steps=[make_tool_step("rare")]) for index in range(2)]
    api.ingest_runs(runs[:1])
    api.execute_sql("delete from aether.facts where workflow = aether.ensure_workflow(%s, 'support')", tenant)
    api.ingest_runs(runs[1:])
    api.admin.delete(f"{workflow_url}/runs/run-0")
    counts = api.execute_sql("select distinct run_count from aether_facts where tenant_id = %s", tenant)
    assert counts == [{"run_count": 1}]


def test_call_aborted_by_a_deadlock_is_retried(populated_api, workflow_url):
    lock_waiters_query = (
        "select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    )
    with ThreadPoolExecutor(1) as pool, psycopg.connect(populated_api.database_url) as other:
        other.execute("select from aether.scores for update")
        deletion_future = pool.submit(populated_api.admin.delete, f"{workflow_url}/runs/marker-run")
        wait_until(lambda: populated_api.execute_sql(lock_waiters_query))
        with suppress(
            psycopg.errors.DeadlockDetected
        ):  # on a slow machine, Postgres may abort this transaction instead
            other.execute("select from aether.baselines for update")
        other.rollback()
        assert deletion_future.result().json() == {"deleted": 1, "remaining": 0}


def test_records_expire_only_after_a_tenant_sets_its_retention(create_api, tenant, workflow_url):
    api = create_api()
    old = [
        make_run(name, index, steps=[make_tool_step("expired_tool")])
        for name in (tenant, "neighbour")
        for index in range(600)
    ]
    api.ingest_runs([*old, make_recent_run(tenant, 99, run_id="fresh")])
    api.post(
        "/api/ingest", make_batch_for_run(tenant, make_run(tenant, run_id="never-stored")) | {"runs": []}
    )
    api.run_jobs()
    assert [item["runs"] for item in api.get("/workflows")["items"]] in ([600, 601], [601, 600])

    assert api.put(f"/tenants/{tenant}/retention", {"days": 30})["days"] == 30
    api.run_jobs()
    assert {item["tenant_id"]: item["runs"] for item in api.get("/workflows")["items"]} == {
        tenant: 1,
        "neighbour": 600,
    }
    assert api.execute_sql("select distinct tenant_id from aether_facts where value = 'expired_tool'") == [
        {"tenant_id": "neighbour"}
    ]
    assert find_tables_containing(api, "never-stored") == set()
    assert api.post("/api/ingest", {"runs": old[:1]})["rejected"][0]["reason"] == DELETED_MESSAGE
    assert api.observe_run(make_recent_run(tenant, 100))["assessed"]
    assert api.put(f"/tenants/{tenant}/retention", {"days": None})["days"] is None


def test_retention_keeps_the_records_of_a_retained_run(create_api, tenant, workflow_url):
    api = create_api()
    kept = make_recent_run(tenant, 0, run_id="kept")
    api.post("/api/ingest", make_batch_for_run(tenant, make_run(tenant, run_id="kept")) | {"runs": [kept]})
    # A new decision without a workflow_id, whose run_id is also that of two expired runs.
    api.ingest_runs([make_run(tenant, workflow_id=name) for name in ("a", "b")])
    decision = {"tenant_id": tenant, "run_id": "run-0", "chosen": {"action": "fresh"}}
    api.post("/api/ingest", {"decisions": [decision]})
    api.put(f"/tenants/{tenant}/retention", {"days": 30})
    api.run_jobs()
    assert api.execute_sql("select run_id from aether.runs") == [{"run_id": "kept"}]
    assert api.execute_sql("select run_id from aether.scores") == [{"run_id": "kept"}]
    assert len(api.get("/decisions")["items"]) == 2


def test_export_round_trips_through_another_deployment(create_api, tenant, tmp_path, monkeypatch, capsys):
    def run_cli(api, *arguments):
        for name, value in api.get_environment().items():
            monkeypatch.setenv(name, value)
        return main.main([str(word) for word in arguments])

    source, target = create_api(), create_api()
    large = {"input_payload": {"n": 2**64 + 1, "text": "請 " * 100_000}}
    source.ingest_runs(
        [
            make_run(tenant, index, workflow_id=f"w{index % 2}", **large if index % 60 == 0 else {})
            for index in range(1100)
        ]
    )
    source.ingest_runs([make_run("neighbour")])
    source.post("/api/ingest", make_batch_for_run(tenant, make_run(tenant, scores={"reward": 1})))
    source.post("/api/ingest", {"decisions": [{"tenant_id": tenant, "chosen": {"action": "alone"}}]})

    assert run_cli(source, "export", tenant, "-o", tmp_path / "first.jsonl.gz") == 0
    assert "Exported 1,105 records" in capsys.readouterr().err
    assert run_cli(source, "export", tenant, "-o", tmp_path / "first.jsonl.gz") == 1
    assert run_cli(target, "observe", tmp_path / "first.jsonl.gz") == 0
    for api, name in ((source, "a"), (target, "b")):
        assert run_cli(api, "export", tenant, "-o", tmp_path / name) == 0
    assert sorted((tmp_path / "a").read_bytes().splitlines()) == sorted(
        (tmp_path / "b").read_bytes().splitlines()
    )
    assert run_cli(source, "export", "nobody", "-o", tmp_path / "empty") == 1
    assert not (tmp_path / "empty").exists()
