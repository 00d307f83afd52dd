"""The standard run that every benchmark uses.

One root and 10 steps, alternating llm and tool, each with about 300 bytes of JSON in and out that
differ from step to step: 11 spans. A run is determined by its `run_index`.
"""

import random
from datetime import UTC, datetime, timedelta
from typing import Any

STEPS_PER_RUN = 10
SPANS_PER_RUN = STEPS_PER_RUN + 1
FIRST_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)

_TOOLS = ("find_customer", "get_order", "search_policies", "check_stock", "quote_shipping", "update_ticket")
_REGIONS = ("ca", "ny", "tx", "wa")
_TEXT = """
the a of to and in for on with that this your our was is has will can not please order customer account
refund delivery address payment invoice policy claim request status number item price total date week
shipped arrived damaged missing changed confirmed cancelled pending approved review support agent check
before after because however within business days warehouse carrier tracking label return exchange credit
"""
_WORDS = _TEXT.split()


def _make_payload(rng: random.Random) -> dict[str, Any]:
    return {
        "id": f"{rng.getrandbits(48):012x}",
        "role": rng.choice(("user", "assistant", "system")),
        "text": " ".join(rng.choices(_WORDS, k=26)),
        "region": rng.choice(_REGIONS),
        "amount": round(rng.uniform(1, 500), 2),
        "items": [{"sku": f"A{rng.randrange(10_000):04}", "count": rng.randint(1, 5)}],
    }


def make_standard_steps(run_index: int) -> list[dict[str, Any]]:
    """Return a run's steps without ids or times, as keyword arguments for `aether.log_step`."""
    rng = random.Random(run_index)
    steps = []
    for index in range(STEPS_PER_RUN):
        step: dict[str, Any]
        if index % 2 == 0:
            usage = {"input_tokens": rng.randint(400, 900), "output_tokens": rng.randint(40, 200)}
            step = {"name": "plan", "kind": "llm", "model": "gpt-4o", **usage}
        else:
            tool = rng.choice(_TOOLS)
            call = {"function_name": tool, "arguments": {"region": rng.choice(_REGIONS)}}
            step = {"name": tool, "kind": "tool", "tool_name": tool, "function_calls": [call]}
        steps.append(step | {"input_payload": _make_payload(rng), "output_payload": _make_payload(rng)})
    return steps


def make_standard_run(
    run_index: int, tenant_id: str = "bench", workflow_id: str = "standard"
) -> dict[str, Any]:
    """Return a run in the format of `/api/ingest`. Consecutive runs start ten seconds apart."""
    rng = random.Random(-run_index - 1)
    started_at = now = FIRST_START_TIME + timedelta(seconds=10 * run_index)
    steps = make_standard_steps(run_index)
    for step_number, step in enumerate(steps, 1):
        step |= {"step_id": f"s{step_number}", "started_at": now.isoformat()}
        now += timedelta(milliseconds=rng.uniform(50, 400))
        step["finished_at"] = now.isoformat()
    return {
        "tenant_id": tenant_id,
        "workflow_id": workflow_id,
        "run_id": f"run-{run_index}",
        "started_at": started_at.isoformat(),
        "finished_at": now.isoformat(),
        "steps": steps,
    }
