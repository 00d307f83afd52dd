import re
import subprocess
import sys

import pytest

from support import ROOT
from support.stack import build_environment, start_stack

EXAMPLES_DIRECTORY = ROOT / "examples"
IGNORED_VARIABLES = {"AETHER_MONITORING_ENABLED": "false", "AETHER_DATABASE_URL": "not for the demo"}


def parse_exported_variables(stack):
    return dict(re.findall(r"^export (\w+)=(\S+)$", stack.startup_output, re.MULTILINE))


def list_items(stack, workflow, path, tenant="demo"):
    return stack.admin.get(f"/workflows/{tenant}/{workflow}/{path}", params={"limit": 1000}).json()["items"]


def run_example(name, variables):
    return subprocess.check_output([sys.executable, EXAMPLES_DIRECTORY / name], env=variables, text=True)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo") / "data"


@pytest.fixture(scope="module")
def first_start(data_directory):
    with start_stack(data_directory, "demo", **IGNORED_VARIABLES) as stack:
        return parse_exported_variables(stack), list_items(stack, "claims-triage", "history")


@pytest.fixture(scope="module")
def demo(data_directory, first_start):
    """The demo, restarted after the quickstart example has run in no-server mode."""
    assert "manual_review: severity" in run_example("quickstart.py", build_environment(data_directory))
    with start_stack(data_directory, "demo") as stack:
        yield stack


def test_restart_preserves_the_runs_and_the_agent_key(demo, first_start):
    variables, runs = first_start
    assert list_items(demo, "claims-triage", "history") == runs
    assert parse_exported_variables(demo) == variables | {"AETHER_MONITORING_DASHBOARD_URL": demo.url}
    assert [key["role"] for key in demo.admin.get("/keys").json()["items"]] == ["agent"]


def test_printed_admin_password_is_valid(demo):
    password = re.search(r"user admin, password (\S+)", demo.startup_output)[1]
    assert demo.admin.get("/me", auth=("admin", password)).is_success


def test_last_claim_drifts_and_violates_the_policy(demo):
    drifted_run, *normal_runs = list_items(demo, "claims-triage", "history")
    assert drifted_run["guardrail_verdict"] == "warn"
    assert "decision_outcome_drift" in drifted_run["signal_kinds"]
    assert {(run["simulated"], run["guardrail_verdict"]) for run in normal_runs} == {(True, "pass")}


def test_only_shift_alert_is_attributed_to_the_new_prompt(demo):
    alerts = demo.admin.get("/alerts", params={"tenant_id": "demo", "type": "shift"}).json()["items"]
    assert [alert["workflow_id"] for alert in alerts] == ["prompt-change"]
    assert "planner-v2" in alerts[0]["summary"]


def test_the_hijacked_payment_is_blocked_and_a_large_one_waits_for_approval(demo):
    paused_run, hijacked_run, *_ = list_items(demo, "guarded-payouts", "history")
    assert (hijacked_run["status"], hijacked_run["guardrail_verdict"]) == ("blocked", "block")
    incidents = list_items(demo, "guarded-payouts", "guardrails/incidents")
    (incident,) = [incident for incident in incidents if incident["run_id"] == hijacked_run["run_id"]]
    assert [violation["kind"] for violation in incident["violations"]] == ["argument_condition_violation"]
    (approval,) = demo.admin.get("/approvals", params={"tenant_id": "demo"}).json()["items"]
    assert (approval["state"], approval["run_id"]) == ("pending", paused_run["run_id"])
    assert paused_run["status"] == "paused"


def test_search_finds_the_promised_refund_whose_call_was_blocked(demo):
    path = "/workflows/demo/customer-support"
    runs = demo.admin.get(f"{path}/history", params={"text": "refund 1234"}).json()["items"]
    assert [run["status"] for run in runs] == ["blocked", "success"]
    session, *earlier_sessions = list_items(demo, "customer-support", "sessions")
    assert (session["session_id"], session["turn_count"]) == (runs[0]["session_id"], 3)
    assert {earlier["scores"]["resolved"] for earlier in earlier_sessions} == {0, 1}


def test_one_experiment_fails_the_gate_and_the_next_passes(demo):
    path = "/workflows/demo/return-questions/experiments"
    results = [
        demo.admin.get(f"{path}/{name}/comparison").json()
        for name in ("accept-every-return", "include-last-day")
    ]
    assert [(result["regression"], result["conclusive"]) for result in results] == [
        (True, True),
        (False, True),
    ]


def test_a_decision_can_be_replayed(demo):
    decision = demo.admin.get("/decisions", params={"tenant_id": "demo"}).json()["items"][0]
    query = {"tenant_id": "demo", "action": decision["alternatives"][0]["action"]}
    diff = demo.admin.get(f"/decisions/{decision['decision_id']}/replay", params=query).json()
    assert [tool["status"] for tool in diff["tools"]] == ["RECORDED", "SIMULATED"]


def test_quickstart_runs_are_stored_in_no_server_mode_and_with_the_exported_variables(demo, tmp_path):
    assert len(list_items(demo, "quickstart", "history", "acme")) == 6
    stdout = run_example("quickstart.py", build_environment(tmp_path, **parse_exported_variables(demo)))
    assert f"See the last run: {demo.url}/?" in stdout
    assert len(list_items(demo, "quickstart", "history", "acme")) == 12


def test_the_simulation_example_needs_only_the_agent_key(demo, tmp_path):
    stdout = run_example("simulate_runs.py", build_environment(tmp_path, **parse_exported_variables(demo)))
    assert "verdict warn" in stdout
    assert "function_contract_violation" in stdout
