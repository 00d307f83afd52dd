"""Runs that an earlier release stored give the same results before, during and after their backfill."""

import random
from datetime import timedelta

import pytest

from support import range_records
from support.range_records import WORKFLOW_URL
from support.runs import START, make_run


def test_views_have_the_same_rows_with_and_without_the_stored_copies(create_api):
    api = create_api()
    step = {"name": "plan", "kind": "llm", "status": "failed", "error": 'a "quoted" error', "input_tokens": 7}
    step |= {"started_at": "2026-04-01T02:00:00.5+02:00", "finished_at": "2026-04-01T00:00:02Z"}
    names = ("model", "prompt_name", "prompt_version", "tool_name", "decision_name", "decision_value")
    step |= {name: f"é {name}" for name in (*names, "selected_action", "step_id", "parent_step_id")}
    unmeasured_step = {"name": "x", "output_tokens": 1, "measure_status": {"tokens": "unavailable"}}
    steps = [step, unmeasured_step, {"name": "y", "latency_ms": 0.25, "output_tokens": 2}]
    api.ingest_runs(
        [make_run("acme", index, workflow_id=f"w{index % 2}", steps=steps) for index in range(8)]
        + [make_run("other", workflow_id="w0")]
    )

    def read_views():
        where = "where tenant_id = 'acme' and workflow_id = 'w0'"
        return (
            api.execute_sql(f"select * from aether_observations {where} order by started_at desc limit 3"),
            api.execute_sql("select * from aether_observations order by tenant_id, run_id"),
            api.execute_sql(f"select * from aether_steps {where} order by run_id, position"),
        )

    expected = read_views()
    assert [run["run_id"] for run in expected[0]] == ["run-6", "run-4", "run-2"]
    assert [(row["latency_ms"], row["output_tokens"]) for row in expected[2][:3]] == [
        (1500, None),
        (None, None),
        (0.25, 2),
    ]
    api.execute_sql(
        """update aether.runs set tenant_name = null, workflow_name = null, step_fields = null
        where run_id in ('run-0', 'run-3', 'run-4')"""
    )
    assert read_views() == expected
    api.run_jobs()
    assert read_views() == expected
    assert not api.execute_sql("select run_id from aether.runs where tenant_name is null")


def test_usage_is_exact_at_each_stage_of_its_backfill(create_api):
    api, rng = create_api(), random.Random(1)
    runs = [range_records.make_random_run(rng, n, START + timedelta(minutes=7 * n)) for n in range(702)]
    api.ingest_runs(runs[1:-1])
    api.execute_sql(
        "truncate aether.usage_rollups; insert into aether.rollup_backfills select id from aether.workflows"
    )

    def assert_usage_is_exact(stored_runs):
        since = START + timedelta(hours=3, minutes=30)
        selected_runs = [run for run in stored_runs if range_records.get_start(run) >= since]
        for by in ("model", "day"):
            items = api.get(f"{WORKFLOW_URL}/usage", by=by, since=since.isoformat())["items"]
            expected = range_records.compute_usage(selected_runs, by)
            assert {item["key"] for item in items} == expected.keys()
            for item in items:
                totals = expected[item["key"]]
                assert {name: item[name] for name in totals} == pytest.approx(totals)

    assert_usage_is_exact(runs[1:-1])
    api.execute_sql("select aether.backfill_rollups()")
    api.ingest_runs([runs[0], runs[-1]])
    for run in (runs.pop(600), runs.pop(100)):
        api.admin.delete(f"{WORKFLOW_URL}/runs/{run['run_id']}").raise_for_status()
    assert_usage_is_exact(runs)
    api.run_jobs()
    assert not api.execute_sql("select workflow from aether.rollup_backfills")
    assert_usage_is_exact(runs)
