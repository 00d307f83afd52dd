"""Decisions with priced alternatives, to replay and to rank by opportunity cost."""

from typing import Any

import aether
from aether_ingest.simulation import Claim, generate_claims
from aether_stack.demo.workflow import DEMO_TENANT_ID, DemoWorkflow

# Each option is (cost relative to the claim amount, days). The agent prefers the first, which costs most.
OPTIONS_BY_DECISION = {
    "settlement": {"dealer_repair": (1.3, 4), "partner_garage": (0.85, 7), "cash_settlement": (1.0, 2)},
    "transport": {"rental_car": (0.2, 1), "courtesy_car": (0.08, 3), "taxi_vouchers": (0.14, 1)},
}


@aether.tool(query=True)
def repair_quotes(claim_id: str) -> dict[str, Any]:
    raise NotImplementedError("called only in a replay, which returns the recorded output")


@aether.tool
def book_settlement(claim_id: str, cost: int) -> dict[str, bool]:
    raise NotImplementedError("called only in a replay, which does not execute side effects")


def settle_claim(option: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """The replay handler: book the settlement for `option`."""
    cost = repair_quotes(context["claim_id"])[option["action"]]
    book_settlement(context["claim_id"], cost)
    return {"cost": cost}


def simulate_traffic(workflow: DemoWorkflow) -> None:
    decisions = [
        decision
        for claim in generate_claims(40, workflow.end_time, "repairs", hours=120)
        for decision in _record_claim(workflow, claim)
    ]
    workflow.wait_until_assessed()
    # `aether.record_decision` uses the current time, and these decisions have past timestamps.
    workflow.admin_api.ingest_batch({"decisions": decisions})
    settlement = workflow.admin_api.get_decision(decisions[-2]["decision_id"], tenant_id=DEMO_TENANT_ID)
    aether.replay(settlement.to_json_object(), settlement.alternatives[0]["action"], settle_claim)


def _record_claim(workflow: DemoWorkflow, claim: Claim) -> list[dict[str, Any]]:
    """Record one claim's run, and return its decisions."""
    options_by_decision = {
        name: _generate_options(claim, typical_options)
        for name, typical_options in OPTIONS_BY_DECISION.items()
    }
    quotes = {option["action"]: option["cost"] for option in options_by_decision["settlement"]}
    claim.add_tool_step("repair_quotes", "query", {"claim_id": claim.claim_id}, quotes)
    decisions = []
    for name, (chosen, *discarded) in options_by_decision.items():
        claim.add_model_step(f"choose_{name}", name, chosen["action"], list(OPTIONS_BY_DECISION[name]))
        context = {"claim_id": claim.claim_id, **claim.route}
        step = {"step_id": f"s{len(claim.steps)}", "timestamp": claim.current_time}
        decisions.append(
            {"name": name, "context": context, "chosen": chosen, "alternatives": discarded, **step}
        )
    settlement = options_by_decision["settlement"][0]
    booking = {"claim_id": claim.claim_id, "cost": settlement["cost"]}
    claim.add_tool_step("book_settlement", "side_effect", booking, {"done": True})
    (run_id,) = workflow.record_runs(claim.build_run(settlement["action"]))
    run_identifiers = {"tenant_id": DEMO_TENANT_ID, "workflow_id": workflow.workflow_id, "run_id": run_id}
    return [
        decision | run_identifiers | {"decision_id": f"{run_id}-{decision['name']}"} for decision in decisions
    ]


def _generate_options(claim: Claim, typical_options: dict[str, tuple[float, int]]) -> list[dict[str, Any]]:
    """Return the priced options, with the agent's choice first."""
    options = [
        {
            "action": action,
            "cost": round(claim.amount * relative_cost * claim.rng.uniform(0.85, 1.15)),
            "days": days,
        }
        for action, (relative_cost, days) in typical_options.items()
    ]
    options.insert(0, options.pop(claim.sample_index([6, 3, 1])))
    return options
