"""False positives on non-uniform traffic from an unchanged agent. Each stream is 600 runs."""

import math

import pytest

from support.runs import make_run
from support.traffic import TASKS, TrafficGenerator, list_shift_alerts

RUN_COUNT = 600


def generate_shuffled(traffic):
    return traffic.generate_runs(RUN_COUNT)


def generate_task_bursts(traffic):
    runs = []
    while len(runs) < RUN_COUNT:
        runs += traffic.generate_runs(traffic.random.randint(5, 25), task=traffic.random.choice(list(TASKS)))
    return runs[:RUN_COUNT]


def generate_daily_task_cycle(traffic):
    """Each task's share rises and falls ninefold over a day of 144 runs."""

    def select_task(index):
        weights = [3 ** math.sin(2 * math.pi * (index / 144 + i / len(TASKS))) for i in range(len(TASKS))]
        return traffic.random.choices(list(TASKS), weights)[0]

    return [traffic.generate_run(select_task(index)) for index in range(RUN_COUNT)]


def generate_90_10_model_split(traffic):
    canary = {"llm": {"model": "large-1"}, "refund": 0.9, "words": 90}
    return [
        traffic.generate_run(**(canary if traffic.random.random() < 0.1 else {})) for _ in range(RUN_COUNT)
    ]


@pytest.mark.parametrize(
    "generate_stream",
    [generate_shuffled, generate_task_bursts, generate_daily_task_cycle, generate_90_10_model_split],
)
def test_an_unchanged_agent_raises_at_most_half_an_alert_per_thousand_runs(
    api, tenant, workflow_url, generate_stream
):
    seeds = range(4)
    for seed in seeds:
        traffic = TrafficGenerator(tenant, seed, environment=f"seed-{seed}")
        api.ingest_runs([run | {"run_id": f"{seed}-{run['run_id']}"} for run in generate_stream(traffic)])
    summaries = [alert["summary"] for alert in list_shift_alerts(api, workflow_url)]
    assert len(summaries) <= 0.5 * len(seeds) * RUN_COUNT / 1000, summaries


def test_one_user_retrying_is_not_a_shift(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    retries = traffic.generate_runs(
        12, task="close my account", escalate=1, input_payload="let me speak to a person"
    )
    api.ingest_runs(traffic.generate_runs(150) + retries + traffic.generate_runs(60))
    assert list_shift_alerts(api, workflow_url) == []


def test_a_significant_change_with_a_small_effect_size_is_not_a_shift(api, tenant, workflow_url):
    def make_sized_run(index):
        return make_run(tenant, index, output_payload="x" * (1020 if index < 100 else 1030))

    api.ingest_runs([make_sized_run(index) for index in range(200)])
    assert list_shift_alerts(api, workflow_url) == []


def test_a_latency_decrease_is_not_a_shift(api, tenant, workflow_url):
    traffic = TrafficGenerator(tenant)
    api.ingest_runs(traffic.generate_runs(100) + traffic.generate_runs(60, latency=200))
    assert list_shift_alerts(api, workflow_url) == []
