import pytest

from support.runs import make_run


@pytest.mark.parametrize("model_name", ["Run", "Score", "OpenRun", "DropReport"])
def test_specification_does_not_require_a_tenant(api, model_name):
    required_fields = api.get("/openapi.json")["components"]["schemas"][model_name]["required"]
    assert "workflow_id" in required_fields
    assert "tenant_id" not in required_fields


@pytest.mark.parametrize(("escape", "expected"), [(r"\u0000", "\u2400"), (r"\ud800", "\ufffd")])
def test_unstorable_escape_in_argument_text_is_replaced(api, tenant, workflow_url, escape, expected):
    call = {"function_name": "search", "arguments": f'{{"query": "{escape}"}}'}
    api.observe_run(make_run(tenant, run_id="r", steps=[{"name": "plan", "function_calls": [call]}]))
    (step,) = api.get(f"{workflow_url}/runs/r")["run"]["steps"]
    assert step["function_calls"][0]["arguments"] == {"query": expected}
