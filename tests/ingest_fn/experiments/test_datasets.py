import json

import pytest

from aether.client import ApiError
from aether.typed_client import iterate_items
from aether.wire.datasets import MAX_CASE_BYTES, Case, CaseChange, RunSelection
from aether.wire.experiments import ExperimentDefinition
from aether_ingest.experiments import cases
from support.experiments import create_apis, make_result, make_session_runs
from support.runs import make_run

TEXTS = [f"{text} {'and more words ' * 10}".strip() for text in ("Refund?", "Which order?", "W17", "Done.")]


def count_rows(api, tenant, table):
    query = f"select from aether.{table} join aether.workflows w on w.id = workflow where tenant_id = %s"
    return len(api.execute_sql(query, tenant))


def test_a_search_makes_one_case_of_each_session_with_each_message_once(api, tenant):
    datasets, _ = create_apis(api, tenant)
    session = make_session_runs(tenant, *TEXTS, session_id="s", user_id="ann", scores={"quality": 0.5})
    api.ingest_runs(
        [*session, make_run(tenant, 5, input_payload={"b": 1, "a": 2}), make_run(tenant, 6, tags=["x"])]
    )

    assert datasets.add_runs("bad", until=make_run(tenant, 6)["started_at"]).added == 2
    assert datasets.add_runs("bad", user_id=["ann"]).model_dump(include={"added", "unchanged"}) == {
        "added": 0,
        "unchanged": 1,
    }

    single, conversation = datasets.list_cases("bad", recordings=True).items
    assert list(single.input) == ["b", "a"]
    assert (conversation.case_id, conversation.input, conversation.turns) == ("run-1", TEXTS[0], TEXTS[::2])
    assert (conversation.source.output, conversation.source.scores) == (TEXTS[3], {"quality": 0.5})
    assert [run.steps[0].input_payload for run in conversation.expand_runs()] == [
        run["steps"][0]["input_payload"] for run in session
    ]
    assert json.dumps(conversation.recording.values).count(TEXTS[0]) == 1


def test_runs_are_added_by_id_and_a_missing_one_is_reported(api, tenant):
    datasets, _ = create_apis(api, tenant)
    api.ingest_runs(make_session_runs(tenant, *TEXTS, session_id="s"))
    selection = RunSelection(run_ids=["run-1", "absent"], include_session=False, expect_recorded_output=True)

    addition = datasets.add_runs("a/b", selection)

    assert (addition.added, [(item.case_id, item.code) for item in addition.skipped]) == (
        1,
        [("absent", "not_found")],
    )
    case = datasets.get_case("a/b", "run-1")
    assert (case.source.run_ids, case.expected_output) == (["run-1"], TEXTS[3])
    assert datasets.add_runs("a/b", RunSelection(run_ids=["run-1"], expected_output="No.")).updated == 1
    assert datasets.get_case("a/b", "run-1").expected_output == "No."


def test_an_experiment_keeps_the_cases_that_it_ran(api, tenant):
    datasets, experiments = create_apis(api, tenant)
    datasets.add_cases("d", [Case(case_id=name, input=name, expected_output=1) for name in "cba"])
    experiments.create_experiment(ExperimentDefinition(name="e", dataset="d"))

    changed = datasets.update_case("d", "c", CaseChange(expected_output=None))
    datasets.delete_case("d", "b")

    assert (changed.input, changed.expected_output) == ("c", None)
    assert [case.case_id for case in iterate_items(datasets.list_cases, "d", limit=1)] == ["c", "a"]
    datasets.delete_dataset("d")
    assert [(case.case_id, case.expected_output) for case in experiments.list_cases("e").items] == [
        ("c", 1),
        ("b", 1),
        ("a", 1),
    ]
    experiments.delete_experiment("e")
    assert count_rows(api, tenant, "case_versions") == 0


def test_cases_are_masked_bounded_and_idempotent(api, tenant, monkeypatch):
    datasets, _ = create_apis(api, tenant)
    batch = [
        Case(input={"password": "hunter2", "text": "a\0b"}),
        Case(case_id="big", input="x" * MAX_CASE_BYTES),
    ]

    first, second = datasets.add_cases("d", batch), datasets.add_cases("d", batch[:1])

    assert (first.added, first.skipped[0].code, second.unchanged) == (1, "payload_too_large", 1)
    assert "hunter2" not in datasets.list_cases("d").model_dump_json()
    monkeypatch.setattr(cases, "MAX_CASES", 1)
    with pytest.raises(ApiError, match="more than 1 cases"):
        datasets.add_cases("d", [Case(input=2)])
    with pytest.raises(ApiError) as error:
        datasets.add_cases(" ", [Case(input=2)])
    assert error.value.status == 422


@pytest.mark.parametrize("deleted_path", ["/workflows/{}/support/runs/run-0", "/tenants/{}/users/ann"])
def test_a_case_outlives_retention_and_goes_with_its_run_or_user(api, tenant, deleted_path):
    datasets, experiments = create_apis(api, tenant)
    runs = make_session_runs(tenant, *TEXTS, session_id="s", user_id="ann")
    api.ingest_runs([*runs, make_run(tenant, 5, user_id="bob")])
    datasets.add_runs("d")
    experiments.create_experiment(ExperimentDefinition(name="e", dataset="d"))
    experiments.add_results("e", [make_result("run-1", runs=runs, exact=True), make_result("run-5")])
    api.put(f"/tenants/{tenant}/retention", {"days": 1})
    api.run_jobs()
    assert count_rows(api, tenant, "runs") == 0
    exported = datasets.get_case("d", "run-1")
    assert len(exported.expand_runs()) == 2

    api.admin.delete(deleted_path.format(tenant)).raise_for_status()

    assert [case.case_id for case in datasets.list_cases("d").items] == ["run-5"]
    assert [result.case_id for result in experiments.list_results("e").items] == ["run-5"]
    assert (count_rows(api, tenant, "case_versions"), count_rows(api, tenant, "experiment_scores")) == (1, 0)
    assert datasets.add_cases("d", [exported]).skipped[0].code == "record_deleted"
