import threading

import pytest

import aether
from support.deployment import wait_until
from support.model_agents import AGENT_CLASSES
from support.model_server import serve_models
from support.sdk import strict_sdk


class Workflow:
    """An operator's client for the workflow `support` on a real deployment."""

    def __init__(self, api, tenant):
        self.api, self.path = api, f"/workflows/{tenant}/support"
        self.ids = {"tenant_id": tenant, "workflow_id": "support"}

    def set_policy(self, mode="block", **rules):
        self.api.put(f"{self.path}/guardrails/policy", {"mode": mode, **rules})

    def list_runs(self):
        """Return the runs, oldest first, each with its verdict."""
        assert aether.flush(60) == 0
        self.api.run_jobs()
        items = self.api.get(f"{self.path}/history")["items"]
        return [
            self.api.get(f"{self.path}/runs/{item['run_id']}")["run"] | {"verdict": item["guardrail_verdict"]}
            for item in reversed(items)
        ]

    def list_steps(self, kind, run_index=-1):
        return [step for step in self.list_runs()[run_index]["steps"] if step["kind"] == kind]

    def list_incidents(self):
        return self.api.get(f"{self.path}/guardrails/incidents")["items"]

    def list_approvals(self, **filters):
        return self.api.get("/approvals", **self.ids, **filters)["items"]

    def resolve_approval(self, resolution):
        (request,) = wait_until(lambda: self.list_approvals(state="pending"))
        self.api.post(f"/approvals/{request['id']}/{resolution}")

    def resolve_approval_in_background(self, resolution):
        threading.Thread(target=self.resolve_approval, args=(resolution,), daemon=True).start()


@pytest.fixture
def workflow(api, configured, tenant):
    with strict_sdk():
        yield Workflow(api, tenant)


@pytest.fixture
def executed_tools():
    """The log of executed tools. Every tool body appends to it."""
    return []


@pytest.fixture
def models():
    with serve_models() as server:
        yield server


@pytest.fixture(params=[(api, mode) for api in AGENT_CLASSES for mode in ("whole", "stream")], ids="-".join)
def create_agent(request, models):
    """Creates a plain loop from its tool dispatcher, for each API, streamed and not."""
    api, mode = request.param
    return lambda execute_tool: AGENT_CLASSES[api](models.url, execute_tool, stream=mode == "stream")
