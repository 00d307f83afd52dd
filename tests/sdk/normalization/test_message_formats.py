import json
import random

import pytest

from aether.normalization.messages import parse_messages

ARGUMENTS = {"order": "#W1"}
ARGUMENTS_JSON = json.dumps(ARGUMENTS)
EXPECTED = [
    ("system", "Be brief.", []),
    ("user", "Refund it", []),
    ("assistant", "Checking", [("refund", ARGUMENTS)]),
    ("tool", "done", []),
]
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": ARGUMENTS_JSON}}
OPENAI_MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Refund it"}]},
    {"role": "assistant", "content": "Checking", "tool_calls": [OPENAI_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "done"},
]
LANGCHAIN_FIELDS = {
    "system": {"content": "Be brief."},
    "human": {"content": "Refund it"},
    "ai": {"content": "Checking", "tool_calls": [{"name": "refund", "args": ARGUMENTS, "id": "c1"}]},
    "tool": {"content": "done", "tool_call_id": "c1"},
}
PAYLOADS = {
    "openinference_nested": [
        {"message": {"role": "system", "content": "Be brief."}},
        {
            "message": {
                "role": "user",
                "contents": [{"message_content": {"type": "text", "text": "Refund it"}}],
            }
        },
        {"message": {"role": "assistant", "content": "Checking", "tool_calls": [{"tool_call": OPENAI_CALL}]}},
        {"message": {"role": "tool", "tool_call_id": "c1", "content": "done"}},
    ],
    "openinference_lists": [
        {"message.role": "system", "message.content": "Be brief."},
        {"message.role": "user", "message.content": "Refund it"},
        {
            "message.role": "assistant",
            "message.content": "Checking",
            "message.tool_calls": [
                {"tool_call.function.name": "refund", "tool_call.function.arguments": ARGUMENTS_JSON}
            ],
        },
        {
            "message.role": "tool",
            "message.contents": [{"message_content.type": "text", "message_content.text": "done"}],
        },
    ],
    "openai_chat": {"messages": OPENAI_MESSAGES, "tools": [{"type": "function", "name": "refund"}]},
    "nested_state": {"state": {"history": OPENAI_MESSAGES}},
    "json_text_items": [json.dumps(message) for message in OPENAI_MESSAGES],
    "openai_responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Refund it"}]},
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hmm"}]},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Checking"}],
            },
            {"type": "function_call", "call_id": "c1", "name": "refund", "arguments": ARGUMENTS_JSON},
            {"type": "function_call_output", "call_id": "c1", "output": "done"},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Refund it"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hmm", "signature": "x"},
                    {"type": "text", "text": "Checking"},
                    {"type": "tool_use", "id": "c1", "name": "refund", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "done"}]},
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"parts": [{"text": "Refund it"}]},
            {
                "role": "model",
                "parts": [{"text": "Checking"}, {"functionCall": {"name": "refund", "args": ARGUMENTS}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "refund", "response": "done"}}]},
        ],
    },
    "langchain_dumped": [{"type": name, **fields} for name, fields in LANGCHAIN_FIELDS.items()],
    "langchain_dict": [{"type": name, "data": fields} for name, fields in LANGCHAIN_FIELDS.items()],
    "langchain_serialized": {
        "messages": [
            [
                {"lc": 1, "type": "constructor", "id": ["langchain", f"{name}Message"], "kwargs": fields}
                for name, fields in LANGCHAIN_FIELDS.items()
            ]
        ]
    },
    "otel_genai": [
        {"role": "system", "parts": [{"type": "text", "content": "Be brief."}]},
        {"role": "user", "parts": [{"type": "text", "content": "Refund it"}]},
        {
            "role": "assistant",
            "parts": [
                {"type": "text", "content": "Checking"},
                {"type": "tool_call", "id": "c1", "name": "refund", "arguments": ARGUMENTS},
            ],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "done"}]},
    ],
    "openinference": [
        {"message.role": "system", "message.content": "Be brief."},
        {
            "message.role": "user",
            "message.contents.0.message_content.type": "text",
            "message.contents.0.message_content.text": "Refund it",
        },
        {
            "message.role": "assistant",
            "message.content": "Checking",
            "message.tool_calls.0.tool_call.function.name": "refund",
            "message.tool_calls.0.tool_call.function.arguments": ARGUMENTS_JSON,
        },
        {"message.role": "tool", "message.content": "done", "message.tool_call_id": "c1"},
    ],
    "pydantic_ai": [
        {"type": "system-prompt", "content": "Be brief."},
        {"type": "user-prompt", "content": "Refund it"},
        {"type": "text", "content": "Checking"},
        {"type": "tool-call", "tool_name": "refund", "args": ARGUMENTS_JSON, "tool_call_id": "c1"},
        {"type": "tool-return", "tool_name": "refund", "content": "done", "tool_call_id": "c1"},
    ],
}


@pytest.mark.parametrize("encode", [lambda payload: payload, json.dumps], ids=["object", "json_text"])
@pytest.mark.parametrize("name", PAYLOADS)
def test_every_format_gives_the_same_messages(name, encode):
    assert [
        (message.role, message.content, [(call.name, call.arguments) for call in message.tool_calls])
        for message in parse_messages(encode(PAYLOADS[name]))
    ] == EXPECTED


@pytest.mark.parametrize("name", ["anthropic", "openai_responses"])
def test_reasoning_is_separate_from_the_content(name):
    assert [message.reasoning for message in parse_messages(PAYLOADS[name])] == [None, None, "Hmm", None]


@pytest.mark.parametrize(
    ("part", "marker"),
    [
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "[image]"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "[audio]"),
        ({"type": "document", "source": {"data": "AAAA"}}, "[document]"),
        ({"inline_data": {"mime_type": "video/mp4", "data": "AAAA"}}, "[video]"),
        ({"type": "blob", "modality": "image", "content": "AAAA"}, "[image]"),
    ],
)
def test_media_becomes_a_marker(part, marker):
    (message,) = parse_messages({"role": "user", "content": [{"type": "text", "text": "See"}, part]})
    assert message.content == f"See\n{marker}"


@pytest.mark.parametrize(
    "payload",
    [
        None,
        "hello",
        "[1",
        {"role": "user", "name": "Ann"},
        [{"type": "book", "content": "x"}],
        {"parts": [1]},
    ],
)
def test_other_data_has_no_messages(payload):
    assert parse_messages(payload) == []


@pytest.mark.parametrize(
    "choice",
    [
        {"message": {"role": "assistant", "content": "Hi"}},
        {"message": {"content": "Hi"}},
        {"message": '[{"text": "Hi"}]'},
        {"text": "Hi"},
        {"content": {"role": "model", "parts": [{"text": "Hi"}]}},
    ],
)
def test_choice_of_a_response_is_an_assistant_message(choice):
    (message,) = parse_messages({"choices": [choice | {"finish_reason": "stop"}]})
    assert (message.role, message.content) == ("assistant", "Hi")


def corrupt_value(value, generator):
    if generator.random() < 0.08:
        return generator.choice(
            [None, 1, True, "", "user", [], {}, [None], [[]], {"type": []}, [{"text": 1}]]
        )
    if isinstance(value, dict):
        return {key: corrupt_value(item, generator) for key, item in value.items()}
    return [corrupt_value(item, generator) for item in value] if isinstance(value, list) else value


def test_malformed_messages_still_give_text():
    generator = random.Random(0)
    messages = [
        message
        for payload in [*PAYLOADS.values()] * 200
        for message in parse_messages(corrupt_value(payload, generator))
    ]
    assert len(messages) > 1000
    assert {type(message.content) for message in messages} == {str}


def test_a_chat_that_langchain_joined_into_one_prompt_keeps_its_speakers():
    messages = parse_messages(
        {"prompts": ["System: Be brief.\nHuman: Hi,\nrefund?\nAI: Yes.\nHuman: Thanks"]}
    )
    assert [(message.role, message.content) for message in messages] == [
        ("system", "Be brief."),
        ("user", "Hi,\nrefund?"),
        ("assistant", "Yes."),
        ("user", "Thanks"),
    ]
