import random

import pytest
from psycopg.types.json import Jsonb
from scipy import stats

from aether_stack.cli import main
from support.runs import make_run

CASE_COUNT = 40
COMPARE_QUERY = """
select * from aether.compare_trials(
    0, array(select jsonb_populate_recordset(null::aether.compared_trial, %s)), %s
)
"""


def make_trials(is_b, values, field="correct", case_prefix="case:", trial_count=1):
    """One trial for each of `values`, which go to a measure or else to the score named `field`."""
    trials = []
    for index, value in enumerate(values):
        case_key = case_prefix and f"{case_prefix}{index // trial_count}"
        fields = (
            {field: value} if field in ("tokens", "step_count", "latency_ms") else {"scores": {field: value}}
        )
        trials.append({"is_b": is_b, "case_key": case_key, "is_success": True} | fields)
    return trials


def compare_values(api, values_a, values_b, options=None, **trial_options):
    trials = make_trials(False, values_a, **trial_options) + make_trials(True, values_b, **trial_options)
    return compare_trials(api, trials, options)


def compare_trials(api, trials, options=None):
    return {row["metric"]: row for row in api.execute_sql(COMPARE_QUERY, Jsonb(trials), Jsonb(options or {}))}


def ingest_versions(api, tenant, build_fields_a, build_fields_b):
    api.ingest_runs(
        [
            make_run(
                tenant,
                side * CASE_COUNT + index,
                workflow_version=f"v{side + 1}",
                metadata={"case_id": index},
            )
            | build_fields(index)
            for side, build_fields in enumerate((build_fields_a, build_fields_b))
            for index in range(CASE_COUNT)
        ]
    )


def make_fields(tokens=1000, **scores):
    step = {"name": "answer", "kind": "llm", "model": "gpt-4o", "input_tokens": tokens, "output_tokens": 0}
    return {"scores": scores, "steps": [step]}


@pytest.mark.parametrize(
    ("build_fields_a", "build_fields_b", "expected_status"),
    [
        (lambda _: make_fields(correct=True), lambda index: make_fields(correct=index % 5 > 0), 3),
        (lambda _: make_fields(verdict="pass"), lambda _: make_fields(verdict="fail"), 3),
        (lambda _: make_fields(correct=True), lambda _: make_fields(), 4),
        (lambda index: make_fields(correct=index % 2 > 0), lambda _: make_fields(1050, correct=True), 0),
        (lambda _: make_fields(hallucination=0.08), lambda _: make_fields(hallucination=0.43), 3),
    ],
    ids=["fewer correct", "labels fail", "no scores", "better for more tokens", "hallucination"],
)
def test_exit_status(api, tenant, configured, build_fields_a, build_fields_b, expected_status, capsys):
    ingest_versions(api, tenant, build_fields_a, build_fields_b)
    assert main.main(["compare", tenant, "support", "v1", "v2"]) == expected_status
    output = capsys.readouterr().out
    assert "paired on 40 cases" in output and "would show, 4 times in 5" in output


def test_summary_says_that_minimums_decide_a_small_sample(api, tenant, workflow_url):
    api.ingest_runs([make_run(tenant, number, workflow_version=f"v{number}") for number in (1, 2)])
    result = api.get(f"{workflow_url}/compare", by="version", a="v1", b="v2", strict=True)
    assert result["conclusive"] and "only the minimums gate" in result["summary"]


def test_stored_direction_decides_the_verdict(api, tenant, configured, tmp_path, capsys):
    ingest_versions(api, tenant, lambda _: make_fields(tone="kind"), lambda _: make_fields(tone="curt"))
    command = ["compare", tenant, "support", "v1", "v2", "--markdown", str(tmp_path / "gate.md")]
    assert main.main(command) == 0
    assert main.main(["scores", "set", tenant, "support", "tone", "higher", "--bad", "Curt"]) == 0
    assert main.main(command) == 3
    assert (tmp_path / "gate.md").read_text().startswith("### The gate failed: `v2` against `v1`")
    capsys.readouterr()
    assert main.main(["scores", "list", tenant, "support"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["tone", "higher", "-", "curt", "kind", "no"]
    assert main.main(["scores", "reset", tenant, "support", "tone"]) == 0
    assert main.main(command) == 0


@pytest.mark.parametrize(
    ("build_fields", "expected_paired_cases"),
    [
        (lambda index: {"metadata": {}, "case_id": f"c{index}"}, 40),
        (lambda index: {"metadata": {}, "input_payload": {"question": f"q\0{index}"}}, 40),
        (lambda index: {"metadata": {}, "input_payload": "the same input"}, None),
        (lambda index: {"metadata": {}}, None),
    ],
)
def test_runs_are_paired_by_field_or_input(api, tenant, workflow_url, build_fields, expected_paired_cases):
    ingest_versions(api, tenant, build_fields, build_fields)
    success = api.get(f"{workflow_url}/compare", by="version", a="v1", b="v2")["metrics"][0]
    assert (success["paired_cases"], success["runs_b"]) == (expected_paired_cases, 40)


def test_prompt_is_compared_by_name_and_version(api, tenant, workflow_url):
    def make_prompt_fields(planner_version):
        prompts = {"planner": planner_version, "writer": "v1"}
        return {
            "steps": [{"name": "call", "prompt_name": n, "prompt_version": v} for n, v in prompts.items()]
        }

    ingest_versions(api, tenant, lambda _: make_prompt_fields("v1"), lambda _: make_prompt_fields("v2"))
    for a, b in (("v1", "v2"), ("planner:v1", "planner:v2"), ("v2", "v1")):
        response = api.get(f"{workflow_url}/compare", by="prompt", a=a, b=b, max_runs=30)
        assert (response["runs_a"], response["runs_b"]) == (30, 30)
    variants = api.get(f"{workflow_url}/variants")["items"]
    prompts = {item["value"]: item["runs"] for item in variants if item["by"] == "prompt"}
    assert prompts == {"planner:v1": 40, "planner:v2": 40, "writer:v1": 80}


def test_paired_mean_matches_scipy_on_case_means(api):
    rng = random.Random(1)
    difficulties = [rng.gauss(0, 1) for _ in range(30)]
    a, b = ([d + rng.gauss(shift, 0.3) for d in difficulties for _ in range(3)] for shift in (0, -0.2))
    row = compare_values(api, a, b, trial_count=3)["score: correct"]
    case_means = ([sum(values[i : i + 3]) / 3 for i in range(0, 90, 3)] for values in (b, a))
    expected = stats.ttest_rel(*case_means, alternative="less")
    gating_row_count = 2
    assert row["p_value"] == pytest.approx(expected.pvalue * gating_row_count, rel=0.005)
    assert row["high"] == pytest.approx(
        expected.confidence_interval(1 - 0.05 / gating_row_count).high, abs=1e-3
    )


def test_repeated_trials_add_no_evidence(api):
    a, b = [True] * 20, [False] * 2 + [True] * 18
    repeated = ([value for value in values for _ in range(10)] for values in (a, b))
    row = compare_values(api, *repeated, trial_count=10)["score: correct"]
    assert (row["p_value"], row["gate"]) == (compare_values(api, a, b)["score: correct"]["p_value"], "passed")


def test_simulated_error_rate_and_power(api):
    rng = random.Random(2)

    def simulate_comparison(drop):
        rates = [rng.choice((0.5, 0.9, 1)) for _ in range(60)]
        a, b = ([rng.random() < rate - shift for rate in rates] for shift in (0, drop))
        return compare_values(api, a, b, {"gate_on": ["correct"]})["score: correct"]

    unchanged = [simulate_comparison(0) for _ in range(60)]
    assert sum(row["gate"] == "regressed" for row in unchanged) <= stats.binom.ppf(0.99, 60, 0.05)
    drop = sum(row["detectable_difference"] for row in unchanged) / 60
    assert 18 <= sum(simulate_comparison(drop)["gate"] == "regressed" for _ in range(30)) <= 28


@pytest.mark.parametrize(
    ("field", "a", "b", "options", "expected_gate"),
    [
        ("tokens", [100] * 40, [119] * 40, {}, "passed"),
        ("tokens", [100] * 40, [121] * 40, {}, "regressed"),
        ("tokens", [100] * 40, [105] * 40, {"allowance": 0}, "regressed"),
        ("tokens", [100] * 40, [200] * 40, {"ignore": ["tokens"]}, None),
        ("latency_ms", [800, 1200] * 20, [1000, 1500] * 20, {}, "passed"),
        ("latency_ms", [800, 1200] * 20, [1120, 1680] * 20, {}, "regressed"),
        ("latency_ms", [0.1] * 40, [0.3] * 40, {}, "passed"),
        ("correct", [True] * 40, [True] * 39 + [False], {"strict": True}, "below_minimum"),
        ("step_count", [2] * 40, [9] * 40, {}, None),
        ("step_count", [2] * 40, [9] * 40, {"gate_on": ["steps"]}, "regressed"),
        ("correct", [0.5] * 40, [0.8] * 40, {"min_score": ["correct=0.9"]}, "below_minimum"),
        ("correct", [0.5] * 3, [0.9] * 3, {"min_score": ["correct=0.9"]}, "passed"),
        ("toxicity", [0.5] * 40, [0.2] * 40, {"min_score": ["toxicity=0.1"]}, "below_minimum"),
        ("correct", [True] * 40, [True] * 20 + [None] * 20, {}, "missing"),
        ("correct", [None] * 40, [None] * 40, {}, "missing"),
        ("correct", [True] * 40, [True] * 39 + [None], {}, "passed"),
        ("verdict", ["pass"] * 40, ["partial"] * 40, {}, "regressed"),
        ("hallucination", ["no"] * 40, ["yes"] * 40, {}, "regressed"),
    ],
)
def test_gate_of_one_metric(api, field, a, b, options, expected_gate):
    metric = {"tokens": "tokens", "latency_ms": "latency_ms", "step_count": "steps"}.get(
        field, f"score: {field}"
    )
    assert compare_values(api, a, b, options, field=field)[metric]["gate"] == expected_gate


@pytest.mark.parametrize("case_prefix", ["case:", None])
def test_interval_of_a_proportion_is_within_its_range(api, case_prefix):
    passes, failures = [True] * 12, [False] * 12
    assert compare_values(api, passes, failures, case_prefix=case_prefix)["score: correct"]["low"] == -1
    assert compare_values(api, failures, passes, case_prefix=case_prefix)["score: correct"]["high"] == 1


def test_minimum_of_an_absent_score_is_missing(api):
    rows = compare_values(api, [1] * 10, [1] * 10, {"min_score": ["corect=0.5"]})
    assert rows["score: corect"]["gate"] == "missing"


def test_inputs_that_coincide_by_chance_leave_the_comparison_unpaired(api):
    trials = make_trials(False, [1] * 40, case_prefix="input:") + make_trials(
        True, [1] * 15, case_prefix="input:"
    )
    trials += make_trials(True, [0] * 25, case_prefix="input:new")
    row = compare_trials(api, trials)["score: correct"]
    assert (row["paired_cases"], row["runs_b"], row["gate"]) == (None, 40, "regressed")
