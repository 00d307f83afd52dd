"""What `aether.instrument()` records of the real `openai` and `anthropic` clients."""

import asyncio
import base64
import gc
import json
import zlib

import anthropic
import openai
import pydantic
import pytest

import aether
from support.model_agents import AGENT_CLASSES
from support.model_server import (
    MODEL_SUFFIX,
    RawReply,
    build_chat_body,
    build_chat_frames,
    build_messages_body,
    build_messages_frames,
    build_responses_body,
    encode_event,
    make_json_reply,
    make_stream_reply,
    make_turn,
)

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "gpt-4.1", "messages": MESSAGES}
RESPONSES = {"model": "gpt-4.1", "input": "Hello"}
ANTHROPIC = {"model": "claude-sonnet-4-6", "messages": MESSAGES, "max_tokens": 100}
LONG_TEXT = "A first part, and then several more parts of the answer."


class Answer(pydantic.BaseModel):
    city: str


@pytest.fixture(autouse=True)
def _instrument(endpoint):
    aether.instrument("support", "acme")


@pytest.fixture
def list_steps(delivered_runs):
    return lambda: [step for run in delivered_runs() for step in run["steps"]]


@pytest.fixture
def openai_client(models):
    return openai.OpenAI(base_url=models.url, api_key="none")


@pytest.fixture
def anthropic_client(models):
    return anthropic.Anthropic(base_url=models.url, api_key="none")


def select_fields(step, *names):
    return tuple(step.get(name) for name in names)


def test_loop_records_model_steps_and_derives_tool_steps(models, create_agent, delivered_runs):
    models.replies += [
        make_turn("Checking.", ("verify", {"user": "ann"}), ("refund", {"amount": 2**64 + 1})),
        make_turn("Done.", input_tokens=200, output_tokens=20),
    ]
    agent = create_agent(lambda name, _: "Error: no funds" if name == "refund" else "verified")
    with aether.run("support", "acme"):
        agent.respond()
    (run,) = delivered_runs()
    first, verify, refund, last = run["steps"]
    assert [step["kind"] for step in run["steps"]] == ["llm", "tool", "tool", "llm"]
    assert select_fields(first, "input_tokens", "output_tokens") == (100, 10)
    assert select_fields(last, "input_tokens", "output_tokens") == (200, 20)
    assert first["model"] == first["input_payload"]["model"] + MODEL_SUFFIX
    assert first["input_payload"]["tools"] == agent.tools
    assert first["finish_reason"] in ("tool_calls", "tool_use", "completed")
    assert ("time_to_first_token_ms" in first) == agent.stream
    assert "Done." in json.dumps(last["output_payload"])
    assert select_fields(verify, "name", "output_payload", "status") == ("verify", "verified", None)
    assert select_fields(refund, "status", "error") == ("failed", "Error: no funds")
    assert refund["function_calls"] == [{"function_name": "refund", "arguments": {"amount": 2**64 + 1}}]


def test_history_from_an_earlier_run_makes_no_steps(models, create_agent, delivered_runs):
    models.replies += [make_turn(None, ("refund", {})), make_turn("Paid."), make_turn("Bye.")]
    agent = create_agent(lambda *_: "paid")
    for _ in range(2):
        with aether.run("support", "acme"):
            agent.respond()
    assert [len(run["steps"]) for run in delivered_runs()] == [3, 1]


@pytest.mark.parametrize("call_id", ["call_0", ""])
def test_reused_call_ids_get_the_results_of_their_own_turn(models, list_steps, call_id):
    turns = [make_turn(None, ("refund", {"amount": n}), ("refund", {"amount": n + 1})) for n in (1, 3)]
    for call in (call for turn in turns for call in turn["tool_calls"]):
        call["id"] = call_id
    models.replies += [*turns, make_turn("Done.")]
    with aether.run("support", "acme"):
        AGENT_CLASSES["chat"](models.url, lambda _, arguments: f"paid {arguments['amount']}").respond()
    calls = [
        (step["function_calls"][0]["arguments"]["amount"], step["output_payload"])
        for step in list_steps()
        if step["kind"] == "tool"
    ]
    assert calls == [(amount, f"paid {amount}") for amount in (1, 2, 3, 4)]


def test_flagged_result_is_a_failure(models, anthropic_client, list_steps):
    models.replies += [make_turn(None, ("verify", {})), make_turn("Sorry.")]
    with aether.run("support", "acme"):
        (call,) = anthropic_client.messages.create(**ANTHROPIC).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "mismatch", "is_error": True}
        messages = iter([{"role": "user", "content": [result]}])
        anthropic_client.messages.create(**ANTHROPIC | {"messages": messages})
    assert select_fields(list_steps()[1], "status", "error") == ("failed", "mismatch")
    assert models.requests[1]["messages"][0]["content"] == [result]


def test_call_outside_a_run_becomes_a_run(models, openai_client, delivered_runs):
    models.replies += [make_turn("Hi."), make_turn("Hi.")]
    openai_client.chat.completions.create(**CHAT)
    list(openai_client.chat.completions.create(**CHAT, stream=True))
    assert aether.current_run() is None
    runs = [(*select_fields(run, "tenant_id", "workflow_id"), len(run["steps"])) for run in delivered_runs()]
    assert runs == [("acme", "support", 1)] * 2


def test_application_receives_the_same_objects_and_chunks(models, openai_client, anthropic_client):
    def call_each_api():
        methods = [
            (openai_client.chat.completions.create, CHAT),
            (openai_client.responses.create, RESPONSES),
            (anthropic_client.messages.create, ANTHROPIC),
        ]
        models.replies += [turn] * 6
        results = [
            create(**request, stream=stream) for create, request in methods for stream in (False, True)
        ]
        items = [[result] if isinstance(result, pydantic.BaseModel) else list(result) for result in results]
        return [type(result) for result in results], [[item.to_dict() for item in group] for group in items]

    turn = make_turn(LONG_TEXT + " é 日本 \ud83e", ("refund", {"amount": 5}))
    instrumented_results = call_each_api()
    aether.uninstrument()
    assert instrumented_results == call_each_api()


def test_helpers_and_raw_responses_are_each_one_step(models, openai_client, anthropic_client, list_steps):
    chat, responses, messages = (
        openai_client.chat.completions,
        openai_client.responses,
        anthropic_client.messages,
    )
    models.replies += [make_turn('{"city": "Oslo"}')] * 12
    assert chat.parse(**CHAT, response_format=Answer).choices[0].message.parsed.city == "Oslo"
    assert responses.parse(**RESPONSES, text_format=Answer).output_parsed.city == "Oslo"
    assert messages.parse(**ANTHROPIC, output_format=Answer).parsed_output.city == "Oslo"
    assert anthropic_client.beta.messages.create(**ANTHROPIC).content
    with chat.stream(**CHAT) as stream:
        assert stream.get_final_completion().usage is None
    with responses.stream(**RESPONSES) as stream:
        assert "Oslo" in stream.get_final_response().output_text
    assert chat.with_raw_response.create(**CHAT).parse().choices
    assert list(chat.with_raw_response.create(**CHAT, stream=True).parse())
    assert messages.with_raw_response.create(**ANTHROPIC).parse().content
    with chat.with_streaming_response.create(**CHAT) as response:
        assert response.json()["choices"]
    with chat.with_streaming_response.create(**CHAT, stream=True) as response:
        assert "data: [DONE]" in list(response.iter_lines())
    with messages.with_streaming_response.create(**ANTHROPIC, stream=True) as response:
        assert b"message_stop" in response.read()
    figures = [select_fields(step, "status", "input_tokens", "output_tokens") for step in list_steps()]
    assert figures == [(None, 100, 10)] * 12


def test_concurrent_async_calls_stay_in_their_runs(models, delivered_runs):
    async def converse(run_id):
        async with (
            openai.AsyncOpenAI(base_url=models.url, api_key="none") as client,
            anthropic.AsyncAnthropic(base_url=models.url, api_key="none") as anthropic_client,
            aether.arun("support", "acme", run_id=run_id),
        ):
            await client.chat.completions.create(**CHAT, user=run_id)
            assert [chunk async for chunk in await client.chat.completions.create(**CHAT, stream=True)]
            async with client.responses.stream(**RESPONSES) as stream:
                await stream.get_final_response()
            async with anthropic_client.messages.stream(**ANTHROPIC) as stream:
                assert await stream.get_final_text() == LONG_TEXT
            async with anthropic_client.messages.with_streaming_response.create(**ANTHROPIC) as response:
                assert (await response.parse()).content

    async def converse_twice():
        await asyncio.gather(converse("a"), converse("b"))

    models.replies += [make_turn(LONG_TEXT)] * 10
    asyncio.run(converse_twice())
    runs = delivered_runs()
    assert sorted(run["run_id"] for run in runs) == ["a", "b"]
    for run in runs:
        assert run["steps"][0]["input_payload"]["user"] == run["run_id"]
        assert [select_fields(step, "status", "output_tokens") for step in run["steps"]] == [(None, 10)] * 5


def test_embeddings_record_usage_without_vectors(models, openai_client, list_steps):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    body = {"data": data, "model": "text-embedding-3-small", "usage": {"prompt_tokens": 7, "total_tokens": 7}}
    models.replies.append(make_json_reply(body))
    assert openai_client.embeddings.create(model="small", input="Hi").data[0].embedding == [0.5, 0.25]
    (step,) = list_steps()
    assert select_fields(step, "model", "input_tokens", "output_tokens") == ("text-embedding-3-small", 7, 0)
    assert step["output_payload"] == {"embedding_count": 1}


def test_azure_records_the_model_behind_the_deployment(models, list_steps):
    client = openai.AzureOpenAI(azure_endpoint=models.url, api_key="none", api_version="2025-01-01")
    first_frame = encode_event({"id": "", "model": "", "choices": [], "prompt_filter_results": []})
    models.replies.append(
        make_stream_reply([first_frame, *build_chat_frames(make_turn("Hi."), "gpt-4o", True)])
    )
    chunks = list(client.chat.completions.create(model="prod", messages=MESSAGES, stream=True))
    assert [len(chunk.choices) for chunk in chunks] == [0, 1, 1, 1]
    assert select_fields(list_steps()[0], "model", "input_tokens") == ("gpt-4o", 100)


def test_bedrock_binary_stream_is_read(models, list_steps):
    def encode_frame(frame):
        payload = json.dumps({"bytes": base64.b64encode(frame.partition(b"data: ")[2]).decode()}).encode()
        headers = b"\x0b:event-type\x07\x00\x05chunk\x0d:message-type\x07\x00\x05event"
        prelude = (len(headers + payload) + 16).to_bytes(4) + len(headers).to_bytes(4)
        message = prelude + zlib.crc32(prelude).to_bytes(4) + headers + payload
        return message + zlib.crc32(message).to_bytes(4)

    body = b"".join(map(encode_frame, build_messages_frames(make_turn(LONG_TEXT), "claude-sonnet-4-6")))
    parts = [body[start : start + 7] for start in range(0, len(body), 7)]
    models.replies.append(RawReply(parts, content_type="application/vnd.amazon.eventstream"))
    client = anthropic.Anthropic(base_url=models.url, api_key="none")  # Bedrock's own client needs botocore.
    with client.messages.with_streaming_response.create(**ANTHROPIC, stream=True) as response:
        assert response.read() == body
    (step,) = list_steps()
    assert (step["output_payload"]["content"][0]["text"], step["output_tokens"]) == (LONG_TEXT, 10)


def test_stream_is_read_whatever_its_chunk_boundaries_and_line_endings(models, openai_client, list_steps):
    frames = build_chat_frames(make_turn("é日本", ("refund", {"amount": 5})), "gpt-4.1", True)[:-1]
    body = b": keep-alive\r\n\r\n" + b"".join(frames).replace(b"\n", b"\r\n")
    models.replies.append(make_stream_reply([bytes([byte]) for byte in body]))
    assert len(list(openai_client.chat.completions.create(**CHAT, stream=True))) == len(frames) - 1
    (step,) = list_steps()
    assert (step["output_payload"]["content"], step["input_tokens"]) == ("é日本", 100)
    assert step["function_calls"] == [{"function_name": "refund", "arguments": {"amount": 5}}]


def test_usage_details_are_recorded(models, openai_client, anthropic_client, list_steps):
    chat_body = build_chat_body(make_turn("Hi."), "gpt-5") | {"service_tier": "flex"}
    chat_body["usage"] |= {
        "prompt_tokens_details": {"cached_tokens": 60, "audio_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 4, "audio_tokens": 2},
    }
    messages_body = build_messages_body(make_turn("Hi."), "claude-sonnet-4-6")
    messages_body["usage"] |= {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 50}
    messages_body["usage"] |= {"cache_creation": {"ephemeral_1h_input_tokens": 20}}
    models.replies += [make_json_reply(chat_body), make_json_reply(messages_body)]
    with aether.run("support", "acme"):
        openai_client.chat.completions.create(**CHAT)
        anthropic_client.messages.create(**ANTHROPIC)
    chat_step, messages_step = list_steps()
    names = ("input_tokens", "cached_input_tokens", "input_audio_tokens", "output_audio_tokens")
    assert select_fields(chat_step, *names, "reasoning_tokens", "service_tier") == (100, 60, 30, 2, 4, "flex")
    names = ("input_tokens", "cached_input_tokens", "cache_write_tokens", "cache_write_1h_tokens")
    assert select_fields(messages_step, *names) == (1050, 900, 50, 20)


def test_provider_side_tools_are_steps(models, openai_client, anthropic_client, list_steps):
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "rain"}}
    blocks = [
        {"type": "server_tool_use", "id": "srv_1", "name": "web_fetch", "input": {"url": "a"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "srv_1", "content": {"error_code": "unavailable"}},
    ]
    models.replies += [
        make_json_reply(build_responses_body(make_turn(), "gpt-5") | {"output": [search]}),
        make_json_reply(build_messages_body(make_turn(), "claude") | {"content": blocks}),
    ]
    with aether.run("support", "acme"):
        openai_client.responses.create(**RESPONSES)
        anthropic_client.messages.create(**ANTHROPIC)
    tool_steps = [select_fields(step, "name", "error") for step in list_steps() if step["kind"] == "tool"]
    assert tool_steps == [("web_search", None), ("web_fetch", "unavailable")]


def test_retries_are_one_step_and_an_error_is_raised_unchanged(models, create_agent, list_steps):
    overloaded = make_json_reply({"error": {"message": "overloaded"}}, 500)
    models.replies += [overloaded, overloaded, make_turn("Hi."), make_json_reply({"error": "no"}, 401)]
    agent = create_agent(None)
    with aether.run("support", "acme"):
        agent.respond()
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            agent.respond("Again")
    retried, failed = list_steps()
    assert select_fields(retried, "status", "input_tokens") == (None, 100)
    assert (failed["status"], failed["error"].partition(":")[0]) == ("failed", "AuthenticationError")
    assert "Again" in json.dumps(failed["input_payload"])


def test_response_that_fails_to_parse_keeps_its_usage(models, openai_client, list_steps):
    body = build_chat_body(make_turn('{"ci'), "gpt-4.1")
    body["choices"][0]["finish_reason"] = "length"
    models.replies.append(make_json_reply(body))
    with pytest.raises(openai.LengthFinishReasonError):
        openai_client.chat.completions.parse(**CHAT, response_format=Answer)
    (step,) = list_steps()
    assert select_fields(step, "status", "finish_reason", "output_tokens") == ("failed", "length", 10)


def test_error_event_and_lost_connection_fail_the_step(models, anthropic_client, delivered_runs):
    def disconnect():
        raise ConnectionError

    frames = build_messages_frames(make_turn(LONG_TEXT), "claude")[:4]
    error_frame = encode_event({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}})
    for last_part in (error_frame, disconnect):
        models.replies.append(make_stream_reply([*frames, last_part]))
        with pytest.raises(anthropic.APIError):
            list(anthropic_client.messages.create(**ANTHROPIC, stream=True))
    runs = delivered_runs()
    assert [(run["status"], run["steps"][0]["status"]) for run in runs] == [("failed", "failed")] * 2
    assert runs[0]["error"] == "overloaded_error: Busy"
    assert all(LONG_TEXT[:16] in json.dumps(run["steps"][0]["output_payload"]) for run in runs)


@pytest.mark.parametrize("abandonment", ["close", "drop", "leave open"])
@pytest.mark.parametrize("chunk_count", [0, 2])
def test_abandoned_stream_is_cancelled(models, openai_client, list_steps, abandonment, chunk_count):
    models.replies.append(make_turn(LONG_TEXT))
    with aether.run("support", "acme") as run:
        stream = openai_client.chat.completions.create(**CHAT, stream=True)
        for _ in range(chunk_count):
            next(stream)
        if abandonment == "close":
            stream.close()
        elif abandonment == "drop":
            del stream
            gc.collect()
        assert ("finished_at" in run.get_steps()[0]) == (abandonment != "leave open")
    (step,) = list_steps()
    assert step["status"] == "cancelled"
    assert step.get("output_payload", {}).get("content") == (LONG_TEXT[:16] if chunk_count else None)


@pytest.mark.parametrize("calls", [[], [("refund", {})]])
def test_stream_that_is_read_up_to_its_finish_reason_has_usage(models, openai_client, list_steps, calls):
    models.replies.append(make_turn(LONG_TEXT, *calls))
    with aether.run("support", "acme"), openai_client.chat.completions.create(**CHAT, stream=True) as stream:
        assert any(chunk.choices[0].finish_reason for chunk in stream)
    (step,) = list_steps()
    assert select_fields(step, "input_tokens", "output_tokens") == (100, 10)
    assert step["output_payload"]["content"] == LONG_TEXT


def test_cancelled_task_cancels_its_stream_and_run(models, delivered_runs):
    async def read_until_cancelled():
        client = anthropic.AsyncAnthropic(base_url=models.url, api_key="none")
        async with client, client.messages.stream(**ANTHROPIC) as stream:
            async for _ in stream.text_stream:
                asyncio.current_task().cancel()
                await asyncio.sleep(0)

    models.replies.append(make_turn(LONG_TEXT))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read_until_cancelled())
    (run,) = delivered_runs()
    assert (run["status"], run["steps"][0]["status"]) == ("cancelled", "cancelled")
    assert select_fields(run["steps"][0], "input_tokens", "measure_status") == (
        100,
        {"tokens": "estimated", "cost": "estimated"},
    )


def test_server_that_rejects_stream_options_is_called_without_them(models, openai_client, list_steps):
    models.replies += [make_json_reply({"detail": "unknown field"}, 422), make_turn("Hi."), make_turn("Hi.")]
    for _ in range(2):
        assert list(openai_client.chat.completions.create(**CHAT, stream=True))
    assert ["stream_options" in request for request in models.requests] == [True, False, False]
    assert [select_fields(step, "status", "input_tokens") for step in list_steps()] == [(None, None)] * 2


def test_usage_chunk_that_the_application_requested_is_delivered(models, openai_client):
    models.replies.append(make_turn("Hi."))
    stream = openai_client.chat.completions.create(
        **CHAT, stream=True, stream_options={"include_usage": True}
    )
    assert list(stream)[-1].usage.prompt_tokens == 100


def test_other_endpoints_and_bodies_pass_through(models, openai_client, anthropic_client, list_steps):
    models.replies += [make_json_reply({"input_tokens": 3}), RawReply([b"<html>"], content_type="text/html")]
    assert anthropic_client.messages.count_tokens(model="claude", messages=MESSAGES).input_tokens == 3
    assert openai_client.chat.completions.create(**CHAT) == "<html>"
    assert [step["name"] for step in list_steps()] == ["chat"]
