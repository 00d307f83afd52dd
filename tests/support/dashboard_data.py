"""Test data for the dashboard.

Unit tests create response models with `model_construct`, which accepts a subset of the required fields.
"""

from datetime import UTC, datetime

from aether.wire.run import Run
from aether.wire.workflows import WorkflowSummary
from support.runs import make_run, make_tool_step

WORKFLOW_IDS = {"tenant_id": "t", "workflow_id": "w"}
WORKFLOW = WorkflowSummary.model_construct(**WORKFLOW_IDS)


def make_april_date(day):
    return datetime(2026, 4, day, tzinfo=UTC)


def make_run_model(*steps):
    return Run.model_validate(make_run("t", steps=steps))


def make_prompted_run(tenant, index, version, tool):
    plan = {
        "name": "plan",
        "kind": "llm",
        "model": "gpt-4o",
        "prompt_name": "planner",
        "prompt_version": version,
    }
    return make_run(tenant, index, steps=[plan, make_tool_step(tool, order="a")])


def ingest_runs_with_shift(api, tenant):
    before = [make_prompted_run(tenant, index, "planner-v1", "lookup") for index in range(60)]
    api.ingest_runs(
        before + [make_prompted_run(tenant, index, "planner-v2", "refund") for index in range(60, 90)]
    )
