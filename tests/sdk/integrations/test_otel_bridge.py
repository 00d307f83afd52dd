"""What `aether.instrument()` records of OpenTelemetry spans, with the real SDK, instrumentor and clients."""

import asyncio
import json

import anthropic
import openai
import pytest
from google import genai
from opentelemetry import trace
from opentelemetry.instrumentation.google_genai import GoogleGenAiSdkInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

import aether
from support.model_server import encode_event, make_json_reply, make_stream_reply, make_turn
from support.sdk import run_script

MESSAGES = [{"role": "user", "content": "Hello"}]
GEMINI = {"model": "gemini-2.5-flash", "contents": "Hello"}
GEMINI_BODY = {
    "candidates": [{"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 30, "candidatesTokenCount": 4},
    "modelVersion": "gemini-2.5-flash-001",
}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4.1"}
USAGE = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}


@pytest.fixture(autouse=True)
def _instrument(endpoint):
    aether.instrument("support", "acme")


@pytest.fixture
def list_steps(delivered_runs):
    def list_steps_of_only_run(*kinds):
        (run,) = delivered_runs()
        return [step for step in run["steps"] if not kinds or step.get("kind") in kinds]

    return list_steps_of_only_run


@pytest.fixture
def gemini(models):
    return genai.Client(api_key="none", http_options={"base_url": models.url})


@pytest.fixture
def call_openai(models):
    def call_model():
        models.replies.append(make_turn("Hi"))
        client = openai.OpenAI(base_url=models.url, api_key="none")
        client.chat.completions.create(model="gpt-4.1", messages=MESSAGES)

    return call_model


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


@pytest.fixture
def tracer(provider):
    return provider.get_tracer("application")


def list_usage(steps):
    return [(step["input_tokens"], step["output_tokens"]) for step in steps if step.get("input_tokens")]


def test_gemini_call_is_a_step_without_a_tracer_provider(gemini, models, list_steps):
    models.replies.append(make_json_reply(GEMINI_BODY))
    with aether.run("support", "acme"), aether.step("plan") as parent:
        assert gemini.models.generate_content(**GEMINI).text == "Hi"
    (step,) = list_steps("llm")
    assert (step["model"], step["parent_step_id"]) == ("gemini-2.5-flash-001", parent.step_id)
    assert list_usage([step]) == [(30, 4)]
    assert "Hello" in json.dumps(step["input_payload"]) and "Hi" in json.dumps(step["output_payload"])
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def test_failed_gemini_call_outside_a_run_is_a_failed_run(gemini, models, delivered_runs):
    models.replies.append(make_json_reply({"error": {"message": "invalid model"}}, 400))
    with pytest.raises(genai.errors.ClientError):
        gemini.models.generate_content(**GEMINI)
    (run,) = delivered_runs()
    assert (run["workflow_id"], run["status"]) == ("support", "failed")
    assert [(step["kind"], step["status"]) for step in run["steps"]] == [("llm", "failed")]


def test_concurrent_calls_with_equal_usage_are_separate_steps(gemini, models, list_steps):
    async def call_concurrently():
        with aether.run("support", "acme"):
            await asyncio.gather(*(gemini.aio.models.generate_content(**GEMINI) for _ in range(3)))

    models.replies += [make_json_reply(GEMINI_BODY)] * 3
    asyncio.run(call_concurrently())
    assert list_usage(list_steps()) == [(30, 4)] * 3


def test_call_made_while_a_stream_is_open_is_a_separate_step(gemini, models, call_openai, list_steps):
    models.replies.append(make_stream_reply([encode_event(GEMINI_BODY)]))
    with aether.run("support", "acme"):
        for _ in gemini.models.generate_content_stream(**GEMINI):
            call_openai()
    assert list_usage(list_steps()) == [(30, 4), (100, 10)]


def test_usage_of_automatic_function_calling_is_not_priced(gemini, models, list_steps):
    def refund(amount: int):
        return "refunded"

    content = {"role": "model", "parts": [{"functionCall": {"name": "refund", "args": {"amount": 5}}}]}
    models.replies += map(
        make_json_reply, (GEMINI_BODY | {"candidates": [{"content": content}]}, GEMINI_BODY)
    )
    with aether.run("support", "acme"):
        gemini.models.generate_content(**GEMINI, config={"tools": [refund]})
    model_step, tool_step = list_steps()
    assert model_step["measure_status"] == {"tokens": "estimated", "cost": "unavailable"}
    assert tool_step["function_calls"] == [{"function_name": "refund", "arguments": {"amount": 5}}]


def test_span_that_outlives_its_run_is_a_cancelled_step(tracer, list_steps):
    with aether.run("support", "acme"):
        span = tracer.start_span("chat", attributes=CHAT)
    span.end()
    assert [(step["model"], step["status"]) for step in list_steps()] == [("gpt-4.1", "cancelled")]


def test_application_instrumentor_replaces_ours(gemini, models, provider, exporter, list_steps):
    GoogleGenAiSdkInstrumentor().instrument(tracer_provider=provider)
    try:
        models.replies.append(make_json_reply(GEMINI_BODY))
        with aether.run("support", "acme"):
            gemini.models.generate_content(**GEMINI)
    finally:
        GoogleGenAiSdkInstrumentor().uninstrument()
    assert len(exporter.get_finished_spans()) == 1
    assert list_usage(list_steps()) == [(30, 4)]


def test_global_provider_that_is_set_later_receives_spans_without_messages(models, list_steps):
    models.replies.append(make_json_reply(GEMINI_BODY))
    result = run_script(f"""
        aether.instrument()
        from google import genai
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        client = genai.Client(api_key="none", http_options={{"base_url": "{models.url}"}})
        with aether.run("support", "acme"):
            client.models.generate_content(**{GEMINI})
    """)
    assert "Aether" not in result.stderr
    assert json.loads(result.stdout)["attributes"]["gen_ai.usage.input_tokens"] == 30
    assert "Hello" not in result.stdout
    assert "Hello" in json.dumps(list_steps("llm")[0]["input_payload"])


def test_span_that_is_not_sampled_is_recorded_but_not_exported(exporter, list_steps):
    provider = TracerProvider(ALWAYS_OFF, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with aether.run("support", "acme"), provider.get_tracer("a").start_as_current_span("chat") as span:
        span.set_attributes(CHAT | USAGE)
    assert list_usage(list_steps("llm")) == [(100, 10)]
    assert not exporter.get_finished_spans()


@pytest.mark.parametrize("initial_attributes", [CHAT, {}], ids=["typed at start", "typed at end"])
@pytest.mark.parametrize("depth", [1, 2])
def test_spans_around_a_client_call_are_one_step(tracer, call_openai, list_steps, initial_attributes, depth):
    def call_in_spans(remaining_count):
        with tracer.start_as_current_span("chat", attributes=initial_attributes) as span:
            call_in_spans(remaining_count - 1) if remaining_count > 1 else call_openai()
            span.set_attributes(CHAT | USAGE)

    with aether.run("support", "acme"):
        call_in_spans(depth)
    (step,) = list_steps()
    assert (step["kind"], step["model"], step["input_tokens"]) == ("llm", "gpt-4.1-2025-04-14", 100)
    assert step.get("parent_step_id") is None


def test_anthropic_span_adds_no_step(models, provider, exporter, list_steps):
    models.replies.append(make_turn("Hi"))
    client = anthropic.Anthropic(
        base_url=models.url, api_key="none", open_telemetry={"tracer_provider": provider}
    )
    with aether.run("support", "acme"):
        client.messages.create(model="claude-sonnet-4-6", messages=MESSAGES, max_tokens=10)
    assert [(step["kind"], step["input_tokens"]) for step in list_steps()] == [("llm", 100)]
    assert [span.attributes["aether.recorded"] for span in exporter.get_finished_spans()] == [True]


def test_agent_span_does_not_repeat_the_usage_of_its_calls(tracer, call_openai, list_steps):
    attributes = {"gen_ai.operation.name": "invoke_agent"} | USAGE
    with aether.run("support", "acme"), tracer.start_as_current_span("agent", attributes=attributes):
        call_openai()
    assert list_usage(list_steps()) == [(100, 10)]


def test_model_call_in_a_tool_is_separate_from_the_call_around_the_tool(tracer, call_openai, list_steps):
    with (
        aether.run("support", "acme"),
        tracer.start_as_current_span("chat", attributes=CHAT | USAGE | {"gen_ai.usage.output_tokens": 7}),
        tracer.start_as_current_span("refund", attributes=TOOL),
    ):
        call_openai()
    assert list_usage(list_steps()) == [(100, 7), (100, 10)]


@pytest.mark.parametrize("is_span_outermost", [True, False])
def test_tool_span_and_tool_decorator_are_one_step(tracer, list_steps, is_span_outermost):
    def refund():
        return "refunded"

    add_span = tracer.start_as_current_span("refund", attributes=TOOL)
    add_step = aether.tool(query=True)
    tool = add_span(add_step(refund)) if is_span_outermost else add_step(add_span(refund))
    with aether.run("support", "acme"):
        tool()
        tool()
    assert [step["output_payload"] for step in list_steps()] == ["refunded"] * 2


@pytest.mark.parametrize("scope_name", ["mcp-python-sdk", "fastmcp", "pydantic-ai"])
def test_span_of_a_library_with_an_integration_adds_no_step(provider, list_steps, scope_name):
    with aether.run("support", "acme"), aether.step("billing_refund", "tool"):
        provider.get_tracer(scope_name).start_span("tools/call refund", attributes=TOOL).end()
    assert [step["name"] for step in list_steps()] == ["billing_refund"]


def test_spans_without_agent_work_are_no_calls_and_open_no_run(tracer, list_steps):
    tracer.start_span("GET /health").end()
    with aether.run("support", "acme"):
        tracer.start_span("SELECT", attributes={"db.system.name": "postgresql"}).end()
    assert [(step["name"], step["kind"]) for step in list_steps()] == [("SELECT", "other")]


def test_uninstrument_stops_recording(tracer, gemini, models, list_steps):
    aether.uninstrument()
    models.replies.append(make_json_reply(GEMINI_BODY))
    with aether.run("support", "acme"), tracer.start_as_current_span("chat", attributes=CHAT):
        gemini.models.generate_content(**GEMINI)
    assert list_steps() == []
    assert not GoogleGenAiSdkInstrumentor().is_instrumented_by_opentelemetry


def test_long_history_in_spans_is_whole_and_sent_once(tracer, endpoint, list_steps):
    history = [
        {"role": "user", "parts": [{"type": "text", "content": f"turn {n} " * 900}]} for n in range(50)
    ]
    with aether.run("support", "acme"):
        for length in (49, 50):
            attributes = CHAT | {"gen_ai.input.messages": json.dumps(history[:length])}
            tracer.start_span("chat", attributes=attributes).end()
    assert [step["input_payload"] for step in list_steps()] == [history[:49], history]
    assert json.dumps(endpoint.batches).count("turn 7 " * 900) == 1
