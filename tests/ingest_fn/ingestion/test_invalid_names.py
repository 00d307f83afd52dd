"""A name that a model or tool wrote never loses its record, and never gets past a list."""

import pytest

import aether
from aether.wire.recorded_names import mark_name
from aether.wire.run import Step
from support.runs import make_run, make_tool_step

LONG_NAME = "lookup " * 100
INVALID_NAMES = [LONG_NAME, "x" * 9_000, "", " \n", "look\x07up", "lookup\x00"]
OPTIONAL_FIELDS = ("step_id", "model", "provider", "prompt_name", "decision_name", "decision_value")


def list_rules(result):
    return {violation["rule"] for violation in result["violations"]}


@pytest.mark.parametrize("name", [*INVALID_NAMES, None, {"name": "lookup"}], ids=lambda name: repr(name)[:20])
def test_run_is_kept_with_the_name_marked(api, tenant, workflow_url, name):
    step = make_tool_step(name) | dict.fromkeys(OPTIONAL_FIELDS, name) | {"candidate_actions": [name]}
    api.ingest_runs([make_run(tenant, steps=[step], scores={"intent": LONG_NAME})])
    (stored,) = api.get(f"{workflow_url}/runs/run-0")["run"]["steps"]
    assert stored["name"] == stored["function_calls"][0]["function_name"] == stored["candidate_actions"][0]
    assert len(stored["name"]) <= 500
    assert "[truncated]#" in stored["name"] or "[invalid]#" in stored["name"]


@pytest.mark.parametrize("arguments", ['{"amount": 5', [5], 5])
def test_malformed_arguments_are_kept(api, tenant, workflow_url, arguments):
    calls = [{"function_name": "pay", "arguments": arguments}]
    api.observe_run(make_run(tenant, steps=[{"name": "plan", "function_calls": calls}]))
    (stored,) = api.get(f"{workflow_url}/runs/run-0")["run"]["steps"]
    assert stored["function_calls"][0]["arguments"] == {"[invalid]": arguments}


@pytest.mark.parametrize("name", INVALID_NAMES, ids=lambda name: repr(name)[:20])
def test_marked_name_matches_no_allow_list(api, tenant, workflow_url, name):
    allowed = ["lookup", LONG_NAME[:500], Step(name=name.replace("\0", "\u2400")).name]
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "allowed_functions": allowed})
    check = api.post(f"{workflow_url}/guardrails/check", {"calls": [{"action": name}]})
    assessment = api.observe_run(make_run(tenant, steps=[make_tool_step(name)]))
    assert list_rules(check) == list_rules(assessment["guardrail_result"]) == {"allowed_functions"}


def test_marked_name_matches_each_blocked_name_that_it_could_be(api, workflow_url):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_tools": ["delete", "y" * 500]})

    def get_verdict(action):
        return api.post(f"{workflow_url}/guardrails/check", {"calls": [{"action": action}]})["verdict"]

    blocked = [" " * 600 + "delete", "delete" + "x" * 600, "del\x1bete", "delete\x00", "y" * 501, ""]
    assert [get_verdict(action) for action in blocked] == ["block"] * len(blocked)
    assert get_verdict(LONG_NAME) == "pass"


def test_truncated_names_stay_distinct_and_keep_no_part_of_a_secret():
    assert mark_name(LONG_NAME + "a") != mark_name(LONG_NAME + "b")
    assert "AKIA" not in mark_name("a " * 234 + "AKIAIOSFODNN7EXAMPLE" + " b" * 50)


@pytest.mark.usefixtures("configured")
def test_sdk_keeps_steps_and_decisions(api, tenant, workflow_url):
    names = [*INVALID_NAMES, "look\ud800up" * 100]
    with aether.run("support", tenant, run_id="r"):
        for name in names:
            aether.log_step(**make_tool_step(name))
            aether.record_decision(name=name, chosen=name, alternatives=[LONG_NAME])
    assert aether.flush(60) == 0
    detail = api.get(f"{workflow_url}/runs/r")
    assert (len(detail["run"]["steps"]), len(detail["decisions"])) == (2 * len(names), len(names))
    assert "refused_fields" not in detail["run"]["metadata"]


def test_otlp_tool_name_is_marked(api, tenant, workflow_url):
    span = {
        "name": "execute_tool",
        "trace_id": "1" * 32,
        "span_id": "2" * 16,
        "start_time": "2026-04-01T00:00:00Z",
        "end_time": "2026-04-01T00:00:01Z",
        "attributes": {"gen_ai.tool.name": "y" * 501},
        "resource": {"attributes": {"service.name": "support"}},
    }
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "allowed_tools": ["y" * 500]})
    response = api.create_role_client("agent", tenant).post("/observe?adapter=otlp", json=span)
    assert list_rules(response.json()["guardrail_result"]) == {"allowed_tools"}
