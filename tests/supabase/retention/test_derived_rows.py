"""Deletion of the rows that evaluators, experiments, monitors and degradation tests derive from a run."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from aether.wire.experiments import ExperimentDefinition
from support.experiments import create_apis, make_result
from support.judge_server import serve_judge
from support.monitored_runs import make_monitor
from support.runs import make_run
from support.stored_rows import find_tables_containing


def make_labelled_run(tenant, index, text):
    """A run of the user `text`. Its label and the reason that the judge gives are `text` too."""
    return make_run(
        tenant,
        index,
        run_id=f"{text}-{index}",
        user_id=text,
        started_at=(datetime.now(UTC) - timedelta(minutes=10 - index)).isoformat(),
        finished_at=None,
        steps=[],
        input_payload=text,
        output_payload=json.dumps({"reason": text, "value": True}),
        scores={"topic": text, "language": "en"},
    )


@pytest.fixture
def populated_api(create_api, tenant, workflow_url):
    with serve_judge() as judge:
        api = create_api(**judge.get_settings())
        api.post(f"{workflow_url}/monitors", make_monitor())
        api.post(f"{workflow_url}/evaluators", {"name": "helpful", "prompt": "Helpful?", "sample_rate": 1})
        api.ingest_runs([make_labelled_run(tenant, 0, "other"), make_labelled_run(tenant, 1, "marker")])
        api.put(f"{workflow_url}/runs/marker-1/feedback", {"scores": {"tone": "marker", "speed": "slow"}})
        api.put(f"{workflow_url}/runs/other-0/feedback", {"scores": {"speed": "slow"}})
        datasets, experiments = create_apis(api, tenant)
        datasets.add_runs("all")
        experiments.create_experiment(ExperimentDefinition(name="first", dataset="all"))
        experiments.add_results("first", [make_result("marker-1", "marker", exact=True)])
        api.run_jobs()
        assert find_tables_containing(api, "marker") >= {
            "case_versions",
            "counted_scores",
            "degradation_tests",
            "evaluations",
            "experiment_results",
            "score_rollups",
        }
        yield api


@pytest.mark.parametrize("path", ["/workflows/{}/support/runs/marker-1", "/tenants/{}/users/marker"])
def test_derived_rows_are_deleted_with_their_run_or_user(populated_api, tenant, path):
    populated_api.admin.delete(path.format(tenant)).raise_for_status()
    assert find_tables_containing(populated_api, "marker") <= {"audit_log", "deletions"}
    rows = populated_api.execute_sql("select label from aether.degradation_tests where label <> ''")
    assert {row["label"] for row in rows} == {"other", "en", "slow"}


def test_derived_rows_are_deleted_with_their_tenant(populated_api, tenant):
    populated_api.admin.delete(f"/tenants/{tenant}?confirm={tenant}").raise_for_status()
    tables = populated_api.execute_sql("select aether.list_tables_with_column('workflow')::text as name")
    assert [table["name"] for table in tables if populated_api.execute_sql(f"table {table['name']}")] == []


def test_expired_attempts_of_one_run_are_each_subtracted_once(create_api):
    api = create_api()
    recent_run = make_run("acme", 5, started_at=datetime.now(UTC).isoformat(), finished_at=None)
    api.ingest_runs(
        [make_run("acme", 0, run_id="retried"), make_run("acme", 1, run_id="retried"), recent_run]
    )
    api.put("/tenants/acme/retention", {"days": 30})
    api.run_jobs()
    assert api.execute_sql("select runs from aether.rollups") == [{"runs": 1}] * 2
    assert api.execute_sql("select distinct run_count from aether_facts") == [{"run_count": 1}]


def test_view_hides_the_runs_of_a_tenant_while_it_is_being_deleted(create_api):
    api = create_api()
    api.ingest_runs([make_run("acme", index) for index in range(3)])
    api.execute_sql("""select aether.api_request_deletion('{"tenant_id": "acme", "actor": "admin"}')""")
    assert api.execute_sql("select count(*) from aether.runs") == [{"count": 3}]
    api.ingest_runs([make_run("acme", 9, started_at=datetime.now(UTC).isoformat(), finished_at=None)])
    assert api.execute_sql("select run_id from aether_observations") == [{"run_id": "run-9"}]
