"""Daily and weekly cycles that the recorded inputs do not explain."""

import random
from datetime import UTC, datetime, timedelta

from support.runs import START, make_run
from support.traffic import TrafficGenerator, get_run_index, list_shift_alerts

NIGHT = {"words": 8, "escalate": 0.9}


def generate_day(traffic, day, day_run_count=100, night=NIGHT):
    """A day of normal runs in 16 hours, then 15 runs in 8 hours that behave as `night` says."""
    start = START + timedelta(days=day)
    times = [(start + timedelta(hours=16) * n / day_run_count, {}) for n in range(day_run_count)]
    times += [(start + timedelta(hours=16 + 8 * n / 15), night) for n in range(15)]
    return [traffic.generate_run(started_at=time.isoformat(), **behaviour) for time, behaviour in times]


def test_a_nightly_change_alerts_once_and_does_not_mask_another_change(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs([run for day in range(3) for run in generate_day(traffic, day)])
    assert all(get_run_index(a["detected_run_id"]) < 130 for a in list_shift_alerts(api, workflow_url))
    api.ingest_runs(generate_day(traffic, 3, night=NIGHT | {"refund": 1}))
    assert get_run_index(list_shift_alerts(api, workflow_url)[-1]["detected_run_id"]) >= 445


def test_nightly_failures_alert_each_night(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs([run for day in range(2) for run in generate_day(traffic, day, 60, {"fail": 1})])
    assert [alert["severity"] for alert in list_shift_alerts(api, workflow_url)] == ["high", "high"]


def test_earlier_period_without_the_changed_measure_is_skipped(api, tenant):
    rng, runs = random.Random(1), []
    for index in range(500):
        offset = timedelta(minutes=15 * rng.randrange(600), seconds=rng.choice([0, 0, rng.randrange(900)]))
        environment, model = rng.choice("ab"), rng.choice(["gpt-4o", "unpriced"])
        step = {"name": "plan", "kind": "llm", "model": model, "input_tokens": index, "output_tokens": 1}
        started_at = (datetime(2026, 3, 27, tzinfo=UTC) + offset).isoformat()
        fields = {"started_at": started_at, "finished_at": None, "environment": environment}
        runs.append(make_run(tenant, index, steps=[step], scores={"quality": index % 3}, **fields))
    assessments = api.post("/api/ingest", {"runs": runs}, assess=True)["assessments"]
    assert [item["run_id"] for item in assessments if not item["assessed"]] == []
