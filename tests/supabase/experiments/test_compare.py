import random

import pytest
from scipy import stats

from aether_stack.cli import main
from support.runs import make_run, make_tool_step


def generate_runs(
    tenant, rng, version, count, first_index=0, success_rate=0.9, latency_factor=1, refund_rate=0.2, **fields
):
    runs = []
    for index in range(first_index, first_index + count):
        steps = [{"name": "plan", "kind": "llm", "model": f"model {version}"}]
        steps += [make_tool_step(name) for name in "abcdef" if rng.random() < 0.4]
        steps += [make_tool_step("refund")] * (rng.random() < refund_rate)
        outcome = {"status": "success" if rng.random() < success_rate else "failed", "steps": steps}
        outcome |= {"latency_ms": latency_factor * rng.lognormvariate(7, 0.7), "workflow_version": version}
        scores = {"reward": rng.gauss(0.5, 0.1), "tone": rng.choice(["kind", "curt"])}
        runs.append(make_run(tenant, index, **outcome | {"scores": scores} | fields))
    return runs


def ingest_batches(api, *batches):
    for runs in batches:
        assert api.post("/api/ingest", {"runs": runs})["accepted"] == len(runs)


def get_metrics_by_name(response):
    return {row["metric"]: row for row in response["metrics"]}


@pytest.mark.parametrize("degrees_of_freedom", [9, 30, 1e6])
@pytest.mark.parametrize("tail", [0.4, 0.025, 1e-3, 1e-5])
def test_student_t_matches_scipy(api, degrees_of_freedom, tail):
    t = float(stats.t.isf(tail, degrees_of_freedom))
    query = "select aether.compute_student_tail(%s, %s) as tail, aether.compute_student_quantile(%s, %s) as t"
    assert api.execute_sql(query, t, degrees_of_freedom, tail, degrees_of_freedom) == [
        pytest.approx({"tail": tail, "t": t}, rel=0.01)
    ]


def test_mean_gets_welch_interval_with_bonferroni_correction(api, tenant, workflow_url):
    rng = random.Random(1)
    old, new = (
        generate_runs(tenant, rng, "v1", 60),
        generate_runs(tenant, rng, "v2", 60, 60, latency_factor=1.8),
    )
    ingest_batches(api, old, new)
    response = api.get(f"{workflow_url}/compare", by="version", a="v1", b="v2")
    comparisons = sum(row["gate"] is not None for row in response["metrics"])
    welch = stats.ttest_ind(*([run["latency_ms"] for run in runs] for runs in (new, old)), equal_var=False)
    latency = get_metrics_by_name(response)["latency_ms"]
    assert latency["p_value"] == pytest.approx(welch.pvalue / 2 * comparisons, rel=0.005)
    assert (latency["low"], latency["high"]) == pytest.approx(
        tuple(welch.confidence_interval(1 - 2 * 0.05 / comparisons)), rel=0.005
    )


def test_regression_is_reported_by_api_sql_and_exit_status(api, tenant, workflow_url, configured, capsys):
    rng = random.Random(2)
    regressed_runs = generate_runs(
        tenant, rng, "it's v2", 200, 200, success_rate=0.6, latency_factor=0.5, refund_rate=0.7
    )
    ingest_batches(api, generate_runs(tenant, rng, "v1", 200), regressed_runs)
    response = api.get(f"{workflow_url}/compare", by="model", a="model v1", b="model it's v2")
    verdicts = {metric: row["verdict"] for metric, row in get_metrics_by_name(response).items()}
    expected = {"success_rate": "worse", "latency_ms": "better", "tool: refund": "changed"}
    expected |= dict.fromkeys(["score: reward", "score: tone = kind", "tool: a"], "no_difference")
    assert verdicts.items() >= expected.items()
    assert "tokens" not in verdicts

    query = "select metric, verdict from aether_compare(%s, 'support', 'version', 'v1', %s)"
    assert {row["metric"]: row["verdict"] for row in api.execute_sql(query, tenant, "it's v2")} == verdicts
    assert main.main(["compare", tenant, "support", "v1", "it's v2"]) == 3
    assert "is worse on success rate" in capsys.readouterr().out
    variants = api.get(f"{workflow_url}/variants")["items"]
    assert [(item["value"], item["runs"]) for item in variants if item["by"] == "version"] == [
        ("v1", 200),
        ("it's v2", 200),
    ]


def test_unchanged_traffic_has_few_false_positives_at_any_split(api, tenant, workflow_url):
    runs = generate_runs(tenant, random.Random(3), "v1", 600)
    ingest_batches(api, runs)
    false_positive_count = 0
    for split_index in range(15, 600, 30):
        split_time = runs[split_index]["started_at"]
        periods = {"a": f"/{split_time}", "b": f"{split_time}/"}
        response = api.get(f"{workflow_url}/compare", by="period", confidence=0.99, **periods)
        assert (response["runs_a"], response["runs_b"]) == (split_index, 600 - split_index)
        false_positive_count += any(row["verdict"] in ("worse", "changed") for row in response["metrics"])
    assert false_positive_count <= 1


def test_constant_metrics_differ_only_when_their_values_differ(api, tenant, workflow_url):
    rng, constant_fields = random.Random(4), {"steps": [make_tool_step("a")]}
    ingest_batches(
        api,
        generate_runs(
            tenant, rng, "v1", 12, **constant_fields, latency_ms=1000, scores={"errors": 0.1, "fee": 0.1}
        ),
        generate_runs(
            tenant, rng, "v2", 37, 12, **constant_fields, latency_ms=1001, scores={"errors": 0.3, "fee": 0.1}
        ),
    )
    metrics = get_metrics_by_name(
        api.get(f"{workflow_url}/compare", by="version", a="v1", b="v2", lower_is_better="errors")
    )
    assert [
        metrics[metric]["verdict"] for metric in ("steps", "score: fee", "latency_ms", "score: errors")
    ] == [
        "no_difference",
        "no_difference",
        "negligible",
        "worse",
    ]


def test_too_few_runs_and_unknown_variant_exit_nonzero(api, tenant, configured, capsys):
    rng = random.Random(5)
    ingest_batches(api, generate_runs(tenant, rng, "v1", 30), generate_runs(tenant, rng, "v2", 1, 30))
    assert main.main(["compare", tenant, "support", "v1", "v2"]) == 4
    assert main.main(["compare", tenant, "support", "v1", "v22"]) == 1
    assert "b: no run has the version 'v22'" in capsys.readouterr().err


def test_tolerance_of_a_high_success_rate_is_relative_to_failures(api, tenant, workflow_url):
    def make_variant_run(index):
        status = "failed" if index % 2 and index < 60 else "success"
        return make_run(tenant, index, workflow_version=f"v{index % 2}", status=status, steps=[])

    ingest_batches(
        api,
        *(
            [make_variant_run(index) for index in range(first_index, first_index + 1000)]
            for first_index in range(0, 4000, 1000)
        ),
    )
    success = get_metrics_by_name(api.get(f"{workflow_url}/compare", by="version", a="v0", b="v1"))[
        "success_rate"
    ]
    assert (success["value_b"], success["verdict"]) == (0.985, "worse")


def test_decision_and_transition_metrics_have_readable_names(api, tenant, workflow_url):
    def make_variant_run(index):
        step = make_tool_step(f"t{index % 2}") | {"decision_name": "route", "decision_value": f"r{index % 2}"}
        return make_run(tenant, index, workflow_version=f"v{index % 2}", steps=[step])

    ingest_batches(api, [make_variant_run(index) for index in range(20)])
    metrics = get_metrics_by_name(api.get(f"{workflow_url}/compare", by="version", a="v0", b="v1"))
    assert metrics.keys() >= {"decision: route = r1", "tool_transition: (start) → t1"}


def test_tiny_score_does_not_underflow(api, tenant, workflow_url):
    runs = [
        make_run(tenant, index, workflow_version=f"v{index % 2}", scores={"p": index * 1e-200})
        for index in range(40)
    ]
    ingest_batches(api, runs)
    assert (
        get_metrics_by_name(api.get(f"{workflow_url}/compare", by="version", a="v0", b="v1"))["steps"][
            "verdict"
        ]
        == "no_difference"
    )


@pytest.mark.parametrize(
    ("a", "expected_message"),
    [(a, "not a period") for a in ("x/y", "2026-01-01", "2026-02-01/2026-01-01")] + [("/", "overlap")],
)
def test_invalid_period_is_rejected_with_its_cause(api, tenant, workflow_url, a, expected_message):
    ingest_batches(api, [make_run(tenant)])
    response = api.admin.get(f"{workflow_url}/compare", params={"by": "period", "a": a, "b": "2026-03-01/"})
    assert response.status_code == 422 and expected_message in response.json()["detail"]


@pytest.mark.parametrize(
    ("by", "a", "b"), [("version", "v0", "v1"), ("period", "/2026-04-01T04:00Z", "2026-04-01T04:00Z/")]
)
def test_environment_filters_both_variants(api, tenant, workflow_url, by, a, b):
    fields = [
        {"workflow_version": f"v{index % 2}", "environment": "test" if index % 3 else "prod"}
        for index in range(48)
    ]
    ingest_batches(api, [make_run(tenant, index, **fields[index]) for index in range(48)])
    response = api.get(f"{workflow_url}/compare", by=by, a=a, b=b, environment="prod")
    assert (response["runs_a"], response["runs_b"]) == (8, 8)
