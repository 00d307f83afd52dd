"""The documented order is to migrate and then deploy, so the released function serves during migrations."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest

from aether_stack.database.migrator import apply_migrations
from support.deployment import wait_until
from support.release import start_released_function
from support.runs import make_run
from support.supabase import enable_pg_cron, run_supabase_cli, start_postgres


@contextmanager
def send_traffic(api):
    """Ingests, assesses, checks and runs jobs from a thread each. Any failed request fails the test."""

    def ingest_run(index):
        result = api.post("/api/ingest", {"runs": [make_run("acme", index, workflow_id="ingested")]})
        assert result["accepted"] == 1

    def observe_run(index):
        assert api.observe_run(make_run("acme", index, workflow_id="observed"))["assessed"]

    def check_call(index):
        check = {"calls": [{"action": "refund", "arguments": {"amount": 500}}], "run_id": f"check-{index}"}
        assert api.post("/workflows/acme/payments/guardrails/check", check)["verdict"] == "block"

    def run_jobs(_):
        api.post("/jobs/run")

    def repeat_request(send_request):
        for index in count():
            send_request(index)
            request_counts[send_request.__name__] = index + 1
            if stopped.is_set():
                return

    stopped, request_counts = threading.Event(), {}
    with ThreadPoolExecutor() as executor:
        senders = (ingest_run, observe_run, check_call, run_jobs)
        futures = [executor.submit(repeat_request, sender) for sender in senders]
        try:
            wait_until(lambda: len(request_counts) >= 3 or any(future.done() for future in futures))
            yield request_counts
        finally:
            stopped.set()
        for future in futures:
            future.result()


@pytest.mark.parametrize("tool", ["migrator", "supabase_cli"])
def test_no_request_fails_while_the_database_is_migrated(postgres_17, restore_database, tool, tmp_path):
    url = restore_database(postgres_17)
    with start_released_function(url) as api:
        with send_traffic(api) as request_counts:
            if tool == "migrator":
                apply_migrations(url)
            else:
                run_supabase_cli("db", "push", url=url, directory=tmp_path)
            counts_at_migration = dict(request_counts)
            wait_until(lambda: request_counts["check_call"] > counts_at_migration["check_call"] + 10)
        api.run_jobs()
        run_counts = {item["workflow_id"]: item["runs"] for item in api.get("/workflows")["items"]}
        assert run_counts["ingested"] == request_counts["ingest_run"]
        assert run_counts["observed"] == request_counts["observe_run"]
        assert api.execute_sql("select error from aether.assessments where error is not null") == []


def test_the_commands_that_pg_cron_stored_are_replaced_and_run(restore_database):
    with start_postgres(15) as server:
        enable_pg_cron(server)
        url = restore_database(server, "postgres")
        with start_released_function(url) as api:
            list_jobs = partial(api.execute_sql, "select jobname, command from cron.job order by jobname")
            api.execute_sql("select aether.schedule_jobs()")
            released_jobs = list_jobs()
            apply_migrations(url)
            migrated_jobs = list_jobs()
            api.execute_sql("select aether.schedule_jobs()")
            assert released_jobs != migrated_jobs == list_jobs()

            api.post("/api/ingest", {"runs": [make_run("acme", workflow_id="later")]})
            api.execute_sql("update aether.jobs set remaining = 1")
            for job in migrated_jobs:
                api.execute_sql(job["command"])
            assert api.get("/workflows", workflow_id="later")["items"][0]["runs"] == 1
            assert api.execute_sql("select name from aether.jobs where last_error is not null") == []
