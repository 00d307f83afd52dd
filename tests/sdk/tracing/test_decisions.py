import json
import pickle
from decimal import Decimal

import pytest
from starlette.responses import JSONResponse

import aether
from aether.masking import MASKED, TRUNCATED
from support.deployment import serve_app

pytestmark = pytest.mark.usefixtures("configured")

DECISION_OPTIONS = {
    "chosen": {"action": "refund", "cost": 500},
    "alternatives": [{"action": "escalate", "cost": 120}],
}


def fetch_decision(api, tenant, record):
    assert aether.flush(60) == 0
    return api.get(f"/decisions/{record.decision_id}", tenant_id=tenant)


def test_decision_with_inline_tools_and_no_open_run_is_stored_and_replayable(api, tenant):
    tools = [
        {"name": "order_lookup", "type": "query", "inputs": {...}, "outputs": {"paid": True}},
        {"name": "order_lookup", "type": "query", "inputs": {}, "outputs": {"paid": True}},
        {"name": "refund_execute", "type": "side_effect", "inputs": {...}},
    ]
    record = aether.record_decision(
        run_id="run-123", latency_ms=12.3, replay_payload={"tools": tools}, **DECISION_OPTIONS
    )
    assert record.opportunity_costs() == [{"action": "escalate", "cost": 120, "opportunity_cost": -380}]
    assert fetch_decision(api, tenant, record)["run_id"] == "run-123"
    diff = api.get(f"/decisions/{record.decision_id}/replay", action="escalate")
    assert [tool["status"] for tool in diff["tools"]] == ["UNKNOWN", "RECORDED", "SIMULATED"]


def test_decision_inside_run_is_logged_as_step_with_copied_context(api, tenant, workflow_url):
    context = {"items": [1]}
    with aether.run("support", tenant) as run:
        record = aether.record_decision(name="policy", context=context, **DECISION_OPTIONS)
        context["items"].append(2)
    assert fetch_decision(api, tenant, pickle.loads(pickle.dumps(record)))["context"] == {"items": [1]}
    run_detail = api.get(f"{workflow_url}/runs/{run.run_id}")
    [step], [decision] = run_detail["run"]["steps"], run_detail["decisions"]
    assert (step["decision_name"], step["decision_value"]) == ("policy", "refund")
    assert (step["candidate_actions"], step["step_id"]) == (["refund", "escalate"], decision["step_id"])


def test_new_action_in_deterministic_workflow_is_decision_drift(tenant):
    for action in ["refund"] * 5 + ["deny"]:
        aether.init("support", tenant)
        aether.record_decision(chosen=action, alternatives=["escalate"])
        result = aether.finish()
    assert "decision_outcome_drift" in {signal.kind for signal in result.signals}


def test_decision_for_another_run_adds_no_step_to_current_run(api, tenant):
    with aether.run("support", tenant) as run:
        record = aether.record_decision(run_id="earlier", **DECISION_OPTIONS)
        assert run.step_count == 0
    assert fetch_decision(api, tenant, record)["run_id"] == "earlier"


def test_invalid_arguments_do_not_raise_and_affect_only_their_field(api, tenant, caplog):
    assert aether.record_decision(chosen=None, alternatives=3).opportunity_costs() == []
    assert 'chosen: needs an "action"' in caplog.text
    chosen = {"action": "refund", "cost": Decimal("0.30"), "note": "x" * 3_000_000}
    record = aether.record_decision(chosen=chosen, alternatives=[{"action": "b", "cost": 0.1}], latency_ms=-1)
    decision = fetch_decision(api, tenant, record)
    assert decision["refused_fields"] == {"latency_ms": -1}
    assert decision["opportunity_costs"][0]["opportunity_cost"] == -0.2
    assert TRUNCATED in decision["chosen"]["note"]


def test_values_changed_by_user_mask_are_not_sent_and_replay_as_unknown(api, tenant):
    aether.set_mask(lambda value: json.loads(json.dumps(value).replace("Ada", "***")))
    try:
        record = aether.record_decision(
            context={"customer": "Ada", "password": "hunter2"},
            chosen={"action": "call", "who": "Ada"},
            alternatives=[{"action": "wait", "who": "***"}],
            replay_payload={"tool": "crm", "inputs": {}, "outputs": {"name": "Ada"}, "state": "Ada"},
        )
    finally:
        aether.set_mask(None)
    text = json.dumps(fetch_decision(api, tenant, record))
    assert ("Ada" in text, "hunter2" in text, MASKED in text) == (False, False, True)
    diff = api.get(f"/decisions/{record.decision_id}/replay", action="wait")
    assert (diff["tools"][0]["status"], diff["fields"][2]["status"]) == ("UNKNOWN", "UNKNOWN")


def test_shapes_mode_keeps_actions_and_costs_but_no_content(api, tenant, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_CONTENT", "shapes")
    decision = fetch_decision(
        api, tenant, aether.record_decision(context={"customer": "Ada Lovelace"}, **DECISION_OPTIONS)
    )
    assert "Lovelace" not in json.dumps(decision)
    assert decision["opportunity_costs"][0]["opportunity_cost"] == -380


def test_environment_credentials_are_sent_only_to_configured_origin(api, tenant):
    authorization_headers = []

    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            authorization_headers.append(dict(scope["headers"]).get(b"authorization"))
            await JSONResponse({"accepted": 1})(scope, receive, send)

    # Two URLs, because workers for one URL share a spool directory and may send each other's records.
    with serve_app(handle_request) as url, serve_app(handle_request) as second_url:
        for server_url in (url, second_url.replace("//", "//me:p%40ss@")):
            aether.record_decision(server_url=server_url, **DECISION_OPTIONS)
            assert aether.flush(60) == 0
    assert authorization_headers == [None, b"Basic bWU6cEBzcw=="]
    assert fetch_decision(api, tenant, aether.record_decision(server_url=api.url + "/", **DECISION_OPTIONS))


def test_only_tools_that_called_event_id_are_exported(api, tenant, workflow_url):
    with aether.run("support", tenant) as run:
        aether.tool("lookup", query=True)(lambda: 1)()
        event_ids = aether.tool("refund")(lambda: {aether.event_id(), aether.event_id()})()
    assert aether.flush(60) == 0
    exported = api.get(f"{workflow_url}/runs/{run.run_id}/observations")["observations"]
    assert [observation["event_id"] for observation in exported] == list(event_ids)
