"""Runs whose model calls repeat a conversation's history, and queries for the values stored for them."""

import json

from support.runs import make_run

SYSTEM_MESSAGE = {"role": "system", "content": "You are the support agent of an online shop. " * 4}
TOOLS = [{"type": "function", "function": {"name": "find_order", "description": "Finds an order. " * 8}}]


def make_messages(*texts):
    """Messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def make_chat_run(tenant_id, number, *histories, system_message=SYSTEM_MESSAGE, **fields):
    """A run with one model call for each of `histories`."""
    steps = [
        {
            "step_id": f"call-{index}",
            "name": "chat",
            "kind": "llm",
            "input_payload": {"messages": [system_message, *history], "tools": TOOLS},
        }
        for index, history in enumerate(histories)
    ]
    return make_run(tenant_id, number, steps=steps, **fields)


def list_stored_values(api, tenant_id):
    """Each shared value of the tenant's workflows, as often as it is stored."""
    rows = api.execute_sql(
        """select text from aether.workflows as w join aether.message_blocks on workflow = w.id,
            unnest(texts) as text
        where tenant_id = %s and text is not null""",
        tenant_id,
    )
    return [json.loads(row["text"]) for row in rows]


def read_stored_steps(api, tenant_id):
    """The steps of the tenant's runs, by attempt id."""
    rows = api.execute_sql("select run_id, run from aether_observations where tenant_id = %s", tenant_id)
    return {row["run_id"]: row["run"]["steps"] for row in rows}
