import pytest

from support.runs import make_run


@pytest.fixture
def target(tenant):
    return {"tenant_id": tenant, "workflow_id": "support", "environment": "dev"}


def test_last_seeded_run_drifts_and_violates_the_policy(api, workflow_url, target):
    drifted = api.post("/demo/seed", target)["drifted_run"]
    assert {"decision_outcome_drift", "function_arguments_drift"} <= {
        signal["kind"] for signal in drifted["signals"]
    }
    assert {violation["kind"] for violation in drifted["guardrail_result"]["violations"]} == {
        "decision_guardrail_violation",
        "action_guardrail_violation",
        "approval_required_action",
        "function_guardrail_violation",
        "function_contract_violation",
    }
    last, *normal = api.get(f"{workflow_url}/history", limit=1000)["items"]
    assert (last["run_id"], last["guardrail_verdict"]) == (drifted["run_id"], "warn")
    assert {(run["simulated"], run["environment"], run["guardrail_verdict"]) for run in normal} == {
        (True, "dev", "pass")
    }
    assert len({run["step_count"] for run in normal}) > 1


def test_seeding_is_idempotent_for_each_environment(api, target):
    first, second = api.post("/demo/seed", target), api.post("/demo/seed", target)
    assert (second["accepted"], second["duplicates"], second["rejected"]) == (0, first["accepted"], [])
    assert api.post("/demo/seed", target | {"environment": "prod"})["accepted"] == first["accepted"]


def test_workflow_with_real_runs_is_not_seeded(api, workflow_url, tenant, target):
    api.observe_run(make_run(tenant))
    assert api.admin.post("/demo/seed", json=target).status_code == 409
    assert api.admin.get(f"{workflow_url}/guardrails/policy").status_code == 404


def test_real_policy_is_never_replaced(api, workflow_url, target):
    api.post("/demo/seed", target)
    api.put(
        f"{workflow_url}/guardrails/policy", api.get(f"{workflow_url}/guardrails/policy") | {"mode": "block"}
    )
    assert api.admin.post("/demo/seed", json=target).status_code == 409
    assert api.get(f"{workflow_url}/guardrails/policy")["mode"] == "block"


@pytest.mark.parametrize(("role", "own_tenant"), [("agent", True), ("auditor", True), ("operator", False)])
def test_only_the_tenants_operator_may_seed(api, tenant, target, role, own_tenant):
    with api.create_role_client(role, tenant if own_tenant else "another") as client:
        assert client.post("/demo/seed", json=target).status_code == 403
