"""Seeded traffic of a support agent that takes a different path on most runs."""

import random

from support.runs import make_run, make_tool_step

TASKS = {
    "Where is my parcel": ["get_order", "get_tracking"],
    "Please refund this purchase": ["get_order", "search_policy", "issue_refund"],
    "Change my delivery address": ["get_customer", "update_address"],
    "Cancel the subscription today": ["get_customer", "search_policy", "cancel_plan", "send_email"],
    "Explain these invoice charges": ["get_invoice", "search_policy"],
    "Something arrived broken": ["get_order", "open_claim", "send_email"],
}
OPTIONAL_TOOLS = ["get_customer", "search_policy", "get_notes", "get_stock", "list_orders", "get_weather"]


def make_varied_run(tenant_id, index, rng, task):
    order = f"A{rng.randrange(10**6)}"
    steps = []
    for tool in TASKS[task]:
        while rng.random() < 0.25:
            optional_tool = rng.choices(OPTIONAL_TOOLS, [32, 16, 8, 4, 2, 1])[0]
            steps.append(make_tool_step(optional_tool, page=int(rng.paretovariate(1.5))))
        arguments = {"to": "desk@example.com"} if tool == "send_email" else {"order": order}
        usage = {"input_tokens": int(rng.lognormvariate(6, 0.6)), "output_tokens": 50}
        steps.append({"name": "plan", "kind": "llm", "model": "gpt-4o", "prompt_version": "v1", **usage})
        steps.append(
            make_tool_step(tool, **arguments) | {"status": "failed" if rng.random() < 0.02 else "success"}
        )
    request = {"text": f"{task}: {order}"}
    return make_run(
        tenant_id, index, steps=steps, input_payload=request, latency_ms=rng.lognormvariate(8, 0.7)
    )


def make_varied_runs(tenant_id, count, seed, select_task=lambda index, rng: rng.choice(list(TASKS))):
    rng = random.Random(seed)
    return [make_varied_run(tenant_id, index, rng, select_task(index, rng)) for index in range(count)]
