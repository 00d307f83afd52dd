"""A run that populates every fact dimension, and accessors for its assessment."""

from support.runs import make_run, make_tool_step


def make_claim_run(tenant_id, index=0, **fields):
    plan = {
        "name": "plan",
        "kind": "llm",
        "model": "gpt-4o",
        "prompt_version": "planner-v1",
        "decision_name": "routing",
        "decision_value": "policy_lookup",
        "selected_action": "policy_lookup",
        "candidate_actions": ["policy_lookup", "web_search"],
        "function_calls": [{"function_name": "route_claim", "arguments": {"region": "ca", "priority": 1}}],
        "input_tokens": 400,
        "output_tokens": 100,
        "cost_usd": 0.002,
    }
    defaults = {
        "input_payload": {"claim_type": "auto", "region": "ca"},
        "output_payload": {"decision": "review", "confidence": 0.74},
        "datasets": [{"name": "claims_policy", "version": "2026-01"}],
        "latency_ms": 1500,
        "steps": [
            plan,
            make_tool_step("policy_lookup", region="ca") | {"output_payload": {"rules": 3}},
            make_tool_step("get_history", years=5),
        ],
    }
    return make_run(tenant_id, index, **defaults | fields)


def get_signal_kinds(assessment):
    return {signal["kind"] for signal in assessment["signals"]}


def is_flagged(assessment):
    return assessment["severity"] in ("medium", "high", "critical")
