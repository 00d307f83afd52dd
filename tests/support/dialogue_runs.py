"""Runs of a chat agent, whose model calls repeat the history."""

from support.runs import make_run


def make_chat_steps(messages, start_index=0):
    """One model step for each assistant message from `start_index`."""
    return [
        {
            "name": "chat",
            "kind": "llm",
            "input_payload": {"messages": messages[:index]},
            "output_payload": message,
        }
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index >= start_index
    ]


def make_dialogue(turn_count):
    return [
        {"role": role, "content": f"{label} {number}"}
        for number in range(1, turn_count + 1)
        for role, label in (("user", "Question"), ("assistant", "Answer"))
    ]


def make_turn_run(tenant_id, index, turn_number, **fields):
    """The run that answers turn `turn_number` of a dialogue."""
    steps = make_chat_steps(make_dialogue(turn_number), start_index=2 * turn_number - 1)
    return make_run(tenant_id, index, steps=steps) | fields
