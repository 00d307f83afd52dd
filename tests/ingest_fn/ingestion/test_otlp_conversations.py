"""Spans that repeat a conversation's history are staged once, masked, and read back as they were sent."""

import json
import random

import pytest
from pydantic_core import from_json, to_json

from aether.json_text import sanitize_json
from aether.masking import mask_json
from aether_ingest import operations
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.adapters.otlp import masked_values
from aether_ingest.ingestion.adapters.otlp.decoding import ExportRequest
from aether_ingest.ingestion.adapters.otlp.runs import assemble_run
from aether_ingest.ingestion.adapters.otlp.staged_parts import encode_part, expand_parts
from aether_ingest.jobs import traces
from support.otlp_client import OtlpClient
from support.spans import format_trace_id, make_export_request, make_span, to_otlp_json

SECRET = "sk-" + "aB3dE6gH9jK2mN5pQ8sT1vW4"


@pytest.fixture
def otlp(api, tenant):
    client = OtlpClient(api, tenant)
    with client.agent:
        yield client


def make_history(turn_count, padding_words=150):
    messages = [{"role": "system", "content": "Follow the policy. " * 80}]
    for turn in range(turn_count):
        messages += [
            {"role": "user", "content": f"question{turn}x " + "très long " * padding_words},
            {"role": "assistant", "content": "yes"},
        ]
    return messages


def flatten_messages(messages, prefix="llm.input_messages.{}.message."):
    return {prefix.format(n) + key: value for n, m in enumerate(messages) for key, value in m.items()}


def make_genai_messages(messages):
    return [{"role": m["role"], "parts": [{"type": "text", "content": m["content"]}]} for m in messages]


ATTRIBUTE_BUILDERS = {
    "input.value": lambda messages: {"input.value": json.dumps({"model": "m", "messages": messages})},
    "indented": lambda messages: {"input.value": json.dumps({"messages": [messages]}, indent=1)},
    "genai": lambda messages: {"gen_ai.input.messages": json.dumps(make_genai_messages(messages))},
    "structured": lambda messages: {"gen_ai.input.messages": make_genai_messages(messages)},
    "openinference": flatten_messages,
    "openllmetry": lambda messages: flatten_messages(messages, "gen_ai.prompt.{}."),
    "duplicated": lambda messages: (
        {"ai.prompt.messages": json.dumps(messages), "ai.prompt": json.dumps(messages, ensure_ascii=False)}
        | flatten_messages(messages)
    ),
}


def make_call_spans(messages, form):
    return [
        make_span(end, 1, {"gen_ai.request.model": "gpt-4o"} | ATTRIBUTE_BUILDERS[form](messages[:end]))
        for end in range(2, len(messages), 2)
    ]


def decode_part(*spans):
    (part,) = ExportRequest.from_protobuf(make_export_request(*spans).SerializeToString()).parts
    return part


def assemble_after_staging(part):
    staged = encode_part(part, "acme")
    return assemble_run("acme", expand_parts([from_json(staged.body)], [from_json(staged.values)]))


def assemble_without_sharing(part):
    return assemble_run("acme", [from_json(sanitize_json(mask_json(to_json(part))))])


CONTENTS = (
    f"my key is {SECRET}",
    '{"password": "hunter2", "note": "a"}',
    "card 4111 1111 1111 1111",
    "reset your password: it is easy",
    'nul \0, quote ", newline \n and 注文',
    '}, {"role": "user"}], "x": [',
    "@shared:v0",
)


@pytest.mark.parametrize("form", ATTRIBUTE_BUILDERS)
def test_staging_gives_the_run_that_masking_the_whole_part_gives(form):
    rng = random.Random(form)
    for _ in range(8):
        messages = make_history(rng.randint(1, 8))
        for message in rng.sample(messages, 3):
            message["content"] = rng.choice(CONTENTS) + rng.choice(("", " filler" * 200))
        spans = make_call_spans(messages, form)
        assert assemble_after_staging(decode_part(*spans)) == assemble_without_sharing(decode_part(*spans))


@pytest.mark.parametrize(
    "build_request",
    [
        lambda history: {"examples": [1, *history], "messages": history},
        lambda history: {"tools": history, "messages": history},
        lambda history: {"messages": [history[-1], *history, *history]},
        lambda history: {"messages": [history[0], {"role": "user", "content": "edited"}, *history[2:]]},
        lambda history: {"messages": history[:-1]},
        lambda history: {"credentials": history},
    ],
)
def test_request_that_does_not_extend_the_previous_history_is_read_as_sent(build_request):
    history = make_history(2)
    requests = ({"messages": history}, build_request(history))
    spans = [
        make_span(n, None, {"input.value": json.dumps(request)}) for n, request in enumerate(requests, 1)
    ]
    assert assemble_after_staging(decode_part(*spans)) == assemble_without_sharing(decode_part(*spans))


LONG_MESSAGES = [{"role": "user", "content": "hunter2 " * 200}]


@pytest.mark.parametrize(
    "attributes",
    [
        {"input.value": json.dumps({"credentials": LONG_MESSAGES})},
        {"input.value": json.dumps({"name": "password", "value": LONG_MESSAGES})},
        {"input.value": json.dumps(["authorization", LONG_MESSAGES])},
        {"input.value": json.dumps({"credentials": LONG_MESSAGES}).replace("cred", "\\u0063red")},
        {"input.value": json.dumps({"tools": {"guardrail_policy": {"password": "hunter2" * 200}}})},
        {"app.password": "hunter2" * 200},
        {"name": "password", "value": "hunter2" * 200},
    ],
)
def test_a_rule_that_depends_on_the_surrounding_keys_masks_a_long_value(attributes):
    staged = encode_part(decode_part(make_span(1, None, attributes)), "acme")
    assert b"hunter2" not in staged.body + staged.values


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(make_history(3))[:-20],
        json.dumps(make_history(3)).replace('"yes"', "NaN"),
        json.dumps(make_history(3)).replace('"yes"', '"\\ud83d"'),
        json.dumps(make_history(3)).replace('"yes"', "[" * 150 + "]" * 150),
        json.dumps(make_history(3)).replace('"yes"', '"a\nb"'),
        json.dumps(make_history(3)).replace('"yes"', "9" * 5000),
        json.dumps({"a\0": make_history(3)}),
        "[" * 5000,
    ],
    ids=["cut", "nan", "surrogate", "nested", "line break", "huge integer", "nul in a key", "brackets"],
)
def test_irregular_json_is_staged_as_it_is_without_sharing(text):
    span = make_span(1, None, {"input.value": text})
    expected_run = assemble_without_sharing(decode_part(span))
    assert to_json(assemble_after_staging(decode_part(span))) == to_json(expected_run)


def test_a_message_is_masked_once_across_requests(monkeypatch):
    documents = []
    monkeypatch.setattr(masked_values, "may_contain_secret", documents.append)
    for span in make_call_spans(make_history(10), "genai"):
        encode_part(decode_part(span), "masked-once")
    assert sum(b"question0x" in document for document in documents) == 1


@pytest.mark.parametrize(("form", "encoding"), [("indented", "protobuf"), ("openinference", "json")])
def test_history_in_separate_requests_is_staged_once_and_becomes_a_transcript(api, otlp, form, encoding):
    messages = make_history(10)
    messages[7]["content"] += SECRET
    spans = make_call_spans(messages, form)[3:]
    for span in [*spans, spans[0], make_span(1)]:
        if encoding == "json":
            assert otlp.agent.post("/v1/traces", json=to_otlp_json(make_export_request(span))).json() == {}
        else:
            assert otlp.export_spans(span).rejected_spans == 0
    staged = str(otlp.select_rows("trace_parts") + otlp.select_rows("trace_values"))
    assert (staged.count("question3x"), staged.count(SECRET)) == (1, 0)

    otlp.run_jobs_after(10)
    assert otlp.select_rows("trace_values") == []
    expected_steps = assemble_without_sharing(decode_part(make_span(1), *spans))["steps"]
    assert [step.get("input_payload") for step in otlp.get_run()["run"]["steps"]] == [
        step.get("input_payload") for step in expected_steps
    ]
    found = api.get(f"/workflows/{otlp.tenant}/support/history", text="question9x")["items"]
    assert [item["run_id"] for item in found] == [format_trace_id(1)]


def test_long_conversation_is_neither_rejected_nor_truncated(api, otlp):
    messages = make_history(6, padding_words=5_000)
    *spans, oversized_span = make_call_spans(messages + make_history(1, 50_000)[1:], "input.value")
    assert sum(span.ByteSize() for span in spans) > 1_000_000
    otlp.export_spans(make_span(1))
    api.execute_sql("update aether.traces set bytes = 31300000 where tenant_id = %s", otlp.tenant)
    assert [otlp.export_spans(span).rejected_spans for span in spans] == [0] * 6
    assert "32000000 bytes" in otlp.export_spans(oversized_span).error_message
    otlp.run_jobs_after(10)
    assert otlp.get_run()["run"]["steps"][-1]["input_payload"]["messages"] == messages[:-1]


def test_oversized_message_is_truncated_and_later_messages_are_kept():
    messages = make_history(2)
    messages[1]["content"] = "word " * 60_000
    run = assemble_after_staging(decode_part(*make_call_spans(messages, "input.value")))
    stored_messages = run["steps"][-1]["input_payload"]["messages"]
    assert stored_messages[1]["content"].endswith("300000 characters in all")
    assert stored_messages[2:] == messages[2:-1]


def test_span_that_arrives_during_assembly_keeps_the_values_of_earlier_parts(api, otlp):
    messages = make_history(2)
    first_span, second_span = make_call_spans(messages, "input.value")
    otlp.export_spans(make_span(1), first_span)
    otlp.advance_clock(10)
    claimed = api.db.execute(operations.CLAIM_TRACES, {})["items"]
    otlp.export_spans(second_span)
    assert pipeline.store_records(api.db, None, claimed, traces.TRACES).rejected == []
    otlp.run_jobs_after(0)
    assert otlp.get_run()["run"]["steps"][-1]["input_payload"]["messages"] == messages[:-1]


def test_part_in_the_released_format_is_assembled_with_shared_parts(api, otlp):
    messages = make_history(2)
    first_span, second_span = make_call_spans(messages, "input.value")
    columns = {"index": 0, "tenant_id": otlp.tenant, "run_id": format_trace_id(1), "digest": "0" * 32}
    columns |= {"quiet": 10, "span_count": 2, "bytes": 1, "body": decode_part(make_span(1), first_span)}
    assert api.db.execute(operations.STORE_TRACE_PARTS, to_json([columns])) == []
    otlp.export_spans(second_span)
    otlp.run_jobs_after(10)
    histories = [step["input_payload"]["messages"] for step in otlp.get_run()["run"]["steps"][1:]]
    assert histories == [messages[:2], messages[:4]]
