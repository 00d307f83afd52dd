import json

from aether.wire.experiments import ExperimentDefinition, ResultScore
from aether_stack.cli import main
from support.experiments import create_apis, make_result, make_session_runs


def run_dataset_command(action, tenant, *arguments):
    return main.main(["dataset", action, tenant, "support", *map(str, arguments)])


def test_an_edited_csv_export_updates_its_cases_and_keeps_their_recordings(
    api, tenant, configured, tmp_path, capsys
):
    api.ingest_runs(make_session_runs(tenant, "Refund?", "No.", scores={"thumbs": False}))
    api.ingest_runs(make_session_runs(tenant, "Hello", "Hi.", first_number=1))
    assert run_dataset_command("add", tenant, "bad", "--score", "thumbs<1", "--expected-output", "Maybe") == 0
    assert run_dataset_command("export", tenant, "bad", "-o", tmp_path / "bad.csv") == 0
    edited = (tmp_path / "bad.csv").read_bytes().replace(b"Maybe", b"Yes") + b",new,a\r\n,new,b\r\n"
    (tmp_path / "bad.csv").write_bytes(edited)
    capsys.readouterr()

    assert [run_dataset_command("import", tenant, "bad", tmp_path / "bad.csv") for _ in range(2)] == [0, 0]

    assert capsys.readouterr().out.splitlines() == [
        "bad: 2 added, 1 updated, 0 unchanged.",
        "bad: 0 added, 0 updated, 3 unchanged.",
    ]
    assert run_dataset_command("show", tenant, "bad", "--json") == 0
    cases = json.loads(capsys.readouterr().out)
    assert [(case["expected_output"], case["has_recording"]) for case in cases] == [
        ("Yes", True),
        ("a", False),
        ("b", False),
    ]
    assert run_dataset_command("add", tenant, "bad", "absent") == 1
    assert run_dataset_command("add", tenant, "bad") == 1


def test_a_workflows_export_has_its_datasets_and_experiments(api, create_api, tenant, monkeypatch, tmp_path):
    datasets, experiments = create_apis(api, tenant)
    runs = make_session_runs(
        tenant, "Refund?", "No.", "Why?", "Policy.", session_id="s", scores={"thumbs": 0}
    )
    api.ingest_runs(runs)
    datasets.create_dataset("empty", "nothing yet")
    datasets.add_runs("d")
    for name, baseline in (("fix", None), ("main", None), ("fix", "main")):
        experiments.create_experiment(
            ExperimentDefinition(name=name, dataset="d", baseline=baseline), restart=True
        )
        result = make_result("run-1", {"answer": name}, runs=runs, exact=True)
        result.recorded_scores = {"exact": ResultScore(value=False, reason="differs")}
        experiments.add_results(name, [result])
    target, path = create_api(), str(tmp_path / "export.jsonl")

    for deployment, arguments in (
        (api, ["export", tenant, "support", "-o", path]),
        (target, ["observe", path]),
    ):
        for name, value in deployment.get_environment().items():
            monkeypatch.setenv(name, value)
        assert main.main(arguments) == 0

    imported_datasets, imported_experiments = create_apis(target, tenant)
    assert imported_datasets.get_dataset("empty").description == "nothing yet"
    assert imported_datasets.get_case("d", "run-1") == datasets.get_case("d", "run-1")
    for name in ("fix", "main"):
        assert imported_experiments.get_experiment(name) == experiments.get_experiment(name)
        assert imported_experiments.get_case_detail(name, "run-1") == experiments.get_case_detail(
            name, "run-1"
        )
    for view in ("dataset_cases", "experiment_results", "experiment_scores"):
        query = f"select * from aether_{view} as v where tenant_id = %s order by v::text"
        assert target.execute_sql(query, tenant) == api.execute_sql(query, tenant) != []
    record = {"tenant_id": tenant, "workflow_id": "support", "name": "d"}
    response = api.create_role_client("agent", tenant).post("/api/ingest", json={"datasets": [record]})
    assert response.json()["rejected"][0]["code"] == "permission_denied"
