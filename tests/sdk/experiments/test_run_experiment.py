from decimal import Decimal

import pytest

import aether
from aether._experiments.runner import ExperimentPlan, ExperimentRunner, RunQuery
from aether.typed_client import DatasetApi, ExperimentApi
from aether.wire.datasets import MAX_CASE_BYTES
from support.runs import make_run

pytestmark = pytest.mark.usefixtures("configured")

CASES = [{"case_id": number, "input": number, "expected_output": 2 * number} for number in range(12)]


def double_number(number):
    return 2 * number


def test_failed_assertion_names_the_score_and_the_case():
    result = aether.run_experiment("squares", lambda number: number**2, CASES[:4], ["exact_match"])
    assert (result.passed, result.scores) == (False, {"exact_match": 0.5})
    assert repr(result).startswith(
        "<The gate failed; score: exact_match 50.0%, FAILED: short of minimum 100.0%"
    )
    with pytest.raises(AssertionError, match=r"case 3 \('3'\): exact_match 0 \(expected 6, got 9\)"):
        result.assert_passed()


def test_rerun_replaces_the_results_and_applies_a_minimum():
    def run_cases(task):
        return aether.run_experiment(
            "rerun", task, CASES[:4], ["exact_match"], min_score={"exact_match": 0.5}
        )

    assert not run_cases(lambda number: 0)
    assert run_cases(lambda number: number**2)


def test_empty_case_source_keeps_the_existing_experiment(tenant):
    aether.run_experiment("kept", double_number, CASES[:1], workflow_id="support", tenant_id=tenant)
    with aether.Client() as client:
        DatasetApi(client, tenant, "support").create_dataset("empty")
        for cases in ([], "empty"):
            with pytest.raises(ValueError, match="is empty"):
                aether.run_experiment("kept", double_number, cases, workflow_id="support", tenant_id=tenant)
        assert ExperimentApi(client, tenant, "support").get_experiment("kept").result_count == 1


def test_rerun_whose_cases_cannot_be_stored_keeps_the_existing_experiment(api, tenant):
    scope = {"workflow_id": "support", "tenant_id": tenant}
    aether.run_experiment("kept", double_number, CASES[:1], **scope)
    api.ingest_runs([make_run(tenant, input_payload="word " * (MAX_CASE_BYTES // 8))])  # a case has it twice
    plan = ExperimentPlan(name="kept", task=double_number, cases=RunQuery({}, 5), **scope)
    with aether.Client() as client:
        with pytest.raises(ValueError, match="no run is usable"):
            ExperimentRunner(client, plan).prepare_trials()
        experiments = ExperimentApi(client, tenant, "support").list_experiments().items
    assert [(item.name, item.case_count, item.result_count) for item in experiments] == [("kept", 1, 1)]


def test_crashes_regress_against_a_baseline_and_scorer_errors_are_inconclusive():
    def raise_on_most_numbers(number):
        return 2 * number if number < 3 else 1 / 0

    def exact_match(case, output):
        raise KeyError("broken")

    aether.run_experiment("main", double_number, CASES, ["exact_match"]).assert_passed()
    crashed = aether.run_experiment("crash", raise_on_most_numbers, CASES, ["exact_match"], baseline="main")
    assert (crashed.gate.exit_status, crashed.scores, len(crashed.problems)) == (3, {"exact_match": 0.25}, 9)
    assert "ZeroDivisionError" in crashed.format_markdown()
    unscored = aether.run_experiment("unscored", double_number, CASES, [exact_match], baseline="main")
    assert unscored.gate.exit_status == 4 and "KeyError: 'broken'" in str(unscored)
    assert "no real difference" not in str(unscored)
    steps = next(metric for metric in crashed.gate.metrics if metric.metric == "steps")
    assert steps.runs_b == 3


def test_scorer_reads_a_case_by_key_and_an_ungated_score_is_reported():
    def compute_ratio(case, output):
        return output / case["expected_output"] * case["metadata"].get("weight", 1)

    result = aether.run_experiment("ratio", lambda number: number, CASES[1:3], [compute_ratio])
    assert result.passed and "score: compute_ratio 0.5, not gated" in str(result)


def test_task_and_scorer_get_the_original_objects():
    def is_expected(case, output):
        return output == case.expected_output

    cases = [{"input": {"amount": Decimal("0.1"), "password": "x"}, "expected_output": (Decimal("0.2"), "x")}]
    result = aether.run_experiment(
        "objects", lambda p: (2 * p["amount"], p["password"]), cases, [is_expected]
    )
    assert result.scores == {"is_expected": 1}


@pytest.mark.parametrize(
    ("cases", "expected_message"),
    [
        ([], "needs a case"),
        (["question"], "must be a dict with the key 'input'"),
        ([{"input": 1, "expected_ouput": 2}], "expected_output"),
        ([{"input": 1}, {"input": 1}], "repeats an earlier input"),
    ],
)
def test_invalid_cases_are_rejected(cases, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        aether.run_experiment("invalid", double_number, cases)
