"""A dry run with the id of a stored run is assessed in place of that run."""

import pytest

from support.guardrails import get_violation_kinds
from support.runs import make_tool_step

SIGNAL_FIELDS = ("severity", "risk_score", "baseline_run_count", "signals", "graph_explanations")
LOOK_STEP, PAY_STEP = make_tool_step("look"), make_tool_step("pay", amount=80)


def test_a_stored_run_is_compared_only_with_the_runs_before_it(guarded):
    api = guarded.api
    api.ingest_runs([guarded.make_run(LOOK_STEP) for _ in range(60)])
    run = guarded.make_run(LOOK_STEP, make_tool_step("delete_account", user="ann"))
    versions = [run, run | {"steps": [*run["steps"], PAY_STEP]}, run | {"steps": [LOOK_STEP]}]

    def assess_versions():
        assessments = [api.observe_run(version, dry_run=True) for version in versions]
        return [{name: assessment[name] for name in SIGNAL_FIELDS} for assessment in assessments]

    expected = assess_versions()
    assert [fields["severity"] in ("high", "critical") for fields in expected] == [True, True, False]
    api.observe_run(run)
    api.ingest_runs([guarded.make_run(*run["steps"]) for _ in range(5)])
    assert assess_versions() == expected


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_stored_run_does_not_count_toward_its_own_limit(guarded, is_checked):
    limit = {"action": "pay", "per": "user", "period_seconds": 86_400, "argument": "amount", "max_sum": 200}
    guarded.put_policy(limits=[limit])
    runs = [guarded.make_run(PAY_STEP, user_id="ann") for _ in range(3)]
    runs[2]["started_at"] = runs[1]["started_at"]
    if is_checked:
        guarded.check_action("pay", {"amount": 80}, run_id=runs[1]["run_id"], user_id="ann")
    for dry_run in (False, True, True):
        results = [guarded.api.observe_run(run, dry_run=dry_run)["guardrail_result"] for run in runs[:2]]
        assert [result["verdict"] for result in results] == ["pass", "pass"]
        result = guarded.api.observe_run(runs[2], dry_run=dry_run)["guardrail_result"]
        assert is_checked or get_violation_kinds(result) == ["sum_limit_violation"]


def test_a_dry_run_has_the_approvals_of_the_stored_run(guarded):
    guarded.put_policy(require_approval_actions=["pay"])
    guarded.check_action("pay", {"amount": 80})
    guarded.decide_approval("approve")
    guarded.check_action("pay", {"amount": 80})
    run = guarded.make_run(PAY_STEP, run_id="open")
    guarded.api.observe_run(run)
    versions = [run, run | {"steps": [make_tool_step("pay", amount=81)]}, run | {"run_id": "another"}]
    results = [guarded.api.observe_run(version, dry_run=True)["guardrail_result"] for version in versions]
    assert [result["verdict"] for result in results] == ["pass", "block", "block"]
    assert guarded.list_approvals("used")[0]["run_stored"]
