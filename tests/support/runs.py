"""Runs for tests."""

from datetime import UTC, datetime, timedelta

START = datetime(2026, 4, 1, tzinfo=UTC)


def make_tool_step(name, **arguments):
    calls = [{"function_name": name, "arguments": arguments}]
    return {"name": name, "kind": "tool", "tool_name": name, "selected_action": name, "function_calls": calls}


def make_run(tenant_id, n=0, **fields):
    """The n-th run of the workflow `support`; runs are ten minutes apart and last a second."""
    started_at = START + timedelta(minutes=10 * n)
    return {
        "tenant_id": tenant_id,
        "workflow_id": "support",
        "run_id": f"run-{n}",
        "started_at": started_at.isoformat(),
        "finished_at": (started_at + timedelta(seconds=1)).isoformat(),
        "steps": [{"name": "plan", "kind": "llm", "model": "gpt-4o"}, make_tool_step("lookup", region="ca")],
    } | fields
