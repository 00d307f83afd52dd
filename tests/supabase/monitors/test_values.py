"""A monitor's value equals a calculation from the runs, whatever happened to them since."""

import math
import random
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from support.monitored_runs import make_monitor, make_recent_run
from support.runs import make_tool_step


def get_value(api, workflow_url, metric, **fields):
    definition = make_monitor(metric, name=uuid.uuid4().hex, **fields)
    return api.post(f"{workflow_url}/monitors", definition)["value"]


def count_scores(api):
    while api.execute_sql("select aether.count_stale_scores() as remaining")[0]["remaining"]:
        pass


@pytest.fixture(scope="module")
def traffic(api):
    """The path of a workflow, and the runs of its last 15 minutes. Older runs are stored too."""
    tenant, generator = f"t-{uuid.uuid4().hex}", random.Random(1)
    runs = [
        make_recent_run(
            tenant,
            index,
            generator.choice([1, 2, 5]) if index < 80 else 17,
            latency_ms=generator.randrange(100, 999) * 10,
            model=generator.choice(["small", "large"]),
            environment=generator.choice(["production", "staging"]),
            workflow_version=generator.choice(["1", "2"]),
            status=generator.choice(["success", "success", "failed"]),
            tool_steps=[
                make_tool_step(generator.choice(["lookup", "refund"]))
                | {"status": generator.choice(["success", "success", "failed"])}
                for _ in range(generator.randrange(4))
            ],
        )
        for index in range(100)
    ]
    api.ingest_runs(runs[::2])
    api.ingest_runs(runs[1::2])
    workflow_url = f"/workflows/{tenant}/support"
    for run in runs[:3]:
        api.admin.delete(f"{workflow_url}/runs/{run['run_id']}").raise_for_status()
    return workflow_url, runs[3:80]


def compute_expected_values(runs, tool=None):
    calls = [step for run in runs for step in run["steps"][1:] if tool in (None, step["name"])]
    latencies = sorted(
        (datetime.fromisoformat(run["finished_at"]) - datetime.fromisoformat(run["started_at"]))
        / timedelta(milliseconds=1)
        for run in runs
    )
    return {
        "run_count": len(runs),
        "cost_usd": 0.25 * len(runs),
        "error_rate": sum(run["status"] == "failed" for run in runs) / len(runs),
        "tool_error_rate": sum(call["status"] == "failed" for call in calls) / len(calls),
        "latency_p95_ms": latencies[math.ceil(0.95 * len(latencies)) - 1],
    }


@pytest.mark.parametrize(
    "filters", [{}, {"environment": "staging"}, {"version": "2"}, {"model": "large", "version": "1"}]
)
def test_values_match_the_runs_in_the_window(api, traffic, filters):
    workflow_url, runs = traffic
    runs = [
        run
        for run in runs
        if filters.items()
        <= {
            "environment": run["environment"],
            "version": run["workflow_version"],
            "model": run["steps"][0]["model"],
        }.items()
    ]
    expected = compute_expected_values(runs)
    actual = {metric: get_value(api, workflow_url, metric, **filters) for metric in expected}
    assert actual == pytest.approx(expected)
    assert get_value(api, workflow_url, "tool_error_rate", tool="refund", **filters) == pytest.approx(
        compute_expected_values(runs, "refund")["tool_error_rate"]
    )


@pytest.mark.parametrize(
    ("operator", "offset", "state"), [(">", -1, "firing"), (">", 0, "ok"), ("<", 0, "ok"), ("<", 1, "firing")]
)
def test_p95_threshold_is_judged_to_the_millisecond(api, traffic, operator, offset, state):
    workflow_url, runs = traffic
    threshold = compute_expected_values(runs)["latency_p95_ms"] + offset
    definition = make_monitor("latency_p95_ms", operator, threshold, name=f"p95 {operator} {offset}")
    assert api.post(f"{workflow_url}/monitors", definition)["state"] == state


def test_slow_run_counts_when_it_ends_and_each_attempt_counts_once(api, tenant, workflow_url):
    slow_run = make_recent_run(tenant, 0, 3, latency_ms=3_600_000, status="failed")
    api.ingest_runs([slow_run])
    api.post("/api/ingest", {"runs": [slow_run]})
    api.ingest_runs([make_recent_run(tenant, 0)])
    assert get_value(api, workflow_url, "latency_p95_ms") == 3_600_000
    assert get_value(api, workflow_url, "error_rate") == 0.5
    api.admin.delete(f"{workflow_url}/runs/run-0").raise_for_status()
    assert get_value(api, workflow_url, "run_count") == 0


def test_score_follows_late_scores_replacements_feedback_and_deletion(api, tenant, workflow_url):
    def send_score(index, value, name="helpful"):
        ids = {"tenant_id": tenant, "workflow_id": "support", "run_id": f"run-{index}"}
        api.post("/api/ingest", {"scores": [ids | {"name": name, "value": value}]})

    def get_score(name="helpful", **fields):
        count_scores(api)
        return get_value(api, workflow_url, f"score:{name}", **fields)

    send_score(0, 1)
    assert get_score() is None
    api.ingest_runs([make_recent_run(tenant, index, 300) for index in range(2)])
    assert get_score() == 1
    send_score(1, 0.5)
    assert get_score() == 0.75
    send_score(1, 0)
    assert get_score() == 0.5
    api.put(f"{workflow_url}/runs/run-0/feedback", {"scores": {"helpful": False, "tone": "rude"}})
    send_score(1, "polite", "tone")
    assert (get_score(), get_score("tone", label="rude")) == (0, 0.5)
    api.admin.delete(f"{workflow_url}/runs/run-0/feedback").raise_for_status()
    assert (get_score(), get_score("tone", label="rude")) == (0.5, 0)
    api.ingest_runs([make_recent_run(tenant, 1, 0, latency_ms=1, scores={"helpful": 0.2})])
    assert get_score() == pytest.approx(0.4)
    api.admin.delete(f"{workflow_url}/runs/run-1").raise_for_status()
    assert get_score() == 1
    [timeline] = api.get(f"{workflow_url}/timeline/scores")["items"]
    assert [(point["count"], point["mean"]) for point in timeline["points"]] == [(1, 1)]


def test_backfill_counts_earlier_runs_once_and_pruning_keeps_the_recent_ones(create_api):
    api, workflow_url = create_api(), "/workflows/acme/support"
    failed_call = make_tool_step("lookup") | {"status": "failed"}
    fields = {"scores": {"helpful": 1}, "tool_steps": [failed_call, make_tool_step("lookup")]}
    api.ingest_runs([make_recent_run("acme", index, 1 + index, **fields) for index in range(4)])
    api.execute_sql(
        """truncate aether.minute_rollups, aether.stale_scores; update aether.runs set outcomes = null;
        insert into aether.rollup_backfills select id from aether.workflows"""
    )
    assert api.post(f"{workflow_url}/monitors", make_monitor("run_count", "<", 1))["state"] == "no_data"
    api.ingest_runs([make_recent_run("acme", 4)])
    api.admin.delete(f"{workflow_url}/runs/run-0").raise_for_status()
    api.run_jobs()
    count_scores(api)
    metrics = ("run_count", "score:helpful", "tool_error_rate")
    assert [get_value(api, workflow_url, metric) for metric in metrics] == [4, 1, 0.5]

    api.execute_sql(
        "update aether.minute_rollups set minute = minute - interval '17 days' where tool_calls > 0"
    )
    api.run_jobs()
    assert api.execute_sql("select runs from aether.minute_rollups") == [{"runs": 1}]


def test_preview_merges_breaches_within_the_recovery_period(api, tenant, workflow_url):
    now = datetime.now(UTC).replace(second=0, microsecond=0)
    api.ingest_runs(
        [
            make_recent_run(tenant, age, age + 1, status="failed")
            | {"finished_at": (now - timedelta(minutes=age, seconds=-30)).isoformat()}
            for age in (30_000, 20_000, 600, 592, 2)
        ]
    )
    preview = api.post(f"{workflow_url}/monitors/preview", make_monitor(window_seconds=300))
    ages = [
        [time and (now - datetime.fromisoformat(time)) / timedelta(minutes=1) for time in times]
        for times in ((firing["fired_at"], firing["resolved_at"]) for firing in preview["firings"])
    ]
    assert ages == [[1, None], [599, 582], [19_999, 19_990]]
    assert {point["value"] for point in preview["points"]} == {1}
    assert api.get(f"{workflow_url}/monitors")["items"] == []
