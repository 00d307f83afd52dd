"""Every reader gives the same result before and after a run is archived."""

import pytest

from aether_ingest.archive.storage import S3Storage
from aether_ingest.evaluators.run_summary import fetch_run
from support.chat_runs import list_stored_values
from support.otlp_client import OtlpClient
from support.runs import make_run, make_tool_step
from support.spans import make_chat_span, make_span, make_tool_span
from support.supabase import find_free_port


@pytest.fixture
def stop_storage(archive, monkeypatch):
    """Makes reads go to a loopback port on which nothing listens."""

    def replace_store():
        endpoint = {"archive_endpoint_url": f"http://127.0.0.1:{find_free_port()}"}
        settings = archive.api.db.settings.model_copy(update=endpoint)
        monkeypatch.setattr(archive.storage, "_store", S3Storage(settings.archive_url, settings)._store)

    return replace_store


def test_reads_are_unchanged_and_postgres_is_freed(archive):
    api, url, tenant = archive.api, archive.url, archive.tenant
    archive.ingest_turns()
    workflow = {"tenant_id": tenant, "workflow_id": "support"}

    def read_everything():
        paths = ["runs/run-2", "runs/run-2/transcript", "sessions/chat/transcript", "runs/run-1/observations"]
        return [
            *(api.get(f"{url}/{path}") for path in paths),
            api.get(f"{url}/runs/run-2", payloads=False),
            api.get(f"{url}/history", text="parcel3")["items"],
            archive.export_runs(),
            fetch_run(api.db, workflow, "run-2"),
        ]

    expected = read_everything()
    assert expected[5][0]["snippet"] and list_stored_values(api, tenant)
    assert archive.set_days()["backlog_run_count"] == 3
    archive.run_job()
    assert read_everything() == expected
    assert list_stored_values(api, tenant) == []
    assert archive.list_bucket_run_ids() == ["run-0", "run-1", "run-2"]
    [(key, content)] = archive.read_objects().items()
    assert key.startswith(f"runs/tenant={tenant}/workflow=support/date=2026-04-01/")
    status = archive.get_status()
    assert (status["run_count"], status["byte_count"], status["backlog_run_count"]) == (3, len(content), 0)
    rows = api.execute_sql(
        "select run ->> 'archived' as flag from aether_observations where tenant_id = %s", tenant
    )
    assert rows == [{"flag": "true"}] * 3


def test_recent_run_keeps_the_messages_that_it_shares_with_archived_runs(archive):
    archive.ingest_turns()
    archive.api.ingest_runs([archive.make_turn(3, started_at="2100-01-01T00:00:00Z", finished_at=None)])
    expected = archive.export_runs()
    archive.archive_runs()
    assert archive.list_bucket_run_ids() == ["run-0", "run-1", "run-2"]
    assert archive.export_runs() == expected


def test_dataset_case_of_an_archived_session_has_each_message_once(archive):
    api = archive.api
    archive.ingest_turns()

    def add_case(name):
        api.post(f"{archive.url}/datasets", {"name": name})
        api.post(f"{archive.url}/datasets/{name}/runs", {"run_ids": ["run-2"]})
        case = api.get(f"{archive.url}/datasets/{name}/cases/run-2")
        return case["input"], case["recording"]

    expected = add_case("before")
    archive.archive_runs()
    assert add_case("after") == expected


def test_backtest_and_comparison_need_no_storage(archive, stop_storage):
    api, url = archive.api, archive.url
    steps = [{"name": "plan"}, make_tool_step("send", text="a long argument " * 10 + "forbidden")]
    api.ingest_runs(
        [
            make_run(
                archive.tenant, n, steps=steps, workflow_version="ab"[n % 2], input_payload=f"case {n // 2}"
            )
            for n in range(8)
        ]
    )
    rule = {"action": "send", "argument": "text", "matches": "[a-z ]+forbidden"}

    def evaluate_runs():
        backtest = api.post(f"{url}/guardrails/backtest", {"argument_conditions": [rule]})
        return backtest, api.get(f"{url}/compare", by="version", a="a", b="b")

    expected = evaluate_runs()
    archive.archive_runs()
    stop_storage()
    assert evaluate_runs() == expected


def test_resent_runs_retries_and_scores(archive):
    api = archive.api
    archive.ingest_turns(2)
    archive.archive_runs()
    masked, different = archive.make_turn(0), archive.make_turn(1, status="failed")
    masked["steps"][0]["name"] = "[masked]"
    result = api.post("/api/ingest", {"runs": [archive.make_turn(1), masked, different]})
    assert (result["duplicates"], [item["code"] for item in result["rejected"]]) == (2, ["already_exists"])
    api.execute_sql(
        "update aether.archive_frames set restored_at = '2000-01-01' where restored_at is not null"
    )
    archive.run_job()
    assert api.execute_sql("select id from aether.archive_frames where restored_body is not null") == []
    assert api.admin.post("/observe", json=different).status_code == 409

    first = api.get(f"{archive.url}/runs/run-0")["run"]
    score = {
        "tenant_id": archive.tenant,
        "workflow_id": "support",
        "run_id": "run-1",
        "name": "quality",
        "value": 1,
    }
    api.post("/api/ingest", {"scores": [score]})
    assert api.get(f"{archive.url}/runs/run-1")["scores"] == {"quality": 1}
    api.ingest_runs([archive.make_turn(0, started_at="2026-04-02T00:00:00Z", finished_at=None)])
    archive.run_job()
    earlier_id = api.get(f"{archive.url}/runs/run-0")["attempts"][0]["attempt_id"]
    assert api.get(f"{archive.url}/runs/{earlier_id}")["run"] == first
    assert archive.list_bucket_run_ids() == ["run-0", "run-0", "run-1"]


def test_decision_has_the_tool_calls_of_its_archived_run(archive):
    api, tenant = archive.api, archive.tenant
    api.ingest_runs([make_run(tenant)])
    decision = {
        "decision_id": "d",
        "tenant_id": tenant,
        "workflow_id": "support",
        "run_id": "run-0",
        "chosen": {"action": "lookup"},
        "alternatives": [{"action": "wait"}],
    }
    api.post("/api/ingest", {"decisions": [decision]})
    expected = api.get("/decisions/d", tenant_id=tenant)
    archive.archive_runs()
    assert "region" in str(expected)
    assert api.get("/decisions/d", tenant_id=tenant) == expected


def test_late_spans_wait_for_the_storage_and_replace_the_archived_run(archive, stop_storage, monkeypatch):
    otlp = OtlpClient(archive.api, archive.tenant)
    otlp.export_spans(make_span(1), make_chat_span(2, 1))
    otlp.run_jobs_after(3600)
    step_count = len(otlp.get_run()["run"]["steps"])
    archive.archive_runs()
    stop_storage()
    otlp.export_spans(make_tool_span(3, 1, "refund"))
    otlp.run_jobs_after(3600)
    assert [(row["attempts"], row["error"]) for row in otlp.select_rows("traces")] == [(0, None)]
    monkeypatch.undo()
    otlp.run_jobs_after(3600)
    assert len(otlp.get_run()["run"]["steps"]) == step_count + 1
    [line] = archive.s3_server.read_lines(f"runs/tenant={archive.tenant}")
    assert b"refund" in line


def test_outage_fails_only_reads_of_archived_content(archive, stop_storage):
    api, url = archive.api, archive.url
    archive.ingest_turns()
    archive.archive_runs()
    stop_storage()
    response = api.admin.get(f"{url}/runs/run-0")
    assert (response.status_code, response.json()["code"]) == (503, "archive_unavailable")
    assert [item["run_id"] for item in api.get(f"{url}/history", text="parcel3")["items"]] == ["run-2"]
    result = api.post("/api/ingest", {"runs": [archive.make_turn(0), archive.make_turn(3)]}, assess=True)
    assert (result["accepted"], result["duplicates"]) == (1, 1)
    api.run_jobs()
    assert api.get(f"{url}/runs/run-3")["run"]["steps"]
    status = archive.get_status()
    assert status["backlog_run_count"] == 1
    assert (
        status["last_error"] == "the archive is unavailable: the request to the storage failed or timed out"
    )
