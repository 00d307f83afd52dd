"""From a thumbs-down run to a dataset, a failing gate, a fix and a passing gate. It needs no API key.

python examples/support_experiment.py

With a deployment configured, use an admin key: this records runs as an agent and reviews them as an operator.
"""

import re

import aether
from aether.typed_client import DatasetApi, WorkflowApi
from aether.wire.datasets import RunSelection

TENANT_ID, WORKFLOW_ID, DATASET = "acme", "refund-desk", "refund-answers"
ORDERS = {str(1000 + number): {"total": 20 + 5 * number, "days_old": 2 * number} for number in range(17)}
REFUND_WINDOW_DAYS = 30


@aether.tool(query=True)
def get_order(order_id: str) -> dict:
    return ORDERS[order_id]


@aether.tool
def issue_refund(order_id: str, amount: float) -> None:
    print(f"  (refunded ${amount} on order {order_id})")


def answer(message: str, window_days: int = REFUND_WINDOW_DAYS - 1) -> str:
    """The agent in production. Its default is a bug: it refuses a refund on the last day of the window."""
    order_id = re.findall(r"\d+", message)[0]
    order = get_order(order_id)
    if order["days_old"] > window_days:
        return "Sorry, this order is too old for a refund."
    if "refund order" in message:
        issue_refund(order_id, order["total"])
        return f"I have refunded ${order['total']}."
    return "Yes, this order can be refunded."


def answer_fixed(message: str) -> str:
    return answer(message, REFUND_WINDOW_DAYS)


def record_production_runs() -> None:
    for order_id in ORDERS:
        message = (
            f"Please refund order {order_id}" if order_id < "1002" else f"Can I return order {order_id}?"
        )
        with aether.run(WORKFLOW_ID, TENANT_ID, input_payload=message, run_id=f"order-{order_id}") as run:
            run.set(output_payload=answer(message))
    aether.flush()


def create_dataset(client: aether.Client) -> None:
    """The runs with no complaint keep their answers, and the thumbs-down run gets the right one."""
    workflow, datasets = (
        WorkflowApi(client, TENANT_ID, WORKFLOW_ID),
        DatasetApi(client, TENANT_ID, WORKFLOW_ID),
    )
    workflow.put_feedback("order-1015", {"thumbs": False}, "Day 30 is within the window.")
    datasets.add_runs(DATASET, RunSelection(expect_recorded_output=True), score=["!thumbs"])
    correction = RunSelection(expected_output="Yes, this order can be refunded.")
    datasets.add_runs(DATASET, correction, score=["thumbs=false"])


def main() -> None:
    print("Production:")
    record_production_runs()
    with aether.Client() as client:
        create_dataset(client)
    for name, task in (("current", answer), ("fixed", answer_fixed)):
        # The tools answer from each case's recording, so no refund is issued again.
        result = aether.run_experiment(
            name, task, DATASET, ["exact_match"], workflow_id=WORKFLOW_ID, tenant_id=TENANT_ID, strict=True
        )
        print(f"\nExperiment {name}:\n{result}")
    print("\nThe same gate from the command line:")
    options = f"--dataset {DATASET} --task {__file__}:answer_fixed --scorer exact_match --strict"
    print(f"  aether-observer experiment run {TENANT_ID} {WORKFLOW_ID} fixed {options}")


if __name__ == "__main__":
    main()
