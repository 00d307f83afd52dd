"""A thumbs-down run became a dataset case. See Experiments: one fix fails the gate, and the next passes."""

import re
from datetime import timedelta
from functools import partial
from typing import Any

import aether
from aether.typed_client import DatasetApi
from aether.wire.datasets import RunSelection
from aether_stack.demo.workflow import DEMO_TENANT_ID, DemoWorkflow

DATASET = "return-answers"
WINDOW_DAYS = 30
ORDER_AGES_DAYS = {str(5200 + number): 3 * number for number in range(24)}
THUMBS_DOWN_ORDER_ID = "5210"
ACCEPTANCE = "Yes, you can return this order. I have emailed you a label."
REFUSAL = f"Sorry, this order is past our {WINDOW_DAYS}-day return window."


@aether.tool(query=True)
def get_order(order_id: str) -> dict[str, Any]:
    return {"order_id": order_id, "days_since_delivery": ORDER_AGES_DAYS[order_id]}


def answer_question(question: str, window_days: int) -> str:
    order = get_order(re.findall(r"\d+", question)[0])
    reply = ACCEPTANCE if order["days_since_delivery"] <= window_days else REFUSAL
    aether.log_step(
        "chat",
        "llm",
        model="gpt-4o-mini",
        input_payload={"messages": [{"role": "user", "content": question}]},
        output_payload={"role": "assistant", "content": reply},
        input_tokens=310,
        output_tokens=len(reply) // 4,
    )
    return reply


def simulate_traffic(workflow: DemoWorkflow) -> None:
    for index, order_id in enumerate(ORDER_AGES_DAYS):
        question = f"Can I still return order {order_id}?"
        started_at = workflow.end_time - timedelta(seconds=len(ORDER_AGES_DAYS) - index)
        with workflow.open_run(
            run_id=f"order-{order_id}", input_payload=question, started_at=started_at
        ) as run:
            reply = answer_question(question, WINDOW_DAYS - 1)
            run.set(output_payload=reply, finished_at=started_at + timedelta(seconds=0.8))
    workflow.wait_until_assessed()
    comment = "Day 30 is within the window."
    workflow.workflow_api.put_feedback(f"order-{THUMBS_DOWN_ORDER_ID}", {"thumbs": False}, comment)
    client = workflow.admin_api.client
    datasets = DatasetApi(client, DEMO_TENANT_ID, workflow.workflow_id)
    datasets.add_runs(DATASET, RunSelection(expect_recorded_output=True), score=["!thumbs"])
    datasets.add_runs(DATASET, RunSelection(expected_output=ACCEPTANCE), score=["thumbs=false"])
    for name, window_days in (("accept-every-return", 365), ("include-last-day", WINDOW_DAYS)):
        aether.run_experiment(
            name,
            partial(answer_question, window_days=window_days),
            DATASET,
            ["exact_match"],
            workflow_id=workflow.workflow_id,
            tenant_id=DEMO_TENANT_ID,
            client=client,
        )
