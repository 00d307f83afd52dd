import pytest

from aether.client import ApiError
from aether.typed_client import iterate_items
from aether.wire.datasets import Case
from aether.wire.experiments import CaseResult, ExperimentDefinition, ResultScore
from support.experiments import create_apis, make_result
from support.runs import make_run

MODEL_STEP = {"name": "chat", "kind": "llm", "input_tokens": 7, "output_tokens": 3, "cost_usd": 0.25}


def test_results_are_idempotent_and_never_become_production_runs(api, tenant, workflow_url):
    _, experiments = create_apis(api, tenant)
    api.ingest_runs([make_run(tenant, output_payload="old", scores={"thumbs": False})])
    definition = ExperimentDefinition(name="e", trials=2)
    experiments.create_experiment(definition)
    experiments.add_runs("e")
    totals = api.get(f"{workflow_url}/history/totals")
    result = CaseResult(
        case_id="run-0",
        output="new",
        scores={"exact": ResultScore(value=True, reason="equal"), "judge": ResultScore(error="no answer")},
        recorded_scores={"exact": ResultScore(value=False)},
        runs=[make_run("another-tenant", 9, steps=[MODEL_STEP, MODEL_STEP])],
    )

    experiments.add_results("e", [result, result])
    addition = experiments.add_results("e", [result, make_result("run-0", trial=2), make_result("absent")])

    assert (addition.stored, [item.code for item in addition.skipped]) == (
        1,
        ["invalid_request", "not_found"],
    )
    resumed = experiments.create_experiment(definition)
    assert (resumed.result_count, resumed.cost_usd, resumed.is_complete) == (1, 0.5, False)
    detail = experiments.get_case_detail("e", "run-0")
    [stored], [recorded] = detail.results, detail.baseline_results
    assert (stored.input_tokens, stored.step_count, stored.scores["judge"].error) == (14, 2, "no answer")
    assert stored.recording.expand_runs()[0].tenant_id == tenant
    assert (recorded.output, recorded.scores["exact"].value, recorded.scores["thumbs"].value) == ("old", 0, 0)
    assert api.get(f"{workflow_url}/history/totals") == totals
    assert experiments.create_experiment(definition, restart=True).case_count == 0


def test_cases_are_sorted_by_regression_in_each_scores_direction(api, tenant):
    datasets, experiments = create_apis(api, tenant)
    names = ["same", "better", "reworded", "slightly-worse", "label", "crashed", "new", "waiting"]
    datasets.add_cases("d", [Case(case_id=name, input=f"question {name}") for name in names])
    experiments.create_experiment(ExperimentDefinition(name="a", dataset="d"))
    experiments.create_experiment(ExperimentDefinition(name="b", dataset="d", baseline="a"))
    experiments.add_results("a", [make_result(name, hallucination=0.3, grade="pass") for name in names[:6]])
    experiments.add_results(
        "b",
        [
            make_result("same", hallucination=0.3, grade="pass"),
            make_result("better", hallucination=0.0, grade="pass"),
            make_result("reworded", "fine", hallucination=0.3, grade="pass"),
            make_result("slightly-worse", hallucination=0.4, grade="pass"),
            make_result("label", hallucination=0.4, grade="fail"),
            make_result("crashed", status="failed"),
            make_result("new"),
        ],
    )

    changes = list(iterate_items(experiments.list_case_comparisons, "b", limit=3))

    assert [(change.case_id, change.outcome) for change in changes] == [
        *[(name, "regressed") for name in ("label", "crashed", "slightly-worse")],
        ("new", "unpaired"),
        ("reworded", "changed"),
        ("better", "improved"),
        ("same", "unchanged"),
        ("waiting", "pending"),
    ]
    assert changes[0].input_preview == "question label"
    assert [(score.baseline, score.candidate, score.direction) for score in changes[0].scores] == [
        ("pass", "fail", -1),
        (0.3, 0.4, -1),
    ]
    assert experiments.list_case_comparisons("b", outcome="regressed", limit=1).total == 3
    assert [item.name for item in iterate_items(experiments.list_experiments, limit=1)] == ["b", "a"]
    assert len(list(iterate_items(experiments.list_results, "b", limit=2))) == 7
    with pytest.raises(ApiError, match="is the baseline of"):
        experiments.delete_experiment("a")


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"name": "new", "dataset": "absent"}, 404),
        ({"baseline": "absent"}, 404),
        ({"baseline": "e"}, 422),
        ({}, 409),
    ],
)
def test_an_inconsistent_definition_is_rejected(api, tenant, fields, status):
    _, experiments = create_apis(api, tenant)
    experiments.create_experiment(ExperimentDefinition(name="e", trials=2))
    with pytest.raises(ApiError) as error:
        experiments.create_experiment(ExperimentDefinition(**{"name": "e", **fields}))
    assert error.value.status == status
