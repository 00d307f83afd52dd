"""The assessment queue is linear, fair between tenants, and not blocked by a run that times out."""

import psycopg
import pytest

from aether_ingest.operations import ASSESS_QUEUED_RUNS
from support.runs import make_run

ROWS_READ_SQL = """
select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class where relnamespace = 'aether'::regnamespace
"""


def enqueue_runs(api, runs):
    for start in range(0, len(runs), 500):
        assert not api.post("/api/ingest", {"runs": runs[start : start + 500]})["rejected"]


def assess_batches(api, batch_count):
    """Returns the tenant and environment of each batch."""
    query = """
        select tenant_id, environment from aether.baselines join aether.workflows w on w.id = workflow
        order by assessed_at desc nulls last limit 1
    """
    batches = []
    with psycopg.connect(api.database_url, autocommit=True) as db:
        for _ in range(batch_count):
            api.db.execute(ASSESS_QUEUED_RUNS, {})
            batches.append(db.execute(query).fetchone())
    return batches


def count_rows_read_by_batches(api):
    """Table rows and index entries, after enough batches for Postgres to cache generic plans."""
    with psycopg.connect(api.database_url) as db:
        counts = []
        for _ in range(2):
            for _ in range(10):
                db.execute("select aether.api_assess_waiting()")
            counts.append(db.execute(ROWS_READ_SQL).fetchone()[0])
        db.rollback()
    return int(counts[1] - counts[0])


@pytest.mark.parametrize("field", ["environment", "workflow_id", "tenant_id"])
def test_rows_read_by_a_batch_do_not_grow_with_the_number_of_baselines(create_api, field):
    api, counts = create_api(), []
    for indexes in (range(150), range(150, 750)):
        enqueue_runs(api, [make_run("noisy", index) | {field: f"name-{index}"} for index in indexes])
        api.execute_sql("vacuum aether.assessment_queue, aether.baselines, aether.workflows")
        counts.append(count_rows_read_by_batches(api))
    assert counts[1] < 1.2 * counts[0], counts


@pytest.mark.parametrize("field", ["environment", "workflow_id"])
def test_tenants_alternate_whatever_their_number_of_baselines(create_api, field):
    api = create_api()
    enqueue_runs(api, [make_run("noisy", index) | {field: f"name-{index}"} for index in range(50)])
    assess_batches(api, 2)
    enqueue_runs(api, [make_run("quiet", index, environment=f"name-{index}") for index in range(2)])
    assert [tenant_id for tenant_id, _ in assess_batches(api, 5)] == ["quiet", "noisy"] * 2 + ["noisy"]


def test_backlog_of_one_baseline_does_not_starve_the_tenants_others(create_api):
    api = create_api()
    enqueue_runs(api, [make_run("acme", index, environment="busy") for index in range(201)])
    enqueue_runs(api, [make_run("acme", 201, environment="quiet")])
    assert [environment for _, environment in assess_batches(api, 3)] == ["busy", "quiet", "busy"]


def test_locked_baselines_are_skipped(create_api):
    api = create_api()
    names = [("a", "locked"), ("a", "free"), ("b", "locked"), ("c", "free")]
    enqueue_runs(api, [make_run(name[0], index, environment=name[1]) for index, name in enumerate(names)])
    with psycopg.connect(api.database_url) as db:
        db.execute("select from aether.baselines where environment = 'locked' for no key update")
        assert [api.db.execute(ASSESS_QUEUED_RUNS, {}) for _ in range(3)] == [3, 2, 2]
    assert [api.db.execute(ASSESS_QUEUED_RUNS, {}) for _ in range(2)] == [1, 0]


def test_run_that_always_times_out_is_set_aside_and_the_others_are_assessed_in_order(create_api):
    api = create_api()
    api.execute_sql("""
        create function aether.cancel_statement() returns trigger language plpgsql
        as 'begin raise query_canceled; end';
        create trigger cancel_statement before insert on aether.assessments for each row
        when (new.run_id = 'run-7' and new.error is null) execute function aether.cancel_statement()
    """)
    enqueue_runs(api, [make_run("acme", index) for index in range(20)])
    assert 0 in (api.db.execute(ASSESS_QUEUED_RUNS, {}) for _ in range(40))
    rows = api.execute_sql("select run_id, error from aether.assessments order by position nulls last")
    assert [(row["run_id"], row["error"]) for row in rows] == [
        *((f"run-{index}", None) for index in range(20) if index != 7),
        ("run-7", "the assessment exceeded its timeout"),
    ]
