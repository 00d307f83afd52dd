import asyncio
import webbrowser

import pytest

import aether
from support.sdk import run_script

BLOCKING_POLICY = {"mode": "block", "blocked_actions": ["refund"]}


def run_quickstart(tenant, tool="policy_lookup"):
    aether.init(
        workflow_id="claims-triage",
        tenant_id=tenant,
        observations_before_guardrails=3,
        max_observations=50,
        sliding_window_days=20,
    )
    aether.log_step(name="plan", kind="llm", model="gpt-4")
    aether.log_step(name=tool, kind="tool", tool_name=tool)
    return aether.guardrail(open_browser=False)


def test_repeated_quickstart_has_no_signals_until_tool_changes(configured, tenant):
    results = [run_quickstart(tenant) for _ in range(5)]
    assert [(result.assessed, result.severity.value, result.signals) for result in results] == [
        (True, "info", [])
    ] * 5
    assert [result.baseline_run_count for result in results] == list(range(5))
    assert "tool_sequence_drift" in {signal.kind for signal in run_quickstart(tenant, "web_search").signals}


def test_spooled_runs_are_in_baseline_of_next_assessment(configured, tenant, monkeypatch):
    monkeypatch.setattr("aether._transport.assessment_request.BACKLOG_TIMEOUT_SECONDS", 60)
    for _ in range(3):
        with aether.run(workflow_id="claims-triage", tenant_id=tenant):
            aether.log(name="plan", kind="llm", model="gpt-4")
    assert run_quickstart(tenant).baseline_run_count == 3


def test_guardrail_works_inside_running_event_loop(configured, tenant):
    async def run_notebook_cell():
        return run_quickstart(tenant)

    assert asyncio.run(run_notebook_cell()).assessed


def test_finish_returns_block_verdict_and_guardrail_raises_it(configured, tenant):
    def record_refund(end_run):
        with aether.run("support", tenant, guardrail_policy=BLOCKING_POLICY):
            aether.log_step("refund", selected_action="refund")
            return end_run()

    assert record_refund(aether.finish).guardrail_result.verdict == "block"
    for end_run in (aether.guardrail, lambda: asyncio.run(aether.aguardrail())):
        with pytest.raises(aether.WorkflowGuardrailStop) as stop:
            record_refund(end_run)
        assert stop.value.assessment.guardrail_result.verdict == "block"


def test_invalid_policy_gives_no_assessment_but_run_is_stored(stored_run, tenant):
    run = aether.init("support", tenant, guardrail_policy={"blocked_action": ["refund"]})
    result = aether.finish(output_payload="done")
    assert (result.assessed, "blocked_action" in result.reason) == (False, True)
    assert stored_run(run)["output_payload"] == "done"


def test_outage_gives_unassessed_result_and_run_is_delivered_once(endpoint, delivered_runs):
    endpoint.fault = lambda batch: 503
    run = aether.init("support", guardrail_policy=BLOCKING_POLICY)
    result = aether.guardrail()
    assert (result.assessed, result.risk_score, result.guardrail_result) == (False, None, None)
    assert (result.severity, result.run_id, "503" in result.reason) == ("unknown", run.run_id, True)
    endpoint.fault = lambda batch: None
    assert len(delivered_runs()) == 1


def test_finish_times_out_on_hung_endpoint(endpoint):
    endpoint.hang_until_released()
    aether.init("support")
    assert not aether.finish(timeout=0.05).assessed


def test_browser_opens_only_with_open_browser(endpoint, monkeypatch):
    opened_urls = []
    monkeypatch.setattr(webbrowser, "open", opened_urls.append)
    for options in ({}, {"open_browser": True}):
        aether.init("support", "acme", run_id="a")
        aether.finish(**options)
    assert opened_urls == [f"{endpoint.url}/?tenant_id=acme&workflow_id=support&run_id=a"]


def test_scores_are_stored_during_and_after_run(api, configured, tenant):
    with aether.run("support", tenant) as run:
        aether.score("solved", True)
    run.score("tone", "polite")
    aether.score("stars", 4.5, run_id=run.run_id, workflow_id="support", tenant_id=tenant)
    assert (aether.flush(60), aether.losses()) == (0, {})
    rows = api.execute_sql("select name, value, label from aether.scores where run_id = %s", run.run_id)
    assert {tuple(row.values()) for row in rows} == {
        ("solved", 1, None),
        ("tone", None, "polite"),
        ("stars", 4.5, None),
    }


def test_disabled_monitoring_uses_no_network_disk_or_log(endpoint, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("AETHER_MONITORING_ENABLED", "False")
    aether.log_step("no run")
    with aether.run("support"), aether.step("plan") as step:
        step.set(output_payload=1)
        aether.score("good", 1)
    assert (run_quickstart("acme").assessed, aether.finish().reason) == (False, "monitoring is off")
    assert (aether.flush(), endpoint.requests, caplog.messages, list(tmp_path.iterdir())) == (0, [], [], [])


def test_without_deployment_recording_warns_once_and_guardrail_raises():
    process_result = run_script(
        """
        for _ in range(2):
            with aether.run("support"): aether.log_step("plan")
        print("recorded")
        aether.init("support")
        aether.guardrail()
        """,
        VERCEL="1",
    )
    assert (process_result.stdout, process_result.stderr.count("nothing is recorded")) == ("recorded\n", 1)
    error = process_result.stderr.splitlines()[-1]
    assert all(remedy in error for remedy in ("AETHER_MONITORING_DASHBOARD_URL", "pip install '.[server]'"))


def test_without_deployment_url_runs_go_to_embedded_database(tmp_path):
    process_result = run_script(
        """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import aether\\nwith aether.run('support'): pass"], check=True)
        print(len(aether.Client().get("/workflows/default/support/history")["items"]))
        aether.init("support")
        print(aether.guardrail().baseline_run_count)
        """,
        AETHER_DATA_DIR=str(tmp_path),
    )
    assert process_result.stdout.split() == ["1", "1"], process_result.stderr
    assert process_result.stderr.count("embedded database") == 2


def test_run_that_ends_with_pending_approval_is_paused(api, stored_run, tenant, workflow_url):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "require_approval_actions": ["refund"]})
    workflow_id = workflow_url.rpartition("/")[2]
    with aether.run(workflow_id, tenant) as pending_run:
        assert aether.check("refund", {"amount": 1}, wait=False).pending
        aether.log_step("tell the customer")
    with aether.run(workflow_id, tenant) as approved_run:
        (request,) = aether.check("refund", {"amount": 2}, wait=False).approvals
        api.post(f"/approvals/{request.id}/approve")
        assert aether.check("refund", {"amount": 2}, wait=False)
    assert [stored_run(run)["status"] for run in (pending_run, approved_run)] == ["paused", "success"]
