"""Record a few runs of a small agent, then one that behaves differently.

    python examples/quickstart.py

With the `server` extra this needs no server, and `aether-observer serve` shows the runs afterwards.
With the AETHER_MONITORING_* variables set, they go to that deployment.
"""

import aether


def triage_claim(claim, route):
    """A placeholder for your agent: open a run, log each step, and return the assessment."""
    aether.init(workflow_id="quickstart", tenant_id="acme", input_payload=claim)
    aether.log_step(
        name="plan",
        kind="llm",
        model="gpt-4o-mini",
        prompt_version="planner-v1",
        decision_name="route",
        decision_value=route,
        input_tokens=640,
        output_tokens=55,
    )
    aether.log_step(
        name=route,
        kind="tool",
        tool_name=route,
        function_calls=[{"function_name": route, "arguments": claim}],
    )
    return aether.guardrail()


for route in ["policy_lookup"] * 5 + ["manual_review"]:
    result = triage_claim({"claim_type": "auto", "region": "ca"}, route)
    if not result.assessed:
        raise SystemExit(f"The run was not assessed: {result.reason}")
    print(f"{route}: severity {result.severity.value}, risk {result.risk_score:.2f}")
    for signal in result.signals:
        print(f"  {signal.kind}: {signal.summary}")

print("See the last run:", result.dashboard_url or "run `aether-observer serve`")
