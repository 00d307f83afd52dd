"""Record a refund decision, then replay a discarded alternative through the same code.

python examples/refund_replay.py
"""

import aether

ORDERS = {"ORD-1042": {"amount": 500, "customer_tier": "gold"}}


@aether.tool(query=True)
def order_lookup(order_id: str) -> dict:
    return ORDERS[order_id]


@aether.tool
def refund_execute(order_id: str, amount: float) -> None:
    print(f"Refunded {amount} on {order_id}.")


def execute_option(option, context):
    """Execute one option: the chosen one in a real run, and a discarded one in a replay."""
    order = order_lookup(context["order_id"])
    amount = order["amount"] * option["share"]
    refund_execute(context["order_id"], amount)
    return {"cost": amount}


if __name__ == "__main__":
    with aether.run(workflow_id="refunds", tenant_id="acme"):
        decision = aether.record_decision(
            name="refund_policy",
            context={"order_id": "ORD-1042"},
            chosen={"action": "full_refund", "cost": 500, "share": 1},
            alternatives=[{"action": "partial_refund", "cost": 200, "share": 0.4}],
        )
        execute_option(decision.chosen, decision.context)

    diff = aether.replay(decision, "partial_refund", execute_option)
    print(f"partial_refund would have changed the cost by {diff.opportunity_cost}:")
    for call in diff.tools:
        print(f"  {call.status:<9} {call.name} {call.inputs}")
    print("The same from the command line:")
    handler = f"{__file__}:execute_option"
    print(f"  aether-observer replay {decision.decision_id} partial_refund --handler {handler}")
