import pytest

from aether.wire.transcript import TranscriptMessage
from aether_dashboard.components.transcript_diff import build_transcript_diff, find_first_difference


def make_transcript(call_id="1", order="W1", result='{"ok": true}', answer="Done", prompt="Be brief"):
    call = {"id": call_id, "name": "refund", "arguments": {"order": order}}
    messages = [
        {"role": "system", "content": prompt},
        {"role": "user", "content": "Refund it"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": call_id},
        {"role": "assistant", "content": answer},
    ]
    return [TranscriptMessage(run_id="r", **message) for message in messages]


@pytest.mark.parametrize(
    ("changes", "expected_index"),
    [
        ({"call_id": "2", "result": '{"ok":true}'}, 5),
        ({"answer": "No"}, 4),
        ({"result": "error"}, 2),
        ({"order": "W2"}, 2),
    ],
)
def test_the_first_difference_ignores_ids_and_keeps_a_call_with_its_result(changes, expected_index):
    assert find_first_difference(make_transcript(), make_transcript(**changes)) == expected_index


def test_the_call_is_marked_when_the_text_before_it_is_equal():
    left, right = make_transcript(), make_transcript(order="W2")
    left[2].content = right[2].content = "One moment"
    html = "".join(build_transcript_diff(("a", "b"), left, right))
    assert (html.count("turn collapsed warning"), html.count("from-assistant warning")) == (2, 0)


def test_a_changed_system_prompt_does_not_hide_the_first_difference_in_behaviour():
    html = "".join(
        build_transcript_diff(("a", "b"), make_transcript(), make_transcript(prompt="Be kind", answer="No"))
    )
    assert "The system prompts differ" in html
    assert "3 identical messages" in html
