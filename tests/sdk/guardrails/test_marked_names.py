import pytest

import aether


@pytest.mark.parametrize("name", ["x " * 400, " ", "look\x00up", "look\ud800up" * 100], ids=range(4))
def test_check_of_an_invalid_name_is_blocked_and_recorded(api, workflow_url, stored_run, name):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "allowed_tools": ["lookup"]})
    with aether.run("support") as run, pytest.raises(aether.WorkflowGuardrailStop, match="is not allowed"):
        aether.check(name)
    assert [step["status"] for step in stored_run(run)["steps"]] == ["blocked"]
