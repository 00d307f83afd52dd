import time
from concurrent.futures import ThreadPoolExecutor

from aether_stack.database.migrator import apply_migrations
from support.deployment import start_deployment, wait_until
from support.runs import make_run
from support.supabase import enable_pg_cron


def test_pg_cron_runs_the_jobs_and_empties_the_queue(postgres_15):
    enable_pg_cron(postgres_15)
    time.sleep(2)  # on Supabase, pg_cron's launcher is running before the migrations start
    apply_migrations(postgres_15.get_url())
    with start_deployment(postgres_15.get_url()) as api:
        assert len(api.execute_sql("select from cron.job")) == 4
        api.post("/api/ingest", {"runs": [make_run("acme", n) for n in range(450)]})
        wait_until(lambda: api.get("/workflows")["items"][0]["runs"] == 450, seconds=150)
        wait_until(
            lambda: (
                not api.execute_sql("select from aether.jobs where last_run_at < now() - interval '1 hour'")
            )
        )
        assert api.get("/health")["status"] == "ok"
        assert (
            api.execute_sql("select return_message from cron.job_run_details where status = 'failed'") == []
        )
        [prune] = api.execute_sql("select command from cron.job where jobname = 'aether-prune-log'")
        api.execute_sql("update cron.job_run_details set end_time = '2000-01-01' where status = 'succeeded'")
        api.execute_sql(prune["command"])
        assert api.execute_sql("select runid from cron.job_run_details where end_time < '2001-01-01'") == []


def test_overdue_batch_of_a_stored_command_is_cancelled_and_the_other_jobs_run(create_api):
    api = create_api()
    api.execute_sql("""
        create schema cron;
        create table cron.job (jobname text, command text);
        create function cron.schedule(text, text, text) returns void
        language sql as 'insert into cron.job values ($1, $3)';
        select aether.schedule_jobs();
        create function aether.slow() returns integer language sql as 'select 0 from pg_sleep(600)';
        insert into aether.jobs (name, run_interval, last_run_at) values ('slow', '1 hour', '1999-01-01Z')
    """)
    commands = {job["jobname"]: job["command"] for job in api.execute_sql("select * from cron.job")}
    with ThreadPoolExecutor(1) as pool:
        job_loop = pool.submit(api.execute_sql, commands["aether-jobs"])
        query = "select from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
        wait_until(lambda: api.execute_sql(query))
        api.execute_sql(commands["aether-cancel-overdue"])
        assert api.execute_sql("select aether.cancel_overdue_jobs('0 seconds') as count") == [{"count": 1}]
        job_loop.result()
    assert api.get("/health")["jobs"]["failing"] == ["slow"]
    assert api.execute_sql("select name from aether.jobs where last_run_at <= '2000-01-01Z'") == []
