import json

import pytest

from aether.normalization.messages import (
    TranscriptBuilder,
    build_transcript,
    get_previews,
    get_searchable_texts,
    parsing,
)
from aether.wire.run import Run
from support.chats import make_call, make_message, make_model_step, make_result
from support.runs import make_run, make_tool_step

SYSTEM = make_message("system", "Be brief.")
CHAT = [
    make_message(role, text)
    for role, text in zip(
        ["user", "assistant"] * 4,
        ["Refund?", "Sure?", "yes", "Really?", "yes", "Really?", "yes", "Done."],
        strict=True,
    )
]
TEXTS = [message["content"] for message in CHAT]


def create_run(*steps, index=0, **fields):
    return Run.model_validate(make_run("acme", index, steps=list(steps), **fields))


def list_texts(*runs):
    builder = TranscriptBuilder()
    for run in runs:
        builder.add_run(run)
    return [message.content for message in builder.messages]


@pytest.mark.parametrize("window", [1, 2, 3, 100])
def test_each_message_appears_once_however_the_history_is_trimmed(window):
    steps = [make_model_step([SYSTEM, *CHAT[max(0, end - window) : end]], CHAT[end]) for end in (1, 3, 5, 7)]
    assert list_texts(create_run(*steps, input_payload="Refund?", output_payload="Done.")) == [
        "Be brief.",
        *TEXTS,
    ]
    runs = [create_run(step, index=index) for index, step in enumerate(steps)]
    assert list_texts(*runs) == ["Be brief.", *TEXTS]


def test_runs_with_only_plain_turns_read_as_one_conversation():
    runs = [
        create_run(index=index, input_payload={"question": TEXTS[index]}, output_payload=TEXTS[index + 1])
        for index in (0, 2, 4, 6)
    ]
    assert list_texts(*runs) == TEXTS


def test_summary_and_edited_message_are_added_once():
    summary, edited = make_message("user", "Summary"), make_message("user", "no")
    steps = [
        make_model_step(CHAT[:3], CHAT[3]),
        make_model_step([summary, CHAT[3], CHAT[4]], "A"),
        make_model_step([summary, CHAT[3], edited], "B"),
    ]
    assert list_texts(create_run(*steps)) == [*TEXTS[:4], "Summary", "yes", "A", "no", "B"]


def test_retry_second_instrumentation_and_classifier_repeat_nothing():
    steps = [
        make_model_step([SYSTEM, *CHAT[:3]], None, status="failed"),
        make_model_step([make_message("system", "Classify."), CHAT[2]], "consent"),
        make_model_step([SYSTEM, *CHAT[:3]], CHAT[3]),
        make_model_step(json.dumps([SYSTEM, *CHAT[:3]]), "Really?"),
    ]
    assert list_texts(create_run(*steps)) == ["Be brief.", "Classify.", *TEXTS[:3], "consent", "Really?"]


def test_tool_step_and_tool_message_are_one_turn_after_the_sub_agent():
    call = make_call("c1", "research", topic="tides")
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "c1", "name": "research", "input": {}}],
    }
    use["content"][0]["input"] = {"topic": "tides"}
    run = create_run(
        make_model_step(CHAT[:1], use),
        make_tool_step("research", topic="tides") | {"output_payload": {"answer": 1}},
        make_model_step([make_message("user", "tides")], "Moon.", parent_step_id="s2"),
        make_model_step([CHAT[0], call, make_result("c1", '{"answer": 1}')], "Done."),
    )
    transcript = build_transcript(run)
    assert [(message.role, message.content, message.step_id) for message in transcript] == [
        ("user", "Refund?", "s1"),
        ("assistant", "", "s1"),
        ("user", "tides", "s3"),
        ("assistant", "Moon.", "s3"),
        ("tool", '{"answer": 1}', "s2"),
        ("assistant", "Done.", "s4"),
    ]
    assert [(call.id, call.step_id) for call in transcript[1].tool_calls] == [("c1", "s2")]
    assert (transcript[4].tool_call_id, transcript[4].tool_name) == ("c1", "research")


@pytest.mark.parametrize("call_ids", [("a", "b", "c"), ("a", "a", "a"), (None, None, None)])
def test_equal_calls_keep_their_own_results(call_ids):
    history, steps = CHAT[:1], []
    for call_id, result in zip(call_ids, ["pending", "pending", "ready"], strict=True):
        steps.append(make_model_step(history, make_call(call_id, "poll")))
        history = [*history, make_call(call_id, "poll"), make_result(call_id, result)]
    steps += [make_model_step(history, None, status="failed"), make_model_step(history, "Done.")]
    assert list_texts(create_run(*steps)) == ["Refund?", "", "pending", "", "pending", "", "ready", "Done."]


def test_run_without_messages_uses_its_input_steps_and_output():
    run = create_run(
        {"name": "agent", "kind": "llm", "input_payload": {"text": "Pay"}, "output_payload": {"text": "OK"}},
        make_tool_step("pay", to="東京") | {"status": "blocked", "error": "not allowed"},
        input_payload={"text": "Pay", "order": 7},
        output_payload={"paid": False},
    )
    transcript = build_transcript(run)
    assert [(message.role, message.is_error) for message in transcript] == [
        ("user", False),
        ("assistant", False),
        ("tool", True),
        ("assistant", False),
    ]
    expected = ['Pay\n\n{"order":7}', "OK", '{"to":"東京"}', "not allowed", '{"paid":false}']
    assert get_searchable_texts(transcript) == expected


def test_steps_are_linked_to_a_conversation_that_only_the_output_has():
    messages = [CHAT[0], make_call("c1", "refund"), make_result("c1", "ok"), CHAT[-1]]
    model_step = {"name": "chat", "kind": "llm"}
    run = create_run(model_step, make_tool_step("refund"), model_step, output_payload={"messages": messages})
    assert [(message.content, message.step_id) for message in build_transcript(run)] == [
        ("Refund?", None),
        ("", "s1"),
        ("ok", "s2"),
        ("Done.", "s3"),
    ]


def test_previews_and_searchable_text_exclude_the_system_prompt():
    transcript = build_transcript(create_run(make_model_step([SYSTEM, *CHAT[:3]], "a\n b" + "c" * 300)))
    assert get_previews(transcript) == ("Refund?", "a b" + "c" * 196 + "…")
    assert get_searchable_texts(transcript)[:3] == TEXTS[:3]


def test_shared_messages_are_read_a_constant_number_of_times(monkeypatch):
    read_items, read_message = [], parsing.read_message
    monkeypatch.setattr(parsing, "read_message", lambda item: read_items.append(item) or read_message(item))
    history = [make_message(("user", "assistant")[index % 2], f"turn {index}") for index in range(400)]
    steps = [make_model_step([SYSTEM, *history[:end]], history[end]) for end in range(1, 400, 2)]
    assert len(build_transcript(create_run(*steps))) == 401
    assert len(read_items) < 3 * 401


def test_tool_steps_follow_the_text_that_requests_them():
    actions = ["Thought: look\nAction: find\nAction Input: {}", "Action: refund\nAction Input: {}"]
    state = [CHAT[0], *(make_message("assistant", text) for text in actions), CHAT[-1]]
    steps = [make_tool_step(name) | {"output_payload": f"{name} result"} for name in ("find", "refund")]
    run = create_run(*steps, output_payload={"messages": state})
    assert list_texts(run) == ["Refund?", actions[0], "find result", actions[1], "refund result", "Done."]


@pytest.mark.parametrize(
    ("tool_end", "expected"), [(9, ["Refund?", "Sure?", "ok"]), (2, ["ok", "Refund?", "Sure?"])]
)
def test_tool_result_follows_an_agent_that_ran_within_its_duration(tool_end, expected):
    def make_times(start, end):
        return {"started_at": f"2027-01-01T00:00:0{start}Z", "finished_at": f"2027-01-01T00:00:0{end}Z"}

    run = create_run(
        make_tool_step("ask") | make_times(1, tool_end) | {"output_payload": "ok"},
        {"name": "specialist", "kind": "other", "step_id": "agent"} | make_times(3, 8),
        make_model_step([CHAT[0]], CHAT[1]) | make_times(4, 7) | {"parent_step_id": "agent"},
    )
    assert [text for text in list_texts(run) if text] == expected


def test_messages_without_captured_content_make_no_turns():
    step = {"name": "chat", "kind": "llm", "input_payload": [{"role": "user"}]}
    step["output_payload"] = [{"index": 0, "finish_reason": "stop", "message": {}}]
    assert list_texts(create_run(step, input_payload=[{"role": "user"}], output_payload=None)) == []


def list_step_turns(request, response):
    step = {"name": "chat", "kind": "llm", "input_payload": request, "output_payload": response}
    run = create_run(step, input_payload=None, output_payload=None)
    return [(message.role, message.content) for message in build_transcript(run)]


@pytest.mark.parametrize(
    "request_payload",
    [
        {"system": "Be brief.", "user": "Refund?"},
        {"history": [SYSTEM], "message": "Refund?"},
        {"chat_history": [SYSTEM, CHAT[0]], "input": "Refund?"},
        {"body": "\n " + json.dumps({"messages": [SYSTEM, CHAT[0]]})},
        json.dumps(json.dumps([SYSTEM, CHAT[0]])),
        {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
            "gen_ai.input.messages": json.dumps([CHAT[0]]),
        },
        *(
            {
                key_format.format(index, name): value
                for index, message in enumerate([SYSTEM, CHAT[0]])
                for name, value in message.items()
            }
            for key_format in ("llm.input_messages.{}.message.{}", "gen_ai.prompt.{}.{}")
        ),
    ],
)
def test_request_forms_keep_the_system_prompt_and_the_question(request_payload):
    expected = [("system", "Be brief."), ("user", "Refund?"), ("assistant", "Sure?")]
    assert list_step_turns(request_payload, "Sure?") == expected


@pytest.mark.parametrize(
    "response",
    [
        {"candidates": [{"content": {"parts": [{"text": "Sure?"}]}}]},
        {"choices": [{"message": {"content": "Sure?"}}]},
        {"choices": [{"text": "Sure?", "index": 0}]},
        {"choices": [{"delta": {"content": "Sure?"}, "finish_reason": "stop"}]},
        {"content": [{"type": "text", "text": "Sure?"}, {"type": "tool_use", "id": "c1", "name": "find"}]},
        [{"type": "text", "text": "Sure?"}, {"type": "tool_use", "id": "c1", "name": "find"}],
        {"generations": [[{"text": "Sure?", "type": "Generation"}]]},
        {"output_text": "Sure?"},
    ],
)
def test_response_without_a_role_is_the_assistants(response):
    assert list_step_turns([CHAT[0]], response) == [("user", "Refund?"), ("assistant", "Sure?")]


def test_system_prompt_in_a_plain_input_is_not_part_of_the_turn():
    run = create_run(
        input_payload={"system_prompt": "Be brief.", "question": "Refund?"}, output_payload="Done."
    )
    assert list_texts(run) == ["Refund?", "Done."]


def test_nested_openinference_response_keeps_its_tool_call():
    call = {"tool_call": {"function": {"name": "refund", "arguments": "{}"}}}
    output = [{"message": {"role": "assistant", "tool_calls": [call]}}]
    transcript = build_transcript(create_run({"name": "chat", "kind": "llm", "output_payload": output}))
    assert [call.name for message in transcript for call in message.tool_calls] == ["refund"]
