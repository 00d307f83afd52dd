"""The SDK of release 1 works against the current function, and what it wrote is read by the current code."""

import json

from aether_stack.cli import main
from support.release import EXPORT_PATH, read_exported_records, run_released_sdk
from support.sdk import run_script

AGENT_SCRIPT = """
import json, os

executed = []

@aether.tool(wait=False)
def refund(amount):
    executed.append(amount)

@aether.tool(wait=False)
def wire_money(amount):
    executed.append(amount)

errors = []
with aether.run("support", os.environ["TENANT"], run_id="guarded"):
    for function, amount in ((refund, 40), (refund, 500), (wire_money, 7)):
        try:
            function(amount)
        except aether.WorkflowGuardrailStop as stop:
            errors.append(type(stop).__name__)

aether.init("support", os.environ["TENANT"], run_id="assessed")
aether.log_step(name="plan", kind="llm", model="gpt-4o", input_tokens=10, output_tokens=5)
aether.score("reward", 1)
options = {"chosen": {"action": "a", "cost": 2}, "alternatives": [{"action": "b", "cost": 1}]}
decision = aether.record_decision(name="route", context={}, **options)
assessment = aether.guardrail()
aether.flush()
diff = aether.replay(decision.decision_id, "b", lambda option, context: {"cost": option["cost"]})
print(json.dumps([executed, errors, assessment.assessed, diff.opportunity_cost, aether.losses()]))
"""
SPOOL_SCRIPT = """
import os

for index in range(3):
    with aether.run("support", os.environ["TENANT"], run_id=f"run-{index}"):
        aether.log_step(name="plan", input_payload={"text": f"caf\\xe9 {index}"})
        aether.score("reward", index)
        options = {"chosen": {"action": "a"}, "alternatives": [{"action": "b"}]}
        aether.record_decision(name="route", context={}, **options)
os._exit(0)
"""


def test_the_released_sdk_records_checks_and_replays(api, tenant, workflow_url, configured):
    policy = {
        "mode": "block",
        "argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}],
        "require_approval_actions": ["wire_money"],
    }
    api.put(f"{workflow_url}/guardrails/policy", policy)
    output = run_released_sdk(AGENT_SCRIPT, TENANT=tenant)
    assert json.loads(output) == [[40], ["WorkflowGuardrailStop", "ApprovalPending"], True, -1, {}]
    assert api.get(f"{workflow_url}/runs/guarded")["run"]["status"] == "blocked"
    stored = api.get(f"{workflow_url}/runs/assessed")
    assert (len(stored["decisions"]), len(stored["scores"])) == (1, 1)


def test_a_spool_that_the_released_sdk_wrote_is_delivered(api, tenant, workflow_url, configured):
    run_released_sdk(SPOOL_SCRIPT, TENANT=tenant, AETHER_MONITORING_PASSWORD="incorrect")
    assert api.get("/workflows", tenant_id=tenant)["items"] == []
    assert run_script("print(aether.flush(30), aether.losses())").stdout == "0 {}\n"
    for index in range(3):
        stored = api.get(f"{workflow_url}/runs/run-{index}")
        assert stored["run"]["steps"][0]["input_payload"] == {"text": f"café {index}"}
        assert (len(stored["decisions"]), len(stored["scores"])) == (1, 1)


def test_a_released_export_is_imported_completely(create_api, monkeypatch):
    api = create_api()
    for name, value in api.get_environment().items():
        monkeypatch.setenv(name, value)
    assert main.main(["observe", str(EXPORT_PATH)]) == 0
    records = read_exported_records()
    expected_counts = {
        "runs": sum("run_id" in record for record in records),
        "scores": sum(list(record) == ["scores"] for record in records),
        "decisions": sum(list(record) == ["decisions"] for record in records),
    }
    assert all(expected_counts.values())
    for table, expected_count in expected_counts.items():
        assert api.execute_sql(f"select count(*) from aether.{table}") == [{"count": expected_count}]
