"""Policies and shared functions for tests of the SDK's guardrail checks."""

from contextlib import suppress

import aether
from aether import WorkflowGuardrailStop

MAX_AMOUNT_POLICY = {"argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}]}
APPROVAL_POLICY = {"require_approval_actions": ["refund"], "allowed_actions": ["lookup"]}


def fetch_run_detail(workflow, run):
    aether.flush()
    workflow.api.run_jobs()
    return workflow.api.get(f"/workflows/{workflow.tenant}/support/runs/{run.run_id}")


def fetch_guardrail_result(workflow, run):
    return fetch_run_detail(workflow, run)["assessment"]["guardrail_result"]


def call_ignoring_stop(function, *args):
    with suppress(WorkflowGuardrailStop):
        return function(*args)
