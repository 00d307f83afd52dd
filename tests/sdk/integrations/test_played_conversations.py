"""A small version of benchmarks/client_capture.py, on a synthetic conversation."""

import pytest

import aether
from support.model_agents import AGENT_CLASSES
from support.model_server import make_turn
from support.played_conversations import list_expected_steps, list_stored_steps, play_in_runs


def make_tool_messages(turn, *results):
    calls = zip(turn["tool_calls"], results, strict=True)
    return [turn, *({"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in calls)]


CONVERSATION = [
    {"role": "system", "content": "Verify before refunding."},
    {"role": "user", "content": "Refund order #W1."},
    *make_tool_messages(
        make_turn("One moment.", ("verify", {"user": "ann"}), ("get_order", {"id": "#W1"}), input_tokens=11),
        "verified",
        "Error: order not found",
    ),
    make_turn("Which order?", input_tokens=22),
    {"role": "user", "content": "#W2"},
    *make_tool_messages(make_turn(None, ("refund", {"items": [1, 2], "amount": 9.5}), input_tokens=33), ""),
    make_turn("Refunded.", input_tokens=44),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent_class", AGENT_CLASSES.values())
def test_stored_run_equals_the_conversation_and_a_blocked_tool_never_runs(
    api, tenant, workflow, models, agent_class, stream
):
    aether.instrument()
    api.put(
        f"/workflows/{tenant}/guarded/guardrails/policy", {"mode": "block", "blocked_actions": ["refund"]}
    )
    (run,), executions, _ = play_in_runs(models, agent_class, stream, [CONVERSATION], "support", tenant)
    assert (aether.flush(60), executions["refund"]) == (0, 1)
    assert list_stored_steps(api, run) == list_expected_steps(CONVERSATION)
    assert len(list_expected_steps(CONVERSATION)) == 7
    _, executions, stop_count = play_in_runs(models, agent_class, stream, [CONVERSATION], "guarded", tenant)
    assert (executions, stop_count) == ({"verify": 1, "get_order": 1}, 1)
