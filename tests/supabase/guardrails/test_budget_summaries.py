import pytest

from support.guardrails import GuardedWorkflow


@pytest.mark.parametrize(
    ("budget", "run_fields", "expected"),
    [
        ({"max_latency_ms": 3000}, {"latency_ms": 3046.804874}, "3,047 ms; the budget is 3,000 ms"),
        ({"max_latency_ms": 3000}, {"latency_ms": 3000.01}, "3,001 ms; the budget is 3,000 ms"),
        ({"max_cost_usd": 0.5}, {"cost_usd": 1234.561234}, "$1,234.57; the budget is $0.50"),
        ({"max_cost_usd": 0.001}, {"cost_usd": 0.00123456}, "$0.0013; the budget is $0.001"),
    ],
)
def test_budget_summary_has_rounded_amounts_with_units(api, tenant, budget, run_fields, expected):
    guarded = GuardedWorkflow(api, tenant)
    guarded.put_policy(**budget)
    step = {"name": "answer", "kind": "llm", "model": "gpt-4o", **run_fields}
    result = guarded.evaluate_run(step, latency_ms=run_fields.get("latency_ms"))
    assert [violation["summary"] for violation in result["violations"]] == [f"The run used {expected}"]
