"""What the client and framework integrations record reads as the conversation that took place."""

import pytest

import aether
from support.chats import make_message, make_result
from support.framework_agents import PROMPT, RUNNERS
from support.model_agents import AGENT_CLASSES
from support.model_server import make_turn
from support.played_conversations import play_in_runs


def list_turns(api, workflow):
    assert aether.flush(60) == 0
    (item,) = api.get(f"{workflow.path}/history")["items"]
    run = api.get(f"{workflow.path}/runs/{item['run_id']}")["run"]
    kinds = {step["step_id"]: step["kind"] for step in run["steps"]}
    return [
        (item["role"], item["content"], [call["name"] for call in item["tool_calls"]], kinds[item["step_id"]])
        for item in api.get(f"{workflow.path}/runs/{run['run_id']}/transcript")
    ]


@pytest.mark.parametrize("agent_class", AGENT_CLASSES.values())
def test_model_client_transcript(api, tenant, workflow, models, agent_class):
    aether.instrument()
    turn = make_turn("One moment.", ("verify", {"user": "ann"}), ("get_order", {"id": "#W1"}))
    conversation = [
        make_message("system", "Be brief."),
        make_message("user", "yes"),
        turn,
        *(make_result(call["id"], "ok") for call in turn["tool_calls"]),
        make_turn("Sure?"),
        make_message("user", "yes"),
        make_turn("Sure?"),
    ]
    play_in_runs(models, agent_class, False, [conversation], "support", tenant)
    assert list_turns(api, workflow) == [
        ("system", "Be brief.", [], "llm"),
        ("user", "yes", [], "llm"),
        ("assistant", "One moment.", ["verify", "get_order"], "llm"),
        *[("tool", "ok", [], "tool")] * 2,
        ("assistant", "Sure?", [], "llm"),
        ("user", "yes", [], "llm"),
        ("assistant", "Sure?", [], "llm"),
    ]


@pytest.mark.parametrize("name", RUNNERS)
def test_framework_transcript(api, workflow, models, name):
    def refund(amount: int) -> str:
        return "paid"

    aether.instrument(**workflow.ids)
    models.replies += [make_turn(None, ("refund", {"amount": "5"})), make_turn("Paid.")]
    RUNNERS[name]("async", models.url, [refund])
    assert [turn for turn in list_turns(api, workflow) if turn[0] != "system"] == [
        ("user", PROMPT, [], "llm"),
        ("assistant", "", ["refund"], "llm"),
        ("tool", "paid", [], "tool"),
        ("assistant", "Paid.", [], "llm"),
    ]
