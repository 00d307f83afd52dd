import json
from itertools import permutations

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from aether.normalization.messages import build_transcript
from aether.wire.run import Run
from aether_ingest.ingestion.adapters import convert_documents
from aether_ingest.ingestion.adapters.otlp.decoding import ExportRequest
from support.spans import (
    BASE_TIME_NS,
    format_trace_id,
    make_chat_span,
    make_export_request,
    make_span,
    make_tool_span,
    to_otlp_json,
)

ERROR_STATUS = {"code": 2}
REMOTE_PARENT_FLAGS = 0x300


def convert_to_run(*spans, resource=None):
    (run,) = convert_documents("otlp", [to_otlp_json(make_export_request(*spans, resource=resource))], "acme")
    return Run.model_validate(run)


def convert_to_step(attributes=None, **fields):
    return convert_to_run(make_span(1, None, attributes, **fields)).steps[0]


def test_native_documents_are_returned_unchanged():
    assert convert_documents("native", [{"run_id": "r"}], None) == [{"run_id": "r"}]


def test_unknown_adapter_error_lists_the_adapters():
    with pytest.raises(ValueError, match=r"'zipkin'.*native, otlp"):
        convert_documents("zipkin", [], None)


def test_protobuf_and_both_json_encodings_decode_identically():
    attributes = {"text": "é", "empty": "", "big": 2**63 - 1, "no": False, "half": 0.5, "list": [1, 2]}
    attributes |= {"raw": b"\x00\xff", "map": {"a": "b"}}
    message = make_export_request(
        make_span(
            2, 1, attributes, status=ERROR_STATUS, flags=REMOTE_PARENT_FLAGS, events=[("retry", {"n": 1})]
        )
    )
    expected = ExportRequest.from_protobuf(message.SerializeToString())
    assert expected.parts[0]["spans"][0]["attributes"] == attributes | {"raw": "AP8="}
    assert ExportRequest.from_json(to_otlp_json(message)) == expected
    assert ExportRequest.from_json(MessageToDict(message)) == expected


def test_json_accepts_uppercase_ids_and_numeric_timestamps():
    document = to_otlp_json(make_export_request(make_span(0xAB, trace=0xCD)))
    expected = ExportRequest.from_json(document)
    (json_span,) = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    json_span |= {
        "traceId": json_span["traceId"].upper(),
        "startTimeUnixNano": int(json_span["startTimeUnixNano"]),
    }
    assert ExportRequest.from_json(document) == expected


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"traceId": "xyz"}, "traceId must be 32 hex digits"),
        ({"spanId": "0" * 16}, "spanId must be 8 bytes"),
        ({"startTimeUnixNano": "noon"}, "startTimeUnixNano must be nanoseconds"),
        ({"startTimeUnixNano": None}, "must be nanoseconds"),
        ({"attributes": [{"value": {}}]}, "key is missing"),
        ({"attributes": {"a": 1}}, "invalid OTLP/JSON structure"),
    ],
)
def test_invalid_span_error_has_its_index_and_cause(overrides, expected_error):
    document = to_otlp_json(make_export_request(make_span(1), make_span(2, 1)))
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][1] |= overrides
    with pytest.raises(ValueError, match=rf"document 1: spans\[1\]: .*{expected_error}"):
        convert_documents("otlp", [document], None)


@pytest.mark.parametrize("document", [{"run_id": "r"}, [], "text", {"resourceSpans": [1]}])
def test_non_otlp_document_is_rejected(document):
    with pytest.raises(ValueError, match=r"document 1: .*resourceSpans"):
        convert_documents("otlp", [document], None)


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "alias",
            "gen_ai.response.model": "m",
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 7,
            "gen_ai.usage.cache_read.input_tokens": 90,
            "gen_ai.input.messages": '[{"role": "user"}]',
        },
        {
            "openinference.span.kind": "LLM",
            "llm.model_name": "m",
            "llm.token_count.prompt": 100,
            "llm.token_count.completion": "7",
            "llm.token_count.prompt_details.cache_read": 90,
            "input.value": '[{"role": "user"}]',
        },
        {
            "llm.request.type": "chat",
            "gen_ai.request.model": "m",
            "gen_ai.usage.prompt_tokens": 10,
            "gen_ai.usage.completion_tokens": 7,
            "gen_ai.usage.cache_read_input_tokens": 90,
            "gen_ai.prompt.0.role": "user",
        },
        {
            "ai.operationId": "ai.streamText.doStream",
            "ai.model.id": "m",
            "ai.usage.inputTokens": 100,
            "ai.usage.outputTokens": 7.0,
            "ai.usage.cachedInputTokens": 90,
            "ai.prompt.messages": '[{"role": "user"}]',
        },
    ],
    ids=["genai", "openinference", "openllmetry", "vercel"],
)
def test_every_convention_produces_the_same_model_step(attributes):
    step = convert_to_step(attributes)
    assert (step.kind, step.model, step.input_payload) == ("llm", "m", [{"role": "user"}])
    assert (step.input_tokens, step.output_tokens, step.cached_input_tokens) == (100, 7, 90)


OPENINFERENCE = {"openinference.span.kind": "TOOL", "tool.name": "refund", "output.value": "done"}
OPENLLMETRY = {
    "traceloop.span.kind": "tool",
    "traceloop.entity.name": "refund",
    "traceloop.entity.output": "done",
}


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "gen_ai.tool.name": "refund",
            "gen_ai.tool.call.arguments": '{"n": 5}',
            "gen_ai.tool.call.result": "done",
        },
        OPENINFERENCE | {"input.value": '{"n": 5}'},
        OPENINFERENCE | {"input.value": "{'n': 5}"},
        OPENINFERENCE | {"input.value": json.dumps({"tool_string": "", "calling": "x arguments={'n': 5}"})},
        OPENLLMETRY | {"traceloop.entity.input": '{"args": [], "kwargs": {"n": 5}}'},
        OPENLLMETRY | {"traceloop.entity.input": '{"input_str": "", "inputs": {"n": 5}}'},
        {
            "ai.operationId": "ai.toolCall",
            "ai.toolCall.name": "refund",
            "ai.toolCall.args": '{"n": 5}',
            "ai.toolCall.result": "done",
        },
    ],
)
def test_every_convention_produces_the_same_tool_step(attributes):
    step = convert_to_step(attributes)
    assert (step.kind, step.tool_name, step.selected_action) == ("tool", "refund", "refund")
    assert [(call.function_name, call.arguments) for call in step.function_calls] == [("refund", {"n": 5})]
    assert step.output_payload == "done"


@pytest.mark.parametrize("text", ["plain words", "{not python", "{1, 2}", "{'a': open('f')}"])
def test_non_object_arguments_are_stored_under_input(text):
    assert convert_to_run(make_tool_span(1, None, "search", text)).steps[0].function_calls[0].arguments == {
        "input": text
    }


def test_flattened_messages_are_sorted_numerically():
    step = convert_to_step({f"gen_ai.completion.{n}.content": str(n) for n in reversed(range(12))})
    assert step.output_payload == [{"content": str(n)} for n in range(12)]


def test_message_events_become_payloads():
    events = [
        ("gen_ai.user.message", {"content": "hi"}),
        ("gen_ai.choice", {"message": "yes"}),
        ("retry", {}),
    ]
    step = convert_to_step({"gen_ai.operation.name": "chat"}, events=events)
    assert step.input_payload == [{"role": "user", "content": "hi"}]
    assert step.output_payload == [{"message": "yes"}]
    assert step.metadata["otel.events"] == [{"name": "retry", "attributes": {}}]


@pytest.mark.parametrize(
    "choice",
    [
        {"message": "Done"},
        {"message": {"content": "Done"}},
        {"finish_reason": "stop", "message": {"content": "Done"}},
    ],
)
@pytest.mark.parametrize(
    "encode", [dict, lambda body: {"gen_ai.system": "openai", "gen_ai.event.content": json.dumps(body)}]
)
def test_message_events_keep_their_roles(encode, choice):
    turns = [("system", "Be brief."), ("user", "Refund it"), ("assistant", "Sure?"), ("user", "yes")]
    events = [(f"gen_ai.{role}.message", encode({"content": text})) for role, text in turns]
    events.append(("gen_ai.choice", encode(choice)))
    transcript = build_transcript(
        convert_to_run(make_span(1, None, {"gen_ai.operation.name": "chat"}, events=events))
    )
    assert [(message.role, message.content) for message in transcript] == [*turns, ("assistant", "Done")]


def test_unrecognized_and_invalid_attributes_stay_in_metadata():
    attributes = {
        "gen_ai.usage.input_tokens": "many",
        "gen_ai.usage.output_tokens": -1,
        "session.id": "s" * 300,
        "x": 1,
    }
    run = convert_to_run(make_span(1, None, attributes, name="n" * 900))
    assert run.steps[0].metadata == attributes
    assert (run.steps[0].input_tokens, run.session_id, len(run.steps[0].name)) == (None, None, 500)


@pytest.mark.parametrize(
    ("exception_type", "status", "error"),
    [
        ("ValueError", "failed", "ValueError: no"),
        ("langgraph.errors.GraphInterrupt", "paused", None),
        ("asyncio.exceptions.CancelledError", "cancelled", None),
        ("AbortError", "cancelled", None),
        ("aether.exceptions.ApprovalPending", "paused", None),
    ],
)
def test_root_span_exception_determines_run_status(exception_type, status, error):
    events = [("exception", {"exception.type": exception_type, "exception.message": "no"})]
    run = convert_to_run(make_span(1, status=ERROR_STATUS, events=events))
    assert (run.status, run.error) == (status, error)


def test_failed_child_does_not_fail_the_run():
    run = convert_to_run(make_span(1), make_span(2, 1, status=ERROR_STATUS))
    assert (run.status, run.steps[1].status) == ("success", "failed")


def test_run_is_independent_of_span_order_and_duplicates():
    spans = [make_span(1, seconds=9), make_chat_span(2, 1, start=1), make_tool_span(3, 1, "refund")]
    runs = [
        convert_documents("otlp", [to_otlp_json(make_export_request(span)) for span in order * 2], None)
        for order in permutations(spans)
    ]
    assert all(run == runs[0] for run in runs)
    (run,) = runs[0]
    assert (run["tenant_id"], run["workflow_id"], run["run_id"]) == ("default", "support", format_trace_id(1))
    assert [step["kind"] for step in run["steps"]] == ["other", "llm", "tool"]
    assert (run["started_at"], run["finished_at"]) == (
        "2026-01-01T12:00:01+00:00",
        "2026-01-01T12:00:10+00:00",
    )


def test_attributes_set_tenant_workflow_environment_session_and_user():
    resource = {"aether.tenant_id": "globex", "deployment.environment.name": "prod", "service.version": "7"}
    attributes = {"aether.workflow_id": "refunds", "gen_ai.conversation.id": "c1", "user.id": 42}
    run = convert_to_run(make_span(1), make_span(2, 1, attributes), resource=resource)
    assert (run.tenant_id, run.workflow_id, run.environment) == ("globex", "refunds", "prod")
    assert (run.workflow_version, run.session_id, run.user_id) == ("7", "c1", "42")


def test_multi_service_trace_uses_the_root_service_as_workflow():
    documents = [
        make_export_request(make_span(2, 1, flags=REMOTE_PARENT_FLAGS), resource={"service.name": "billing"}),
        make_export_request(make_span(1)),
    ]
    (run,) = convert_documents("otlp", [to_otlp_json(document) for document in documents], None)
    assert (run["workflow_id"], run["incomplete"]) == ("support", False)
    assert run["steps"][1]["metadata"]["service.name"] == "billing"


@pytest.mark.parametrize(
    ("spans", "incomplete"),
    [
        ([make_span(2, 1)], True),
        ([make_span(1), make_span(3, 2)], True),
        ([make_span(1, 2), make_span(2, 1)], True),
        ([make_span(2, 1, flags=REMOTE_PARENT_FLAGS), make_span(3, 2)], False),
    ],
    ids=["no root", "missing parent", "cycle", "remote parent"],
)
def test_run_is_incomplete_when_a_parent_is_missing(spans, incomplete):
    assert convert_to_run(*spans).incomplete is incomplete


def test_run_payloads_fall_back_to_the_outermost_span_with_content():
    agent_attributes = {"input.value": '{"question": "why"}', "output.value": "because"}
    run = convert_to_run(
        make_span(1, seconds=9),
        make_span(2, 1, agent_attributes, seconds=5),
        make_span(3, 2, {"output.value": "draft"}),
    )
    assert (run.input_payload, run.output_payload) == ({"question": "why"}, "because")


def test_console_exporter_output_produces_the_same_run():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    with pytest.raises(KeyError), tracer.start_as_current_span("agent"):
        tracer.start_span("refund", attributes={"gen_ai.tool.name": "refund"}).end()
        raise KeyError("order")
    spans = exporter.get_finished_spans()
    (console_run,) = convert_documents("otlp", [json.loads(span.to_json()) for span in spans], None)
    (otlp_run,) = convert_documents("otlp", [MessageToDict(encode_spans(spans))], None)
    for fields in (
        console_run,
        otlp_run,
        *console_run["steps"],
        *otlp_run["steps"],
    ):  # The console exporter rounds to microseconds.
        del fields["started_at"], fields["finished_at"]
    assert console_run == otlp_run
    assert (console_run["status"], console_run["steps"][1]["tool_name"]) == ("failed", "refund")


@pytest.mark.parametrize(
    "document",
    [
        {"trace_id": format_trace_id(1), "span_id": "1" * 16, "name": "plan", "start_time": BASE_TIME_NS},
        {
            "at": 1,
            "span": {
                "traceId": format_trace_id(1),
                "spanId": "1" * 16,
                "name": "plan",
                "startTimeUnixNano": BASE_TIME_NS,
            },
        },
    ],
)
def test_standalone_span_is_decoded_alone_or_in_a_log_record(document):
    (run,) = convert_documents("otlp", [document], None)
    assert (run["run_id"], run["started_at"]) == (format_trace_id(1), "2026-01-01T12:00:00+00:00")
