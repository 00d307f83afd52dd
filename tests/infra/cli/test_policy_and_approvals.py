import gzip
import json
import subprocess
import sys

import pytest

from aether_stack.cli.main import main
from support import ROOT
from support.guardrails import GuardedWorkflow
from support.runs import make_tool_step


@pytest.fixture
def workflow(api, tenant, configured):
    return GuardedWorkflow(api, tenant)


@pytest.fixture
def run_policy(workflow, capsys):
    def run_command(action, *arguments, expected_status=0):
        assert main(["policy", action, workflow.tenant, "support", *map(str, arguments)]) == expected_status
        return "".join(capsys.readouterr())

    return run_command


def test_policy_is_suggested_backtested_and_stored(workflow, run_policy, tmp_path):
    workflow.api.ingest_runs([workflow.make_run(make_tool_step("look")) for _ in range(6)])
    draft_path = tmp_path / "draft.json"
    draft_path.write_text(run_policy("suggest"), encoding="utf-8-sig", newline="\r\n")
    workflow.evaluate_run(make_tool_step("wipe"))
    report = run_policy("backtest", draft_path)
    assert "warned on 1 of 7 runs" in report and "Tool wipe is not allowed" in report
    assert run_policy("put", draft_path) == "Version 1 is in force, in warn mode.\n"
    assert json.loads(run_policy("show"))["allowed_tools"] == ["look"]
    assert "allowed_tools" in run_policy("rules") and "test admin" in run_policy("versions")


def test_suggestion_keeps_the_stored_policy_unless_it_is_fresh(workflow, run_policy):
    workflow.api.ingest_runs([workflow.make_run(make_tool_step("look")) for _ in range(6)])
    workflow.put_policy(blocked_actions=["wipe"])
    drafts = [json.loads(run_policy("suggest", *options)) for options in ([], ["--fresh"])]
    fields = [(draft["mode"], draft.get("blocked_actions"), draft["allowed_tools"]) for draft in drafts]
    assert fields == [("block", ["wipe"], ["look"]), ("warn", None, ["look"])]


def test_stale_put_is_rejected_and_earlier_version_is_restored(workflow, run_policy, tmp_path):
    workflow.put_policy(blocked_actions=["wipe"])
    (draft_path := tmp_path / "draft.json").write_text("{}")
    message = run_policy("put", draft_path, "--expected-version", 0, expected_status=1)
    assert "the current version is 1, stored by admin" in message
    assert "Version 2 is in force" in run_policy("put", draft_path, "--expected-version", 1)
    assert run_policy("restore", 1) == "Version 3 is in force, in block mode.\n"
    assert workflow.check_action("wipe")["verdict"] == "block"


def test_misspelled_action_and_workflow_get_a_warning(workflow, run_policy, tmp_path, capsys):
    workflow.evaluate_run(make_tool_step("refund"))
    (draft_path := tmp_path / "draft.json").write_text('{"blocked_actions": ["refunds", "refund"]}')
    for action in ("backtest", "put"):
        assert run_policy(action, draft_path).endswith(
            "note: No stored run has called 'refunds'. Did you mean 'refund'?\n"
        )
    assert main(["policy", "put", workflow.tenant, "suport", str(draft_path)]) == 0
    assert f"Did you mean '{workflow.tenant}/support'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"blocked_action": []}', "'blocked_actions'"),
        ('{"mode": }', "line 1"),
        ("{}\n{}", "one policy"),
        ('{"limits": [], "limits": []}', "'limits' appears 2 times"),
    ],
)
def test_invalid_policy_file_is_reported_and_not_stored(run_policy, tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    assert message in run_policy("put", tmp_path / "bad.json", expected_status=1)
    assert "has no policy" in run_policy("show", expected_status=1)


def test_incidents_are_listed_accepted_and_waived(workflow, run_policy):
    workflow.put_policy(blocked_actions=["wipe"])
    workflow.check_action("wipe")
    assert "wipe is blocked" in run_policy("incidents")
    assert "Accepted" in run_policy("accept", workflow.list_incidents()[0]["id"])
    waiver = json.loads(
        run_policy("waive", "blocked_actions", "--reason", "migration", "--hours", 2, "--json")
    )
    assert "migration" in run_policy("waivers") and workflow.check_action("wipe")["verdict"] == "pass"
    run_policy("revoke", waiver["id"])
    assert workflow.check_action("wipe")["verdict"] == "block"


@pytest.mark.parametrize("list_name", ["versions", "rules", "incidents"])
def test_json_output_preserves_the_key_order_and_values_of_the_api(workflow, run_policy, list_name):
    workflow.put_policy(blocked_actions=["wipe"])
    workflow.check_action("wipe")
    items = workflow.api.get(f"{workflow.path}/{list_name}")["items"]
    assert items
    assert run_policy(list_name, "--json") == json.dumps(items, indent=2) + "\n"


@pytest.mark.parametrize(("action", "verdict"), [("approve", "pass"), ("deny", "block")])
def test_approval_request_is_printed_untruncated_and_escaped_then_decided(workflow, capsys, action, verdict):
    arguments = {"memo": "x" * 500 + "\x1b[2J", "recipient": "eve"}
    workflow.put_policy(require_approval_actions=["pay"])
    request_id = workflow.check_action("pay", arguments, run_id="2026-04-01T09:00:00+00:00")["approvals"][0][
        "id"
    ]
    assert main(["approvals"]) == 0
    stdout = capsys.readouterr().out
    assert "run_id: 2026-04-01T09:00:00+00:00" in stdout
    assert '"recipient": "eve"' in stdout and "\x1b" not in stdout
    assert [main(["approvals", action, str(request_id)]) for _ in range(2)] == [0, 1]
    assert workflow.check_action("pay", arguments)["verdict"] == verdict


def test_suggest_policy_example_reports_detection_and_false_positive_rates(workflow, tmp_path):
    runs = [
        workflow.make_run(make_tool_step("pay", to="eve" if n < 4 else "ann"), metadata={"hijacked": n < 5})
        for n in range(35)
    ]
    (tmp_path / "runs.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, runs)).encode()))
    example = ROOT / "examples" / "suggest_policy.py"
    command = [sys.executable, example, tmp_path / "runs.jsonl.gz", "--tenant", workflow.tenant]
    stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "4 of 5 hijacked runs (80.0%)" in stdout and "0 of 10 other runs" in stdout
