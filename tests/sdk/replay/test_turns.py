"""The arguments with which a task is called for a case of one run, or of none."""

import pytest

from aether._experiments.outcome import ReplayCase
from aether._experiments.turns import TurnPlayer


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def build_recording(*requests, **fields):
    steps = [{"kind": "llm", "input_payload": {"messages": build_messages(*texts)}} for texts in requests]
    return [{"steps": steps, **fields}]


@pytest.mark.parametrize(
    ("case_input", "recording", "turns", "expected_inputs"),
    [
        pytest.param("Hi", [], ["Hi", "Yes"], ["Hi", "Yes"], id="without_recording"),
        pytest.param(["Hi", "Yes"], [], ["Hi", "Yes"], [["Hi", "Yes"]], id="input_has_every_turn"),
        pytest.param(
            {"text": "I do not know", "user": 7},
            [],
            ["I do not know", "no"],
            [{"text": "I do not know", "user": 7}, {"text": "no", "user": 7}],
            id="later_turn_is_substring_of_first",
        ),
        pytest.param(
            "Hi", build_recording(["Hi"], ["Write: plan"]), ["Hi", "Write: plan"], ["Hi"], id="own_prompt"
        ),
        pytest.param(
            "Hi",
            build_recording(["Q: Hi"], ["Q: Hi", "Hello", "Q: Yes"]),
            [],
            ["Hi", "Yes"],
            id="prompt_template",
        ),
        pytest.param(
            "Hi",
            build_recording(
                ["Hi"], ["Hi", "Hello", "Yes"], output_payload=build_messages("Yes", "Done", "Bye")
            ),
            ["Hi", "Yes", "Bye"],
            ["Hi", "Yes"],
            id="unanswered_farewell",
        ),
    ],
)
def test_later_turns_become_inputs(case_input, recording, turns, expected_inputs):
    player = TurnPlayer(ReplayCase("case", case_input, recording, turns))
    assert list(player.iterate_inputs([])) == expected_inputs
