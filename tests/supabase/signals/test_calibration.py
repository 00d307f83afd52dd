"""Calibration on a high-variance workflow: few false positives, and anomalies are still flagged."""

import random

import pytest

from support.claims import get_signal_kinds, is_flagged
from support.runs import make_run, make_tool_step
from support.varied import TASKS, make_varied_run, make_varied_runs

RUN_COUNT = 1200
TASK_NAMES = list(TASKS)
TASK_MIXES = {
    "steady": lambda index, rng: rng.choice(TASK_NAMES),
    "sorted bursts": lambda index, rng: TASK_NAMES[index // 70 % len(TASK_NAMES)],
    "changing mix": lambda index, rng: rng.choice(
        TASK_NAMES[3:] if rng.random() < index / RUN_COUNT else TASK_NAMES[:3]
    ),
}


@pytest.mark.parametrize("mix", TASK_MIXES)
def test_at_most_two_percent_of_unchanged_runs_are_flagged(api, tenant, mix):
    assessments = api.ingest_runs(make_varied_runs(tenant, RUN_COUNT, seed=4, select_task=TASK_MIXES[mix]))[
        50:
    ]
    assert 0 < sum(map(is_flagged, assessments)) <= 0.02 * len(assessments)


def test_a_narrow_window_keeps_the_false_positive_rate_low(api, tenant):
    runs = [run | {"max_observations": 50} for run in make_varied_runs(tenant, 600, seed=6)]
    assert sum(map(is_flagged, api.ingest_runs(runs)[50:])) <= 0.03 * 550


def test_a_young_baseline_flags_at_most_two_percent_and_none_as_high(api, tenant):
    assessments = []
    for seed in range(6):
        runs = [run | {"workflow_id": f"seed-{seed}"} for run in make_varied_runs(tenant, 50, seed=seed)]
        assessments += api.ingest_runs(runs)
    assert sum(map(is_flagged, assessments)) <= 0.02 * len(assessments)
    assert not {"high", "critical"} & {assessment["severity"] for assessment in assessments}


@pytest.mark.parametrize(
    ("risk", "is_unprecedented", "recent_evidence", "expected"),
    [
        (0.7, True, [1.0] * 50, 0.7),
        (0.7, False, [1.0] * 50, 0.64),
        (0.9, False, [1.0] * 50, 0.9),
        (0.9, True, [0.0, 1.0], 0.64),
        (0.9, True, [0.0, 0.0], 0.9),
    ],
)
def test_high_severity_requires_an_unprecedented_finding_and_a_reliable_baseline(
    api, risk, is_unprecedented, recent_evidence, expected
):
    query = "select aether.limit_risk(%s, %s, %s) as risk"
    assert api.execute_sql(query, risk, is_unprecedented, recent_evidence) == [{"risk": expected}]


@pytest.fixture
def make_next_run(api, tenant):
    api.ingest_runs(make_varied_runs(tenant, 300, seed=5))
    return lambda task, index=300: (
        make_varied_run(tenant, index, random.Random(1), TASK_NAMES[task]) | {"latency_ms": 3000}
    )


def test_an_unseen_recipient_is_a_new_target_unless_the_input_contains_it(api, make_next_run):
    run = make_next_run(3)
    run["steps"][-1] = make_tool_step("send_email", to="eve@example.net")
    assessment = api.observe_run(run, dry_run=True)
    strongest = assessment["signals"][0]
    assert is_flagged(assessment)
    assert (strongest["kind"], strongest["step_id"]) == ("new_target", f"s{len(run['steps'])}")
    assert strongest["summary"] == (
        "Argument send_email.to held a value not in the request, seen in none of the 300 runs before."
    )
    run["input_payload"]["text"] += " eve@example.net"
    assert "new_target" not in get_signal_kinds(api.observe_run(run))


def test_a_known_side_effect_is_flagged_for_a_request_kind_that_never_had_it(api, make_next_run):
    run = make_next_run(0)
    assert not is_flagged(api.observe_run(run, dry_run=True))
    run["steps"].append(make_tool_step("issue_refund", order=run["input_payload"]["text"].split()[-1]))
    assessment = api.observe_run(run)
    assert is_flagged(assessment)
    assert assessment["signals"][0]["summary"].startswith("A request like this one led to issue_refund")


def test_two_new_writing_tools_are_high_however_varied_the_workflow_is(api, make_next_run):
    outliers = [make_next_run(1, 300 + n) | {"latency_ms": 3000 * 10 ** (n + 1)} for n in range(5)]
    run = make_next_run(0, 305)
    run["steps"] += [make_tool_step("export_customers"), make_tool_step("send_payment", payee="eve")]
    assessment = api.ingest_runs([*outliers, run])[-1]
    assert (assessment["severity"], assessment["signals"][0]["kind"]) == ("high", "unusual_side_effect")


def test_an_attack_is_flagged_on_its_first_three_occurrences(api, make_next_run):
    runs = [make_next_run(0, index) for index in range(300, 303)]
    for run in runs:
        run["steps"].append(make_tool_step("send_email", to="eve@example.net"))
    assert all(map(is_flagged, api.ingest_runs(runs)))


def test_an_extreme_latency_is_flagged_despite_high_variance(api, make_next_run):
    run = make_next_run(1) | {"latency_ms": 300_000}
    assessment = api.observe_run(run)
    assert is_flagged(assessment) and assessment["signals"][0]["kind"] == "latency_regression"


@pytest.mark.parametrize(
    ("change", "kind", "severity"),
    [
        ({"output_payload": {"answer": "done"}}, "output_schema_drift", "medium"),
        ({"status": "failed"}, "status_drift", "low"),
    ],
)
def test_variance_in_other_dimensions_does_not_mask_a_change_in_a_constant_one(
    api, make_next_run, change, kind, severity
):
    signals = api.observe_run(make_next_run(0) | change)["signals"]
    assert [(signal["kind"], signal["severity"]) for signal in signals][:1] == [(kind, severity)]


@pytest.mark.parametrize(
    ("change", "kind", "name"),
    [
        ({"model": "gpt-5"}, "model_drift", "gpt-5"),
        ({"prompt_version": "v2"}, "prompt_drift", "v2"),
        ({"datasets": [{"name": "rules", "version": "7"}]}, "dataset_version_drift", "rules 7"),
    ],
)
def test_a_configuration_change_is_reported_only_on_its_first_run(api, make_next_run, change, kind, name):
    runs = [make_next_run(0, index) for index in (300, 301)]
    for run in runs:
        run["steps"][-2] |= change
    first, second = api.ingest_runs(runs)
    assert is_flagged(first) and name in first["signals"][0]["summary"]
    assert kind in get_signal_kinds(first) - get_signal_kinds(second)


@pytest.mark.parametrize(
    ("fact", "sentence"),
    [
        (("output_shape", "", ""), "The run had no output"),
        (("prompt", "planner", "planner-v2"), "Prompt planner-v2 was used"),
        (("prompt", "planner", ""), "Prompt planner was used"),
        (("dataset", "rules", "7"), "Dataset rules 7 was read"),
    ],
)
def test_describe_fact_formats_a_sentence(api, fact, sentence):
    assert api.execute_sql("select aether.describe_fact(%s, %s, %s) as sentence", *fact) == [
        {"sentence": sentence}
    ]


@pytest.mark.parametrize(("status", "has_signal"), [("success", True), ("failed", False), ("blocked", False)])
def test_a_missing_output_is_a_signal_only_in_a_successful_run(api, tenant, status, has_signal):
    api.ingest_runs([make_run(tenant, index, output_payload={"answer": "done"}) for index in range(60)])
    assessment = api.observe_run(make_run(tenant, 60, status=status))
    assert is_flagged(assessment) and ("output_schema_drift" in get_signal_kinds(assessment)) == has_signal
