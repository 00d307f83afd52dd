"""Recent runs, and monitors of them."""

from datetime import UTC, datetime, timedelta


def make_recent_run(tenant_id, index, minutes_ago=1.0, *, latency_ms=1000, model="small", **fields):
    """A run of the workflow `support` that ended `minutes_ago`, with a model call that cost $0.25."""
    finished_at = datetime.now(UTC) - timedelta(minutes=minutes_ago)
    tokens = {"input_tokens": 100, "output_tokens": 10}
    return {
        "tenant_id": tenant_id,
        "workflow_id": "support",
        "run_id": f"run-{index}",
        "started_at": (finished_at - timedelta(milliseconds=latency_ms)).isoformat(),
        "finished_at": finished_at.isoformat(),
        "steps": [
            {"name": "plan", "kind": "llm", "model": model, "cost_usd": 0.25, **tokens},
            *fields.pop("tool_steps", ()),
        ],
    } | fields


def make_monitor(metric="error_rate", operator=">", threshold=0.1, **fields):
    condition = {"metric": metric, "operator": operator, "threshold": threshold, "window_seconds": 900}
    return {"name": "Watch"} | condition | fields
