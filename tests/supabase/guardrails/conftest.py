import pytest

from support.guardrails import GuardedWorkflow


@pytest.fixture
def guarded(api, tenant):
    return GuardedWorkflow(api, tenant)
