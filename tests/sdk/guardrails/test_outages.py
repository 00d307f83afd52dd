"""The policy mode cache, and the behavior of tools and checks when a guardrail request fails."""

import asyncio
import os
import time
from contextlib import suppress

import pytest
from starlette.responses import JSONResponse

import aether
from aether import WorkflowGuardrailStop
from aether._guardrails import policy_cache
from aether._runtime import runtime
from aether_ingest.app import create_app
from support.deployment import serve_app, wait_until
from support.guardrails import GuardedWorkflow, get_violation_kinds


class FaultInjectingProxy:
    """Wraps the real app. Its guardrail routes respond with the status `failure`, or hang."""

    def __init__(self, app):
        self.app, self.failure, self.requested_routes = app, None, []

    async def __call__(self, scope, receive, send):
        handler = self.app
        if "/guardrails/" in scope.get("path", ""):
            self.requested_routes.append(scope["path"].rpartition("/")[2])
            while self.failure == "hang":
                await asyncio.sleep(0.02)
            if self.failure:
                handler = JSONResponse({"detail": "injected failure"}, self.failure)
        await handler(scope, receive, send)


@pytest.fixture(scope="module")
def _shared_proxy(api):
    proxy = FaultInjectingProxy(create_app(api.db.settings))
    with serve_app(proxy) as proxy.url:
        yield proxy
    proxy.app.state.db.close()


@pytest.fixture
def proxy(_shared_proxy, configured, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", _shared_proxy.url)
    runtime.policy_mode_caches.clear()
    _shared_proxy.requested_routes.clear()
    yield _shared_proxy
    _shared_proxy.failure = None
    aether.flush()


@pytest.fixture
def workflow(api, tenant, proxy):
    return GuardedWorkflow(api, tenant)


@aether.tool
def wipe(effects):
    effects.append("wipe")


@aether.tool(query=True)
def lookup(effects):
    effects.append("lookup")


def list_executed_actions(workflow):
    effects = []
    with aether.run("support", workflow.tenant):
        for call in (lookup, wipe, lambda effects: aether.check("send") and effects.append("send")):
            with suppress(WorkflowGuardrailStop):
                call(effects)
    return effects


def simulate_restart(configured, elapsed_seconds=0):
    """Clear the in-memory cache, and make the cache files `elapsed_seconds` old."""
    runtime.policy_mode_caches.clear()
    for file in os.scandir(f"{configured['AETHER_DATA_DIR']}/modes"):
        os.utime(file, (time.time() - elapsed_seconds,) * 2)


@pytest.mark.parametrize("failure", [401, 403, 429, 503, 200, "hang"])
@pytest.mark.parametrize(
    ("cached_mode", "expected_effects"), [(None, ["lookup"]), ("warn", ["lookup", "wipe"]), ("block", [])]
)
def test_cached_mode_decides_when_request_fails(
    workflow, proxy, configured, monkeypatch, failure, cached_mode, expected_effects
):
    if cached_mode:
        workflow.put_policy(cached_mode)
        assert list_executed_actions(workflow) == ["lookup", "wipe", "send"]
        simulate_restart(configured, elapsed_seconds=3600)
    if failure == "hang":
        monkeypatch.setenv("AETHER_GUARDRAILS_TIMEOUT_SECONDS", "0.1")
    proxy.failure = failure
    assert list_executed_actions(workflow) == expected_effects


@pytest.mark.parametrize(
    ("setting", "cached_mode", "expected_effects"),
    [("run", "block", ["lookup", "wipe", "send"]), ("refuse", "warn", []), ("rnu", "warn", [])],
)
def test_failure_mode_setting_overrides_cached_mode(
    workflow, proxy, configured, monkeypatch, setting, cached_mode, expected_effects
):
    workflow.put_policy(cached_mode)
    list_executed_actions(workflow)
    simulate_restart(configured, elapsed_seconds=3600)
    monkeypatch.setenv("AETHER_GUARDRAILS_ON_NO_ANSWER", setting)
    proxy.failure = 503
    assert list_executed_actions(workflow) == expected_effects


def test_tool_in_warn_mode_requests_mode_once_during_outage(workflow, proxy, configured, monkeypatch):
    workflow.put_policy("warn")
    list_executed_actions(workflow)
    simulate_restart(configured, elapsed_seconds=3600)
    monkeypatch.setattr(policy_cache, "MAX_AGE_SECONDS", 0)
    proxy.failure, proxy.requested_routes, effects = 503, [], []
    monkeypatch.setattr(policy_cache, "REFRESH_INTERVAL_SECONDS", 10**6)
    with aether.run("support", workflow.tenant):
        for _ in range(3):
            wipe(effects)
    assert (len(effects), proxy.requested_routes) == (3, ["mode"])


def test_unchecked_call_is_marked_and_evaluated_with_its_run(workflow, proxy):
    workflow.put_policy(blocked_tools=["lookup"])
    proxy.failure = 503
    with aether.run("support", workflow.tenant) as run:
        lookup([])
    aether.flush()
    workflow.api.run_jobs()
    assert workflow.api.get(f"/workflows/{workflow.tenant}/support/runs/{run.run_id}")["run"]["steps"][0][
        "unchecked"
    ]
    assert [
        (get_violation_kinds(incident), incident["stopped_calls"]) for incident in workflow.list_incidents()
    ] == [(["blocked_tool"], 0)]


def test_call_awaiting_approval_fails_closed_during_outage(workflow, proxy, monkeypatch):
    def start_outage(_):
        proxy.failure = 503

    workflow.put_policy(require_approval_actions=["send"])
    monkeypatch.setenv("AETHER_GUARDRAILS_ON_NO_ANSWER", "run")
    monkeypatch.setattr("aether._guardrails.check_flow.time", type("Clock", (), {"sleep": start_outage}))
    with (
        aether.run("support", workflow.tenant),
        pytest.raises(WorkflowGuardrailStop, match="could not be checked"),
    ):
        aether.check("send", wait=0.2)


@pytest.mark.parametrize("mode", [None, "observe", "warn"])
def test_mode_is_fetched_once_unless_it_is_block(workflow, proxy, configured, mode):
    if mode:
        workflow.put_policy(mode, blocked_tools=["wipe"])
    effects = []
    for _ in range(2):
        with aether.run("support", workflow.tenant):
            wipe(effects)
            wipe(effects)
        simulate_restart(configured)
    assert (len(effects), proxy.requested_routes) == (4, ["mode"])


def test_mode_change_reaches_running_and_restarted_processes(workflow, proxy, configured, monkeypatch):
    workflow.put_policy("warn", blocked_tools=["wipe"])
    assert "wipe" in list_executed_actions(workflow)
    workflow.put_policy(blocked_tools=["wipe"])
    simulate_restart(configured, elapsed_seconds=31)
    with (
        aether.run("support", workflow.tenant) as run,
        pytest.raises(WorkflowGuardrailStop, match="wipe is blocked"),
    ):
        wipe([])
    workflow.put_policy("observe")
    monkeypatch.setattr(policy_cache, "REFRESH_INTERVAL_SECONDS", 0)
    wait_until(lambda: policy_cache.get_mode_cache(run.worker, workflow.tenant, "support").mode == "observe")


def test_disabled_monitoring_executes_tools_and_check_raises(monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_ENABLED", "false")
    effects = []
    with aether.run("support"):
        wipe(effects)
        with pytest.raises(aether.ConfigurationError, match="AETHER_MONITORING_ENABLED"):
            aether.check("wipe")
    assert effects == ["wipe"]


def test_only_queries_execute_without_deployment(monkeypatch):
    monkeypatch.setenv("VERCEL", "1")
    effects = []
    with (
        aether.run("support"),
        pytest.raises(WorkflowGuardrailStop, match="no Aether deployment is configured"),
    ):
        lookup(effects)
        wipe(effects)
    assert effects == ["lookup"]


@pytest.mark.parametrize(("cached_mode", "expected_effects"), [("warn", ["lookup"]), ("block", [])])
def test_only_block_mode_outlasts_a_day_of_outage(workflow, proxy, configured, cached_mode, expected_effects):
    workflow.put_policy(cached_mode)
    list_executed_actions(workflow)
    simulate_restart(configured, elapsed_seconds=86_401)
    proxy.failure = 503
    assert list_executed_actions(workflow) == list_executed_actions(workflow) == expected_effects
    proxy.failure = None
    assert list_executed_actions(workflow) == ["lookup", "wipe", "send"]
