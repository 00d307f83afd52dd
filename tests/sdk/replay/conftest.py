import asyncio

import pytest

import aether
from support.replay_tools import (
    executed,
    increment_counter,
    lookup,
    read_credentials,
    refund,
)


@pytest.fixture
def decision(configured, tenant):
    executed.clear()
    with aether.run("support", tenant):
        (
            lookup("o1"),
            lookup("o2"),
            read_credentials(),
            asyncio.run(increment_counter()),
            asyncio.run(increment_counter()),
        )
        record = aether.record_decision(
            context={"order_id": "o1"},
            chosen={"action": "full", "cost": 500},
            alternatives=[{"action": "partial", "cost": 200, "share": 0.3}],
        )
        refund(500)
    assert executed.count("refund") == 1
    executed.clear()
    return record


@pytest.fixture
def delivered_runs(delivered_runs, monkeypatch):
    """The mock endpoint reports no policy mode, which by default stops a side effect."""
    monkeypatch.setenv("AETHER_GUARDRAILS_ON_NO_ANSWER", "run")
    return delivered_runs
