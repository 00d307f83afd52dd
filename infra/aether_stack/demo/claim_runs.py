"""Add nested steps, sessions and tags to simulated claim runs."""

from typing import Any


def nest_investigation_steps(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the steps between `plan` and `decide` under a parent step named `investigate`."""
    names = [step["name"] for step in steps]
    start, end = names.index("plan") + 1, names.index("decide")
    timestamps = {"started_at": steps[start]["started_at"], "finished_at": steps[end - 1]["finished_at"]}
    parent = {"name": "investigate", "step_id": "investigate", "kind": "system", **timestamps}
    children = [step | {"parent_step_id": "investigate"} for step in steps[start:end]]
    return [*steps[:start], parent, *children, *steps[end:]]


def enrich_run(run: dict[str, Any]) -> dict[str, Any]:
    """Return `run` with nested steps, a tag for its claim type, and a session for its user and date."""
    return run | {
        "steps": nest_investigation_steps(run["steps"]),
        "session_id": f"{run['user_id']}-{run['started_at']:%m%d}",
        "tags": [run["input_payload"]["claim_type"]],
    }
