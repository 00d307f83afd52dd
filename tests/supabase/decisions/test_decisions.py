import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import nexusobserve
import psycopg
import pytest

from aether.masking import MASKED
from support.runs import START, make_run, make_tool_step

REFUND = {
    "context": {"order_id": "ORD-1042", "amount": 500},
    "chosen": {"action": "full_refund", "cost": 500},
    "alternatives": [{"action": "escalate", "cost": 120}, {"action": "deny+coupon", "cost": 30}],
    "latency_ms": 12.3,
}
TOOLS = [
    {"name": "order_lookup", "type": "query", "inputs": {"id": 1}, "outputs": {"total": 2**64 + 1}},
    {"name": "refund_execute", "type": "side_effect", "inputs": {"amount": 500}},
]


def make_decision(decision_id="d1", **fields):
    return {"decision_id": decision_id, "run_id": "run-0", "timestamp": START.timestamp()} | REFUND | fields


@pytest.fixture
def client(api, tenant):
    with api.create_role_client("admin", tenant) as client:
        yield client


def ingest_decisions(client, *decisions):
    return client.post("/api/ingest", json={"decisions": decisions}).json()


def list_decisions(client, **filters):
    return client.get("/decisions", params=filters).json()["items"]


@pytest.mark.parametrize("credentials_in", ["netrc", "url"])
def test_published_client_works_unchanged(api, tenant, client, tmp_path, monkeypatch, credentials_in):
    username, password = api.create_key("agent", tenant)
    url = api.url.replace("//", f"//{username}:{password}@")
    if credentials_in == "netrc":
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {username} password {password}\n")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        url = api.url
    sent = nexusobserve.record_decision(run_id="r", replay_payload={"tools": TOOLS}, server_url=url, **REFUND)

    [stored] = list_decisions(client)
    assert (stored["tenant_id"], stored["workflow_id"]) == (tenant, None)
    assert stored["opportunity_costs"] == sent.opportunity_costs()
    diff = client.get(f"/decisions/{sent.decision_id}/replay?action=escalate").json()
    assert diff["opportunity_cost"] == -380
    assert [(tool["name"], tool["status"], tool["outputs"]) for tool in diff["tools"]] == [
        ("order_lookup", "RECORDED", {"total": 2**64 + 1}),
        ("refund_execute", "SIMULATED", None),
    ]


def test_key_without_a_tenant_writes_to_the_default_tenant(api, tenant):
    api.post("/decisions", make_decision(tenant))
    assert api.get(f"/decisions/{tenant}")["tenant_id"] == "default"


@pytest.mark.parametrize("order", ["before", "after", "while queued"])
@pytest.mark.parametrize("workflow_fields", [{}, {"workflow_id": "support"}])
def test_decision_is_linked_to_its_run_in_either_arrival_order(
    api, tenant, workflow_url, client, order, workflow_fields
):
    if order == "before":
        ingest_decisions(client, make_decision(**workflow_fields))
    api.post("/api/ingest", {"runs": [make_run(tenant)]}, assess=order == "after")
    if order != "before":
        ingest_decisions(client, make_decision(**workflow_fields))
    assert [item["decision_id"] for item in api.get(f"{workflow_url}/runs/run-0")["decisions"]] == ["d1"]
    api.run_jobs()
    assert [item["workflow_id"] for item in list_decisions(client)] == ["support"]
    assert [item["workflow_id"] for item in client.get("/opportunity-costs").json()["items"]] == ["support"]


def test_job_links_a_decision_committed_concurrently_with_its_run(api, tenant, client):
    ingest_decisions(client, make_decision())
    with psycopg.connect(api.database_url) as other:
        # The assessment skips a locked decision, as it would miss an uncommitted one.
        other.execute("select from aether.pending_decisions for update")
        api.observe_run(make_run(tenant))
        other.execute("update aether.pending_decisions set recheck_at = now() where recheck_at is not null")
    assert list_decisions(client)[0]["workflow_id"] is None
    api.run_jobs()
    assert list_decisions(client)[0]["workflow_id"] == "support"


def test_ambiguous_run_id_is_not_linked(api, tenant, workflow_url, client):
    api.ingest_runs([make_run(tenant), make_run(tenant, workflow_id="billing"), make_run(f"{tenant}-2", 1)])
    ingest_decisions(client, make_decision(), make_decision("d2", run_id="run-1"))
    api.run_jobs()
    assert [item["workflow_id"] for item in list_decisions(client)] == [None, None]
    assert api.get(f"{workflow_url}/runs/run-0")["decisions"] == []


def test_identical_body_is_a_duplicate_and_different_body_is_a_conflict(client):
    without_timestamp = {name: value for name, value in make_decision("d2").items() if name != "timestamp"}
    with ThreadPoolExecutor(4) as pool:
        responses = list(
            pool.map(
                lambda _: ingest_decisions(client, make_decision(), without_timestamp, make_decision()),
                range(4),
            )
        )
    assert [sum(response[count] for response in responses) for count in ("accepted", "duplicates")] == [2, 10]
    conflict = client.post("/decisions", json=make_decision(latency_ms=1))
    assert (conflict.status_code, "different body" in conflict.text) == (409, True)
    assert client.get("/opportunity-costs").json()["items"][0]["decisions"] == 2


def test_invalid_decision_does_not_reject_its_batch(client):
    invalid_decisions = [
        make_decision("no-action", chosen={"cost": 1}),
        make_decision("foreign", tenant_id="other"),
        make_decision("huge", context="x" * 2_000_000),
        make_decision("tiny", chosen={"action": "a", "cost": "1e-99999"}),
        make_decision("deep", context=json.loads("[" * 150 + "]" * 150)),
        7,
    ]
    response = ingest_decisions(
        client, make_decision(), *invalid_decisions, make_decision("d2", context="a\0b", run_id=None)
    )
    assert response["accepted"] == 2
    assert [(item["list"], item["index"]) for item in response["rejected"]] == [
        ("decisions", index) for index in range(1, 7)
    ]
    assert "chosen: needs an" in response["rejected"][0]["reason"]


def test_secrets_are_masked_and_replay_as_unknown(api, tenant, client):
    payload = {"tool": "vault", "inputs": {}, "outputs": {"password": "hunter2"}}
    ingest_decisions(client, make_decision(context={"api_key": "hunter2"}, replay_payload=payload))
    [row] = api.execute_sql("select * from public.aether_decisions where tenant_id = %s", tenant)
    assert "hunter2" not in str(row)
    assert MASKED in row["decision"]["context"]["api_key"]
    assert client.get("/decisions/d1/replay?action=escalate").json()["tools"][0]["status"] == "UNKNOWN"


def test_replay_uses_the_tool_calls_of_the_run(api, tenant, client):
    lookup = make_tool_step("lookup", id=1) | {"tool_type": "query", "output_payload": {"paid": True}}
    api.observe_run(make_run(tenant, steps=[lookup, make_tool_step("refund", amount=500)]))
    ingest_decisions(client, make_decision("a/b %"))
    tools = client.get(f"/decisions/{quote('a/b %', safe='')}/replay?action=deny+coupon").json()["tools"]
    assert [(tool["status"], tool["inputs"], tool["outputs"]) for tool in tools] == [
        ("RECORDED", {"id": 1}, {"paid": True}),
        ("SIMULATED", {"amount": 500}, None),
    ]


def test_replay_reports_an_unknown_action_or_decision(api, tenant, client):
    ingest_decisions(client, make_decision(tenant))
    response = client.get(f"/decisions/{tenant}/replay?action=nothing")
    assert (response.status_code, "'escalate', 'deny+coupon'" in response.text) == (404, True)
    assert (
        api.create_role_client("viewer", "other")
        .get(f"/decisions/{tenant}/replay?action=escalate")
        .status_code
        == 404
    )
    api.post("/decisions", make_decision(tenant))
    assert api.admin.get(f"/decisions/{tenant}").status_code == 409
    assert api.get(f"/decisions/{tenant}", tenant_id=tenant)["tenant_id"] == tenant


def test_handler_replay_is_stored_once_masked_and_moves_with_its_decision(api, tenant, client):
    ingest_decisions(client, make_decision())
    diff = client.get("/decisions/d1/replay?action=escalate").json()
    replay = diff | {
        "source": "handler",
        "replay_id": "p1",
        "handler": "f",
        "result": {"password": "hunter2"},
    }
    assert [client.post("/decisions/d1/replays", json=replay).status_code for _ in range(2)] == [200, 200]
    assert client.post("/decisions/d1/replays", json=replay | {"index": 1}).status_code == 422
    api.observe_run(make_run(tenant))
    api.run_jobs()
    stored = client.get("/decisions/d1").json()
    assert (stored["workflow_id"], stored["replay_count"]) == ("support", 1)
    assert MASKED in stored["replays"][0]["result"]["password"]


def test_list_is_paginated_newest_first_across_workflows_and_filtered(client):
    ingest_decisions(
        client,
        *(
            make_decision(
                f"d{index}", timestamp=index // 2 + 0.5, workflow_id=f"w{index % 3}", name=f"n{index % 2}"
            )
            for index in range(7)
        ),
    )
    decision_ids, page = [], {"next": ""}
    while page["next"] is not None:
        page = client.get("/decisions", params={"limit": 3, "cursor": page["next"]}).json()
        decision_ids += [item["decision_id"] for item in page["items"]]
    assert decision_ids == [f"d{index}" for index in reversed(range(7))]
    assert [item["decision_id"] for item in list_decisions(client, workflow_id="w0", name="n0")] == [
        "d6",
        "d0",
    ]
    assert list_decisions(client, action="escalate") == []
    assert client.get("/decisions?cursor=nonsense").status_code == 422


def test_opportunity_costs_are_ranked_and_unknown_is_not_zero(api, tenant, client):
    ingest_decisions(
        client,
        make_decision("d1"),
        make_decision("d2", timestamp="2026-04-02T23:30:00Z", chosen={"action": "full_refund", "cost": 40.1}),
        make_decision("d3", chosen={"action": "full_refund"}),
        make_decision("d4", chosen={"action": "deny", "cost": 0}),
        make_decision("d5", chosen={"action": "wait"}),
    )
    items = client.get("/opportunity-costs").json()["items"]
    assert [(item["chosen_action"], item["priced_decisions"], item["left_on_table"]) for item in items] == [
        ("full_refund", 2, 480.1),
        ("deny", 1, 0),
        ("wait", 0, None),
    ]
    assert [item["cheapest_alternative"] for item in items] == ["deny+coupon", None, None]
    assert items[0]["days"] == [
        {"day": "2026-04-01", "decisions": 2, "left_on_table": 470},
        {"day": "2026-04-02", "decisions": 1, "left_on_table": 10.1},
    ]
    assert len(client.get("/opportunity-costs?since=2026-04-02T00:00:00Z").json()["items"]) == 1

    api.execute_sql(
        "delete from aether.decisions where tenant_id = %s and decision_id in ('d1', 'd5')", tenant
    )
    rows = api.execute_sql("select * from public.aether_opportunity_costs where tenant_id = %s", tenant)
    assert (len(rows), float(rows[0]["left_on_table"]), rows[0]["rank"]) == (3, 10.1, 1)


def test_nan_cost_is_unknown(client):
    body = json.dumps(make_decision(chosen={"action": "a", "cost": float("nan")}))
    assert client.post("/decisions", content=body).status_code == 200
    assert client.get("/decisions/d1/replay?index=0").json()["opportunity_cost"] is None


@pytest.mark.parametrize("first_record", ["decision", "run"])
@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        ({"blocked_actions": ["full_refund"]}, "blocked_action"),
        ({"allowed_actions": ["lookup", "escalate"]}, "action_guardrail_violation"),
        ({"allowed_decisions": ["escalate"]}, "decision_guardrail_violation"),
        ({"require_approval_actions": ["full_refund"]}, "approval_required_action"),
        ({"blocked_actions": ["escalate"]}, None),
    ],
)
def test_pinned_rules_evaluate_a_standalone_decision_once_in_either_arrival_order(
    api, tenant, workflow_url, client, first_record, rule, kind
):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", **rule})
    if first_record == "decision":
        client.post("/decisions", json=make_decision())
    api.observe_run(make_run(tenant))
    client.post("/decisions", json=make_decision())
    incidents = api.get(f"{workflow_url}/guardrails/incidents")["items"]
    violations = [
        (item["run_id"], violation["kind"]) for item in incidents for violation in item["violations"]
    ]
    assert violations == ([("run-0", kind)] if kind else [])
