import pytest

import aether
from support.guardrails import GuardedWorkflow


@pytest.fixture
def workflow(api, tenant, configured, monkeypatch):
    for name, value in api.get_environment(api.create_key("agent", tenant)).items():
        monkeypatch.setenv(name, value)
    return GuardedWorkflow(api, tenant)


@pytest.fixture
def effects():
    """The arguments of the tool calls that executed."""
    return []


@pytest.fixture
def refund_factory(effects):
    def create_refund_tool(wait=15):
        @aether.tool(wait=wait)
        def refund(amount, currency="usd", password=None):
            effects.append(amount)
            return {"refunded": amount}

        return refund

    return create_refund_tool


@pytest.fixture
def refund(refund_factory):
    return refund_factory()
