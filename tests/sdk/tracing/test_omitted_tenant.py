"""A record that names no tenant belongs to the tenant of the key that recorded it."""

from contextvars import Context

import pytest

import aether
from aether._transport.worker import DeliveryWorker
from aether.evidence import evidence_of_run
from support.runs import make_run
from support.sdk import list_spool_files, reset_sdk

pytestmark = pytest.mark.usefixtures("configured")


@pytest.fixture
def use_key(api, monkeypatch):
    """Continues as a new process with the given key would."""

    def switch_key(auth):
        reset_sdk()
        for name, value in api.get_environment(auth).items():
            monkeypatch.setenv(name, value)

    return switch_key


def list_tenants(api, view, workflow_id):
    rows = api.execute_sql(f"select tenant_id from {view} where workflow_id = %s", workflow_id)
    return [row["tenant_id"] for row in rows]


def record_run(workflow_id):
    with aether.run(workflow_id) as run:
        aether.record_decision(chosen="refund")
    aether.score("tone", 1, run_id=run.run_id, workflow_id=workflow_id)
    return run


def assert_stored_in(api, workflow_id, tenants):
    for view in ("aether_observations", "aether_scores", "aether_decisions"):
        assert list_tenants(api, view, workflow_id) == tenants, view


@pytest.mark.parametrize("is_scoped", [True, False])
def test_records_get_the_tenant_of_the_key(api, tenant, use_key, is_scoped):
    use_key(api.create_key("agent", tenant if is_scoped else None))
    expected = tenant if is_scoped else "default"
    run = record_run(tenant)
    assert aether.flush(60) == 0
    assert_stored_in(api, tenant, [expected])
    assert run.tenant_id == expected
    assert f"tenant_id={expected}&" in run.url
    assert "recorded_by" not in api.get(f"/workflows/{expected}/{tenant}/runs/{run.run_id}")["run"]


def test_explicit_default_is_not_remapped(api, tenant):
    aether.init(tenant, "default")
    assert "not 'default'" in aether.finish().reason
    assert list_tenants(api, "aether_observations", tenant) == []


@pytest.mark.parametrize("is_scoped", [True, False])
def test_another_process_does_not_change_the_tenant(api, tenant, use_key, monkeypatch, is_scoped):
    with monkeypatch.context() as patch:
        patch.setattr(DeliveryWorker, "start", lambda self: None)
        record_run(tenant)
        for worker in aether._runtime.runtime.workers.values():
            worker.spool._close_active_file()

    use_key(api.create_key("agent", f"{tenant}-other"))
    record_run(f"{tenant}-other")
    assert aether.flush(60) == 0
    assert_stored_in(api, tenant, [])
    assert len(list_spool_files()) == 1

    use_key(api.create_key("agent", tenant if is_scoped else None))
    record_run(f"{tenant}-other")
    assert aether.flush(60) == 0
    assert_stored_in(api, tenant, [tenant])


def test_checks_and_cached_modes_belong_to_the_key(api, tenant, workflow_url, use_key):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_tools": ["delete"]})
    calls = []

    @aether.tool(workflow_id="support")
    def delete():
        calls.append("delete")

    use_key(api.create_key("agent", f"{tenant}-other"))
    delete()
    use_key(api.create_key("agent", tenant))
    with pytest.raises(aether.WorkflowGuardrailStop, match="delete is blocked"):
        delete()
    with pytest.raises(aether.WorkflowGuardrailStop, match="delete is blocked"):
        aether.check("delete", workflow_id="support")
    aether.init("support")
    with pytest.raises(aether.WorkflowGuardrailStop, match="delete is blocked"):
        delete()
    assert aether.finish().guardrail_result.verdict == "block"
    assert calls == ["delete"]


def test_journal_entry_of_an_unreported_call_is_attributed_to_the_run(stored_run):
    with aether.run("support") as run:
        aether.log_step("refund", "tool", event_id=aether.event_id())
        entry = {"event_id": aether.event_id(), "timestamp": "2026-01-01T00:00:00Z"}
    assert len(evidence_of_run(stored_run(run), [entry]).witnesses) == 1


def test_api_assigns_the_tenant_of_the_key(api, tenant, workflow_url):
    client = api.create_role_client("agent", tenant)
    assert client.post("/observe", json=make_run(None, 0)).json()["assessed"]
    response = client.post("/api/ingest?assess=true", json={"runs": [make_run(None, 1)]})
    assert response.json()["assessments"][0]["assessed"]
    assert len(api.get(f"{workflow_url}/history")["items"]) == 2


def test_run_with_an_invalid_field_is_repaired(stored_run):
    with aether.run("support") as run:
        aether.log_step("plan", "chain")
    assert stored_run(run)["metadata"]["refused_fields"] == {"steps[0].kind": "chain"}


def test_named_and_omitted_tenant_are_the_same_for_a_call_outside_a_run(api, tenant, workflow_url):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_tools": ["delete"]})
    for tenant_id in (None, tenant):
        with aether.run("support", tenant_id):
            pass
    assert Context().run(aether.tool("lookup")(lambda: "found")) == "found"
