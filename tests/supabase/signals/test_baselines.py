"""Baselines: warm-up, windows, clock skew, batching and storage bounds."""

import random

import pytest

from support.claims import get_signal_kinds, is_flagged, make_claim_run
from support.runs import make_run, make_tool_step
from support.varied import make_varied_runs

FAILED = {"status": "failed"}


def make_model_run(tenant, index, model, **fields):
    return make_run(tenant, index, steps=[{"name": "plan", "model": model}], **fields)


def test_no_signal_is_raised_before_the_baseline_has_three_runs(api, tenant):
    runs = [make_model_run(tenant, index, model) for index, model in enumerate("aab")]
    runs.append(make_model_run(tenant, 3, "a", **FAILED))
    assert [get_signal_kinds(assessment) for assessment in api.ingest_runs(runs)] == [
        set(),
        set(),
        set(),
        {"status_drift"},
    ]


@pytest.mark.parametrize(
    ("prior_run_count", "warm_up", "signal_count"), [(1, 1, 1), (0, 0, 0), (5, 5, 1), (5, 6, 0)]
)
def test_a_run_can_set_its_own_warm_up(api, tenant, prior_run_count, warm_up, signal_count):
    api.ingest_runs([make_claim_run(tenant, index) for index in range(prior_run_count)])
    assessment = api.observe_run(
        make_claim_run(tenant, prior_run_count, observations_before_guardrails=warm_up, **FAILED)
    )
    assert (len(assessment["signals"]), is_flagged(assessment)) == (signal_count, bool(signal_count))


@pytest.mark.parametrize(
    ("window", "size"),
    [({"max_observations": 10}, 10), ({"max_observations": 2}, 2), ({"sliding_window_days": 0.05}, 7)],
)
def test_a_window_excludes_older_runs(api, tenant, window, size):
    api.ingest_runs(
        [make_claim_run(tenant, index, status="failed" if index < 5 else "success") for index in range(20)]
    )
    full_window = api.observe_run(make_claim_run(tenant, 20, **FAILED), dry_run=True)
    assert (full_window["baseline_run_count"], full_window["signals"]) == (20, [])
    narrow_window = api.observe_run(make_claim_run(tenant, 20, **FAILED, **window))
    assert (narrow_window["baseline_run_count"], get_signal_kinds(narrow_window)) == (size, {"status_drift"})


def test_a_run_whose_window_is_empty_is_warming_up_again(api, tenant):
    api.ingest_runs([make_claim_run(tenant, index) for index in range(5)])
    assessment = api.observe_run(make_claim_run(tenant, 10_000, sliding_window_days=20, **FAILED))
    assert (assessment["baseline_run_count"], assessment["signals"]) == (0, [])


@pytest.mark.parametrize("started_at", ["1970-01-01T00:00:00Z", "8999-01-01T00:00:00Z"])
def test_one_skewed_timestamp_does_not_disable_detection(api, tenant, started_at):
    runs = [make_claim_run(tenant, index, sliding_window_days=20) for index in range(7)]
    runs[3]["started_at"] = started_at
    runs[6] |= FAILED
    *earlier, last = map(api.observe_run, runs)
    assert not any(assessment["signals"] for assessment in earlier)
    assert is_flagged(last) and last["baseline_run_count"] >= 5


def extract_results(assessments):
    fields = ("risk_score", "severity", "baseline_run_count", "signals", "graph_explanations")
    return [[assessment[field] for field in fields] for assessment in assessments]


def test_baseline_settings_of_one_run_do_not_affect_other_runs(api, tenant):
    runs = make_varied_runs(tenant, 150, seed=1)
    settings = {"max_observations": 4, "sliding_window_days": 0.03, "observations_before_guardrails": 0}
    other_runs = [
        run | {"workflow_id": "other"} | (settings if index % 2 else {}) for index, run in enumerate(runs)
    ]
    default_results, mixed_results = (
        extract_results(api.ingest_runs(runs)),
        extract_results(api.ingest_runs(other_runs)),
    )
    assert default_results[::2] == mixed_results[::2]
    assert default_results[1::2] != mixed_results[1::2]


def test_signals_and_facts_are_independent_of_batching(api, tenant):
    rng = random.Random(2)
    runs = make_varied_runs(tenant, 620, seed=2)
    for run in rng.sample(runs, 60):
        run |= rng.choice([{"max_observations": 30}, {"sliding_window_days": 0.5}, FAILED])
    single_batch, split_batches, start = api.ingest_runs(runs), [], 0
    while start < len(runs):
        size = 1 if start < 40 else rng.choice([1, 1, 2, 7, 33])
        split_batches += api.ingest_runs(
            [run | {"workflow_id": "other"} for run in runs[start : start + size]]
        )
        start += size
    assert extract_results(single_batch) == extract_results(split_batches)
    assert sum(bool(assessment["signals"]) for assessment in single_batch) > 20
    query = """select to_jsonb(f) - 'fact_id' - 'workflow_id' as fact from aether_facts as f
        where tenant_id = %s and workflow_id = %s order by dimension, subject, value"""
    assert api.execute_sql(query, tenant, "support") == api.execute_sql(query, tenant, "other")


def test_the_facts_table_is_bounded_and_retains_recent_facts(api, tenant):
    def make_steps(index):
        unique_steps = [make_tool_step(f"tool_{index}_{k}", x=1) for k in range(6)]
        return [make_tool_step("get_order", order=index, region="ca"), *unique_steps]

    assessments = api.ingest_runs([make_run(tenant, index, steps=make_steps(index)) for index in range(600)])
    assert not any(map(is_flagged, assessments))
    query = "select dimension, subject, value, run_count from aether_facts where tenant_id = %s"
    facts = [tuple(row.values()) for row in api.execute_sql(query, tenant)]
    assert sum(subject == "get_order.order" for _, subject, *_ in facts) <= 200
    assert sum(dimension == "tool" for dimension, *_ in facts) == 2000
    assert ("tool", "", "get_order", 600) in facts
    select_groups = (
        "select baseline, group_key from aether.{}"
        " where workflow in (select id from aether.workflows where tenant_id = %s)"
    )
    query = f"{select_groups.format('fact_groups')} except {select_groups.format('facts')}"
    assert api.execute_sql(query, tenant, tenant) == []


def test_a_dry_run_does_not_update_the_baseline(api, tenant):
    api.ingest_runs([make_claim_run(tenant, index) for index in range(5)])
    first, *repeats = [api.observe_run(make_claim_run(tenant, 5, **FAILED), dry_run=True) for _ in range(5)]
    assert is_flagged(first) and repeats == [first] * 4


def test_a_stable_split_between_models_is_not_flagged(api, tenant):
    rng = random.Random(3)
    models = ["small" if rng.random() < 0.1 else "large" for _ in range(500)]
    assessments = api.ingest_runs(
        [make_model_run(tenant, index, model) for index, model in enumerate(models)]
    )
    assert {index for index, assessment in enumerate(assessments) if is_flagged(assessment)} <= {
        models.index("small")
    }


def test_a_rollback_to_an_earlier_model_raises_a_signal(api, tenant):
    models = ["old"] * 20 + ["new"] * 80 + ["old"] * 5
    assessments = api.ingest_runs(
        [make_model_run(tenant, index, model) for index, model in enumerate(models)]
    )
    summaries = {
        index: assessment["signals"][0]["summary"]
        for index, assessment in enumerate(assessments)
        if get_signal_kinds(assessment)
    }
    assert list(summaries) == [20, 100]
    assert summaries[100] == "Model old was used again after a long gap."


def test_a_version_that_differs_on_every_run_raises_no_signal(api, tenant):
    assert not any(
        map(
            get_signal_kinds,
            api.ingest_runs([make_model_run(tenant, index, f"m{index}") for index in range(30)]),
        )
    )


def test_a_small_absolute_change_is_no_regression(api, tenant):
    latencies = [1, 1, 1, 1, 1, 3, 90, 0]
    assert not any(
        map(
            get_signal_kinds,
            api.ingest_runs(
                [make_claim_run(tenant, index, latency_ms=ms) for index, ms in enumerate(latencies)]
            ),
        )
    )


def test_an_unknown_measure_is_not_zero(api, tenant):
    unknown = {"measure_status": {"latency": "unavailable", "tokens": "unavailable", "cost": "unavailable"}}
    runs = [
        make_claim_run(tenant, index, **unknown if index < 20 or index == 24 else {}) for index in range(25)
    ]
    assert not any(map(get_signal_kinds, api.ingest_runs(runs)))
    assert (
        "mean of 1.5 s in the last 4"
        in api.observe_run(make_claim_run(tenant, 25, latency_ms=9e3))["signals"][0]["summary"]
    )


def test_scores_stay_finite_for_extreme_values(api, tenant):
    def make_measured_run(index, amount):
        return make_run(tenant, index, latency_ms=amount, steps=[{"name": "pay", "cost_usd": amount}])

    *unflagged, huge, tiny = api.ingest_runs(
        [make_measured_run(index, amount) for index, amount in enumerate([0, 1e-300, 0, 0, 1e15, 1e-300])]
    )
    assert [assessment["risk_score"] for assessment in [*unflagged, tiny]] == [0] * 5
    assert 0.8 < huge["risk_score"] < 1
