"""Runs that release 1 stored, before or after the migration, get previews and are found by text."""

import pytest

from aether_ingest.jobs import text_indexing
from aether_stack.database.migrator import apply_migrations
from support.deployment import start_deployment
from support.release import start_released_function
from support.runs import make_run

SUPPORT = "/workflows/acme/support"


@pytest.fixture(scope="module")
def api(postgres_17, restore_database):
    url = restore_database(postgres_17)
    with start_released_function(url) as released:
        released.ingest_runs([make_run("acme", 9001, input_payload="Refund 60RX9E", error="连接服务超时")])
        apply_migrations(url)
        released.ingest_runs([make_run("acme", 9002, input_payload="Rebook 60RX9E", output_payload="Done.")])
    with start_deployment(url) as deployment:
        deployment.run_jobs()
        yield deployment


def test_every_released_run_is_indexed(api):
    items = api.get(f"{SUPPORT}/history", text="60rx9e")["items"]
    assert [(item["input_preview"], item["snippet"]["matches"]) for item in items] == [
        ("Rebook 60RX9E", [[7, 13]]),
        ("Refund 60RX9E", [[7, 13]]),
    ]
    assert items[0]["output_preview"] == "Done."
    assert [item["run_id"] for item in api.get(f"{SUPPORT}/history", search="超时")["items"]] == ["run-9001"]
    assert not api.execute_sql(
        "select from aether.runs full join aether.run_texts using (workflow, run_id, started_at)"
        " where segment_ids is null or body is null"
    )


def test_indexing_skips_a_run_that_changed_or_was_deleted_after_it_was_read(api, monkeypatch):
    api.ingest_runs([make_run("acme", n, input_payload="original") for n in (9003, 9004)])
    api.execute_sql("update aether.run_texts set segment_ids = null where input_preview = 'original'")
    execute = api.db.execute

    def change_runs_and_execute(operation, arguments):
        if operation is text_indexing.STORE_RUN_TEXTS:
            monkeypatch.undo()
            api.admin.delete(f"{SUPPORT}/runs/run-9003").raise_for_status()
            api.ingest_runs([make_run("acme", 9005, run_id="run-9004", input_payload="retried")])
        return execute(operation, arguments)

    monkeypatch.setattr(api.db, "execute", change_runs_and_execute)
    assert text_indexing.process_batch(api.db) == 1
    assert text_indexing.process_batch(api.db) == 0
    [item] = api.get(f"{SUPPORT}/history", text="original")["items"]
    assert item["attempt_id"].startswith("run-9004~attempt-")
    assert len(api.get(f"{SUPPORT}/history", text="retried")["items"]) == 1
    assert not api.execute_sql("select from aether.run_texts where run_id = 'run-9003'")
