"""Deletion and retention remove exactly the messages that no remaining run uses."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from aether_ingest.ingestion.pipeline import encode_rows
from aether_ingest.ingestion.rows import reduce_run
from support.chat_runs import (
    SYSTEM_MESSAGE,
    list_stored_values,
    make_chat_run,
    make_messages,
    read_stored_steps,
)

MESSAGES = make_messages(*(f"message {index} of the conversation" for index in range(6)))


def make_random_run(generator, tenant, number):
    """Its history is a window of its session's messages, with one that no other run has."""
    session_id = generator.choice(["a", "b", None])
    start = generator.choice([0, 0, generator.randrange(10)])
    history = make_messages(*(f"{session_id} says {index % 9}" for index in range(20)))
    history = history[start : start + generator.randint(1, 10)]
    history.insert(generator.randint(0, len(history)), {"role": "user", "content": f"only in run {number}"})
    started_at = datetime.now(UTC) - timedelta(days=generator.choice([0, 0, 0, 40]), minutes=1)
    return make_chat_run(
        tenant,
        number,
        history[:1],
        history,
        system_message=SYSTEM_MESSAGE | {"name": f"version {generator.randrange(4)}"},
        session_id=session_id,
        user_id=f"user-{number // 10}-{generator.randrange(3)}",
        started_at=started_at.isoformat(),
        finished_at=None,
    )


def assert_stores_exactly(api, tenant, runs):
    assert read_stored_steps(api, tenant) == {run["run_id"]: run["steps"] for run in runs}
    payloads = [step["input_payload"] for run in runs for step in run["steps"]]
    expected = {
        json.dumps(value) for payload in payloads for value in (payload["tools"], *payload["messages"])
    }
    assert set(map(json.dumps, list_stored_values(api, tenant))) == expected


def delete_run(api, run):
    api.admin.delete(f"/workflows/{run['tenant_id']}/support/runs/{run['run_id']}").raise_for_status()


def expire_old_runs(api, tenant):
    api.put(f"/tenants/{tenant}/retention", {"days": 30})
    while api.execute_sql("select aether.apply_retention() as remaining")[0]["remaining"]:
        pass
    api.put(f"/tenants/{tenant}/retention", {"days": None})


@pytest.mark.parametrize("seed", range(2))
def test_stored_messages_equal_those_of_the_remaining_runs_after_each_operation(api, tenant, seed):
    generator, runs = random.Random(seed), []
    for first_number in range(0, 50, 10):
        new_runs = [make_random_run(generator, tenant, first_number + index) for index in range(10)]
        for batch in (new_runs[:3], new_runs[2:]):
            assert not api.post("/api/ingest", {"runs": batch})["rejected"]
        runs += new_runs
        for _ in range(3):
            selected_run = generator.choice(runs)
            match generator.choice(["run", "run", "user", "retention"]):
                case "run":
                    delete_run(api, selected_run)
                    runs.remove(selected_run)
                case "user":
                    api.admin.delete(f"/tenants/{tenant}/users/{selected_run['user_id']}").raise_for_status()
                    runs = [run for run in runs if run["user_id"] != selected_run["user_id"]]
                case "retention":
                    expire_old_runs(api, tenant)
                    cutoff = (datetime.now(UTC) - timedelta(days=30)).isoformat()
                    runs = [run for run in runs if run["started_at"] > cutoff]
            assert_stores_exactly(api, tenant, runs)
    [workflow] = api.execute_sql("select id from aether.workflows where tenant_id = %s", tenant)
    api.admin.delete(f"/tenants/{tenant}", params={"confirm": tenant}).raise_for_status()
    assert not api.execute_sql("select from aether.message_blocks where workflow = %s", workflow["id"])


@pytest.mark.parametrize("is_committed", [True, False])
def test_deletion_during_an_open_ingest_transaction_is_finished_by_the_job(api, tenant, is_committed):
    old_run = make_chat_run(tenant, 0, MESSAGES, session_id="chat")
    new_run = make_chat_run(tenant, 1, MESSAGES[:2], session_id="chat")
    api.ingest_runs([old_run])
    with (
        psycopg.connect(api.database_url) as connection,
        connection.transaction(force_rollback=not is_committed),
    ):
        connection.execute(
            "select aether_call('store_runs', %s)", [encode_rows([reduce_run(new_run)]).decode()]
        )
        delete_run(api, old_run)
        api.execute_sql("select aether.prune_released_blocks()")
    api.run_jobs()
    assert_stores_exactly(api, tenant, [new_run] if is_committed else [])


@pytest.mark.parametrize("is_committed", [True, False])
def test_ingest_during_an_open_deletion_transaction_keeps_its_messages(api, tenant, is_committed):
    old_run = make_chat_run(tenant, 0, MESSAGES, session_id="chat")
    new_run = make_chat_run(tenant, 1, MESSAGES[:2], session_id="chat")
    api.ingest_runs([old_run])
    arguments = json.dumps(
        {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-0", "actor": "test"}
    )
    with (
        psycopg.connect(api.database_url) as connection,
        connection.transaction(force_rollback=not is_committed),
    ):
        connection.execute("select aether.api_delete_run(%s)", [arguments])
        assert api.post("/api/ingest", {"runs": [new_run]})["accepted"] == 1
    assert_stores_exactly(api, tenant, [new_run] if is_committed else [old_run, new_run])


def test_concurrent_senders_and_deletions_leave_exactly_the_remaining_runs(api, tenant):
    def send_and_delete(seed):
        generator, runs = random.Random(seed), []
        for first_number in range(100 * seed, 100 * seed + 20, 2):
            batch = [make_random_run(generator, tenant, first_number + index) for index in range(2)]
            assert api.post("/api/ingest", {"runs": batch})["accepted"] == 2
            runs += batch
            for _ in range(generator.randint(1, 2)):
                delete_run(api, runs.pop(generator.randrange(len(runs))))
        return runs

    with ThreadPoolExecutor(4) as executor:
        remaining_runs = [run for runs in executor.map(send_and_delete, range(4)) for run in runs]
    api.run_jobs()
    assert remaining_runs
    assert_stores_exactly(api, tenant, remaining_runs)


def test_deletion_measures_each_run_once(api, tenant, cluster):
    api.post("/api/ingest", {"runs": [make_chat_run(tenant, number, MESSAGES) for number in range(10)]})
    with psycopg.connect(cluster, dbname=conninfo_to_dict(api.database_url)["dbname"]) as connection:
        connection.execute("set local track_functions = 'pl'")
        connection.execute(
            "select aether.delete_runs(id, %s, false) from aether.workflows where tenant_id = %s",
            [[f"run-{number}" for number in range(10)], tenant],
        )
        query = "select calls from pg_stat_xact_user_functions where funcname = 'measure_run_content'"
        assert connection.execute(query).fetchone() == (10,)
    assert_stores_exactly(api, tenant, [])
