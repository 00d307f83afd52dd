"""Export, then import into another deployment."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from aether_stack.cli import main
from support.guardrails import GuardedWorkflow
from support.runs import make_run, make_tool_step

POLICY = {"require_approval_actions": ["refund"], "blocked_actions": ["delete"]}
REFUND = {"amount": 500}


@pytest.fixture
def run_cli(monkeypatch):
    def run_command(environment, *arguments):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return main.main([str(argument) for argument in arguments])

    return run_command


@pytest.fixture
def export_path(api, tenant, run_cli, tmp_path):
    """Three attempts (approved, waived, violating), an unused approval, scores and a replayed decision."""
    workflow = GuardedWorkflow(api, tenant)
    workflow.put_policy(**POLICY)
    steps = [make_tool_step("refund", **REFUND), make_tool_step("delete"), make_tool_step("delete")]
    runs = [make_run(tenant, index, run_id="job", steps=[step]) for index, step in enumerate(steps)]
    fields = {"run_id": "job", "run_started_at": runs[0]["started_at"]}
    workflow.check_action("refund", REFUND, **fields)
    workflow.decide_approval("approve", note="by phone")
    workflow.check_action("refund", REFUND, **fields)
    api.observe_run(runs[0] | {"scores": {"rating": 1}})
    (violation,) = api.observe_run(runs[1], dry_run=True)["guardrail_result"]["violations"]
    expires_at = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    waiver = {"rule": violation["rule"], "reason": "migration", "expires_at": expires_at}
    waiver_id = api.post(f"{workflow.path}/waivers", waiver)["id"]
    api.observe_run(runs[1])
    api.admin.delete(f"{workflow.path}/waivers/{waiver_id}").raise_for_status()
    api.observe_run(runs[2])
    workflow.check_action("refund", REFUND, run_id="unfinished")
    workflow.decide_approval("approve")

    key = {"tenant_id": tenant, "workflow_id": "support", "run_id": "job"}
    decision = key | {"decision_id": "d1", "chosen": {"action": "a"}, "alternatives": [{"action": "b"}]}
    scores = [
        key | {"name": "rating", "value": 5, "comment": "resolved"},
        key | {"name": "review", "value": "slow", "run_started_at": runs[0]["started_at"]},
    ]
    assert api.post("/api/ingest", {"decisions": [decision], "scores": scores})["accepted"] == 3
    diff = api.get("/decisions/d1/replay", tenant_id=tenant, action="b")
    api.post("/decisions/d1/replays", diff | {"source": "handler", "handler": "retry"}, tenant_id=tenant)
    assert run_cli(api.get_environment(), "export", tenant, "-o", tmp_path / "export.jsonl") == 0
    return tmp_path / "export.jsonl"


@pytest.fixture
def target(create_api, tenant):
    workflow = GuardedWorkflow(create_api(), tenant)
    workflow.put_policy(**POLICY)
    return workflow


def read_history(api, tenant, workflow_url):
    attempts = api.get(f"{workflow_url}/runs/job")["attempts"]
    # workflow_key differs between deployments.
    query = """select to_jsonb(score) - 'workflow_key' from aether_scores as score
        where tenant_id = %s order by run_id, name"""
    return attempts, api.execute_sql(query, tenant), api.get("/decisions/d1", tenant_id=tenant)


def test_import_restores_verdicts_scores_and_replays(api, tenant, workflow_url, export_path, target, run_cli):
    expected = read_history(api, tenant, workflow_url)
    assert [attempt["guardrail_verdict"] for attempt in expected[0]] == ["pass", "pass", "block"]
    assert (len(expected[1]), len(expected[2]["replays"])) == (3, 1)
    for deployment in (target.api, target.api, api):
        assert run_cli(deployment.get_environment(), "observe", export_path) == 0
        assert read_history(deployment, tenant, workflow_url) == expected
        (used,) = GuardedWorkflow(deployment, tenant).list_approvals("used")
        assert (used["run_id"], used["note"]) == ("job", "by phone")


def test_import_keeps_a_score_and_its_comment_on_their_attempt(
    tenant, workflow_url, export_path, target, run_cli
):
    target.api.observe_run(make_run(tenant, 3, run_id="job"))
    assert run_cli(target.api.get_environment(), "observe", export_path) == 0
    latest = target.api.get(f"{workflow_url}/runs/job")
    scored = target.api.get(f"{workflow_url}/runs/{latest['attempts'][2]['attempt_id']}")
    assert (scored["scores"], scored["score_comments"]) == ({"rating": 5}, {"rating": "resolved"})
    assert latest["scores"] == {}


def test_imported_approvals_and_waivers_authorise_no_call(tenant, export_path, target, run_cli):
    assert run_cli(target.api.get_environment(), "observe", export_path) == 0
    (unused,) = target.list_approvals("expired")
    assert target.api.admin.post(f"/approvals/{unused['id']}/approve", json={}).status_code == 409
    assert target.check_action("refund", REFUND, run_id="unfinished")["pending"]
    waived_start = make_run(tenant, 1)["started_at"]
    assert target.check_action("delete", run_id="job", run_started_at=waived_start)["verdict"] == "block"


@pytest.mark.parametrize("list_name", ["approvals", "waived_rules"])
def test_importing_needs_an_operator_of_the_tenant(tenant, export_path, target, list_name):
    batch = next(line for line in map(json.loads, export_path.read_text().splitlines()) if list_name in line)

    def post_batch(role, tenant_id, batch):
        with target.api.create_role_client(role, tenant_id) as client:
            return client.post("/api/ingest", json=batch)

    for role, tenant_id in (("agent", tenant), ("operator", "other")):
        (rejection,) = post_batch(role, tenant_id, batch).json()["rejected"]
        assert rejection["code"] == "permission_denied"
    assert post_batch("operator", tenant, batch | {"runs": [make_run(tenant)]}).status_code == 403
    assert post_batch("operator", tenant, batch).json()["accepted"] == 1


def test_shapes_only_import_sends_no_approval_arguments(tenant, export_path, target, run_cli):
    environment = target.api.get_environment() | {"AETHER_MONITORING_CONTENT": "shapes"}
    assert run_cli(environment, "observe", export_path) == 0
    (used,) = target.list_approvals("used")
    assert used["arguments"].keys() == REFUND.keys()
    assert used["arguments"] != REFUND
    assert len(target.api.get("/decisions/d1", tenant_id=tenant)["replays"]) == 1
