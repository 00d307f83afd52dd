"""Write release_1/ by sending every kind of record to the released function.

PYTHONPATH=tests python tests/upgrade/record_release.py
"""

import gzip
import json
import re
import shutil
import subprocess
import tempfile
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

from aether_stack.database.migration_files import get_migrations_directory
from aether_stack.database.migrator import apply_migrations
from support import release
from support.deployment import wait_until
from support.runs import make_run, make_tool_step
from support.spans import make_chat_span, make_export_request, make_span, make_tool_span, to_otlp_json
from support.supabase import find_free_port, start_postgres
from support.traffic import TrafficGenerator

PAYMENTS = "/workflows/acme/payments"
POLICY = {
    "mode": "block",
    "blocked_actions": ["delete_account"],
    "require_approval_actions": ["wire_money"],
    "argument_conditions": [{"action": "refund", "argument": "amount", "min": 0, "max": 100}],
    "limits": [
        {"action": "refund", "per": "user", "period_seconds": 86400, "argument": "amount", "max_sum": 250}
    ],
    "dynamic_baseline": {"models_from_history": True},
}
REPLAY_SCRIPT = """
@aether.tool(query=True)
def get_order(order_id):
    return {"amount": 80}

def handle_option(option, context):
    return {"cost": get_order(context["order_id"])["amount"] * option["share"]}

with aether.run("refunds", "acme", run_id="decided", user_id="customer-1", session_id="session-1"):
    decision = aether.record_decision(
        name="refund_policy",
        context={"order_id": "A1"},
        chosen={"action": "full_refund", "cost": 80, "share": 1},
        alternatives=[{"action": "partial_refund", "cost": 32, "share": 0.4}],
    )
    handle_option(decision.chosen, decision.context)
aether.flush()
aether.replay(decision, "partial_refund", handle_option)
"""


def record_access(api):
    credentials = {role: api.create_key(role, "acme") for role in ("agent", "viewer", "operator")}
    api.admin.delete(f"/keys/{credentials['operator'][0]}").raise_for_status()
    session = api.admin.post("/sessions", headers={"Aether-Device": "device-secret"})
    api.put(f"/tenants/acme/members/{uuid.uuid4()}")
    api.put("/tenants/acme/retention", {"days": 36_500})
    webhook = api.post("/webhooks", {"tenant_id": "acme", "url": f"http://127.0.0.1:{find_free_port()}/"})
    return credentials | {"token": session.json()["token"], "webhook_secret": webhook["secret"]}


def record_drift(api):
    """`support` is steady. `changed` has a shift alert and a pinned reference period."""
    usage = {"model": "gpt-4o", "input_tokens": 400, "output_tokens": 50}
    api.ingest_runs(TrafficGenerator("acme", scores={"reward": 1}).generate_runs(200, llm=usage))
    changed = TrafficGenerator("acme", seed=1, workflow_id="changed")
    api.ingest_runs(changed.generate_runs(100))
    api.put("/workflows/acme/changed/reference")
    api.ingest_runs(changed.generate_runs(40, escalate=0.9, llm={"model": "small-2"}))
    [alert] = api.get("/workflows/acme/changed/alerts", type="shift")["items"]
    api.post(f"/workflows/acme/changed/alerts/{alert['id']}/acknowledge", {"note": "investigating"})


def record_guardrails(api):
    def check_call(run_id, action, **arguments):
        calls = [{"action": action, "arguments": arguments}]
        api.post(f"{PAYMENTS}/guardrails/check", {"calls": calls, "run_id": run_id, "user_id": "customer-1"})

    api.put(f"{PAYMENTS}/guardrails/policy", {"mode": "warn"})
    api.put(f"{PAYMENTS}/guardrails/policy", POLICY)
    api.ingest_runs([make_run("acme", n, workflow_id="payments") for n in range(5)])
    api.observe_run(make_run("acme", 5, workflow_id="payments", steps=[make_tool_step("delete_account")]))
    check_call("refund-1", "refund", amount=100)
    check_call("refund-2", "refund", amount=100)
    check_call("refund-3", "refund", amount=500)
    for amount in (1, 2, 3):
        check_call(f"wire-{amount}", "wire_money", amount=amount)
    _, denied, approved = api.get("/approvals")["items"]
    api.post(f"/approvals/{approved['id']}/approve")
    api.post(f"/approvals/{denied['id']}/deny", {"note": "unknown payee"})
    incident = api.get(f"{PAYMENTS}/guardrails/incidents")["items"][-1]
    waiver = {"rule": incident["violations"][0]["rule"], "reason": "cleanup", "expires_at": "2100-01-01"}
    api.post(f"{PAYMENTS}/guardrails/waivers", waiver)
    api.post(f"{PAYMENTS}/guardrails/incidents/{incident['id']}/accept", {"note": "expected"})


def send_trace(api, trace):
    spans = [
        make_span(1, trace=trace),
        make_chat_span(2, 1, trace=trace),
        make_tool_span(3, 1, "lookup", trace=trace),
    ]
    resource = {"service.name": "traced", "aether.tenant_id": "acme"}
    api.post("/v1/traces", to_otlp_json(make_export_request(*spans, resource=resource)))


def record_pending_work(api):
    """Records that no job has processed when the dump is taken."""
    send_trace(api, trace=2)
    reference = {"tenant_id": "acme", "workflow_id": "payments"}
    options = {"chosen": {"action": "a", "cost": 2}, "alternatives": [{"action": "b", "cost": 1}]}
    batch = {
        "runs": [make_run("acme", n, workflow_id="queued") for n in range(3)],
        "decisions": [reference | options | {"decision_id": "early", "run_id": "open", "context": {}}],
        "open_runs": [reference | {"run_id": "open", "started_at": datetime.now(UTC) - timedelta(hours=1)}],
        "losses": [reference | {"loss_id": "loss-1", "reason": "spool_full", "count": 2}],
    }
    assert api.post("/api/ingest", json.loads(json.dumps(batch, default=str)))["rejected"] == []
    api.observe_run(make_run("acme", 0, workflow_id="erased"))
    api.admin.delete("/workflows/acme/erased/runs/run-0").raise_for_status()


def write_export(api):
    lines = []
    for name in ("runs", "scores", "decisions"):
        page = {"next": None}
        while True:
            cursor = {"cursor": page["next"]} if page["next"] else {}
            page = api.get("/tenants/acme/export", list=name, **cursor)
            lines += [json.dumps(item if name == "runs" else {name: [item]}) for item in page["items"]]
            if not page["next"]:
                break
    release.EXPORT_PATH.write_bytes(gzip.compress("\n".join([*lines, ""]).encode()))


def main():
    with start_postgres(15) as server, tempfile.TemporaryDirectory() as directory:
        for path in get_migrations_directory().glob("*.sql"):
            if path.name[:14] <= release.LAST_RELEASED_MIGRATION:
                shutil.copy(path, directory)
        url = server.get_url(server.create_database())
        apply_migrations(url, Path(directory))
        with release.start_released_function(url) as api:
            credentials = record_access(api)
            record_drift(api)
            record_guardrails(api)
            release.run_released_sdk(REPLAY_SCRIPT, **api.get_environment(), AETHER_DATA_DIR=directory)
            send_trace(api, trace=1)
            wait_until(lambda: api.post("/jobs/run") and not api.get("/traces/pending")["items"])
            record_pending_work(api)
            write_export(api)
        dump = subprocess.check_output([server.programs / "pg_dump", url], text=True)
    release.DUMP_PATH.write_bytes(gzip.compress(re.sub(r"(?m)^\\(un)?restrict .*", "", dump).encode()))
    release.CREDENTIALS_PATH.write_text(json.dumps(credentials, indent=2) + "\n")


if __name__ == "__main__":
    main()
