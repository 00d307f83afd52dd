import json

import pytest

from aether_ingest.ingestion.adapters import convert_documents
from aether_ingest.ingestion.rows import reduce_run
from support.spans import make_chat_span, make_export_request, make_span, make_tool_span, to_otlp_json

HAIKU = "claude-haiku-4-5"


def convert_spans(*spans):
    [run] = convert_documents("otlp", [to_otlp_json(make_export_request(*spans))], "acme")
    return run


def reduce_spans(*spans):
    return reduce_run(convert_spans(*spans)).columns


def make_usage(model, input_tokens, output_tokens):
    return {
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
    }


def list_tool_calls(run):
    return [
        (step["tool_name"], step["function_calls"][0]["arguments"], step.get("status"))
        for step in run["steps"]
        if step["kind"] == "tool"
    ]


ANTHROPIC_USAGE = {
    "input_tokens": 10,
    "output_tokens": 100,
    "cache_read_input_tokens": 0,
    "cache_creation_input_tokens": 20_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 20_000},
}
USAGE_CASES = {
    "audio": (
        make_usage("gpt-audio", 1000, 500)
        | {"llm.token_count.prompt_details.audio": 900, "llm.token_count.completion_details.audio": 450},
        (1000, 500, 0.05835),
    ),
    "reasoning outside the output": (
        make_usage("gemini-2.5-flash", 1000, 100)
        | {"ai.usage.reasoningTokens": 3000, "ai.usage.totalTokens": 4100},
        (1000, 3100, 0.00805),
    ),
    "reasoning inside the output": (
        make_usage("gpt-5", 1000, 100)
        | {"gen_ai.usage.reasoning_tokens": 60, "llm.usage.total_tokens": 1100},
        (1000, 100, 0.00225),
    ),
    "response tier": (
        make_usage("gpt-5", 1000, 100)
        | {"openai.request.service_tier": "auto", "openai.response.service_tier": "priority"},
        (1000, 100, 0.0045),
    ),
    "cache outside the input, by the total": (
        make_usage(HAIKU, 1000, 100)
        | {"gen_ai.usage.cache_read_input_tokens": 500, "gen_ai.usage.total_tokens": 1600},
        (1500, 100, 0.00155),
    ),
    "impossible cache count": (
        make_usage("gpt-4o", 200, 100) | {"gen_ai.usage.cache_read.input_tokens": 800},
        (200, 100, None),
    ),
    "one-hour write in the response": (
        make_usage(HAIKU, 20_010, 100) | {"output.value": json.dumps({"usage": ANTHROPIC_USAGE})},
        (20_010, 100, 0.04051),
    ),
    "vercel anthropic": (
        make_usage(HAIKU, 10, 100)
        | {"ai.response.providerMetadata": json.dumps({"anthropic": {"usage": ANTHROPIC_USAGE}})},
        (20_010, 100, 0.04051),
    ),
    "vercel bedrock": (
        make_usage(HAIKU, 1000, 100)
        | {"ai.operationId": "ai.generateText.doGenerate"}
        | {"ai.response.providerMetadata": '{"bedrock": {"usage": {"cacheWriteInputTokens": 400}}}'},
        (1400, 100, 0.002),
    ),
    "langsmith": (
        make_usage("gpt-4o", 10_000, 100) | {"gen_ai.usage.input_token_details": "{'cache_read': 9000}"},
        (10_000, 100, 0.01475),
    ),
    "local cache hit": (
        make_usage("gpt-4o", 1000, 100) | {"langsmith.metadata.usage_metadata": '{"total_cost": 0}'},
        (0, 0, 0),
    ),
    "fallback model": (
        make_usage("gpt-4o-mini", 1000, 100)
        | {"output.value": '{"llm_output": {"model_name": "gpt-4o-2024-08-06"}}'},
        (1000, 100, 0.0035),
    ),
}


@pytest.mark.parametrize(("attributes", "expected"), USAGE_CASES.values(), ids=USAGE_CASES)
def test_usage_has_inclusive_counts_and_the_billed_cost(attributes, expected):
    columns = reduce_spans(make_span(1, None, attributes, start=365 * 86_400))  # tier prices start in 2026
    assert (columns["input_tokens"], columns["output_tokens"], columns["cost_usd"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response_model", "expected"), [("gpt-4o-2024-08-06", "gpt-4o"), ("gpt-4o-mini", "gpt-4o-mini")]
)
def test_rules_and_baselines_keep_a_requested_alias(response_model, expected):
    output = json.dumps({"llm_output": {"model_name": response_model}})
    run = convert_spans(make_span(1, None, {"llm.model_name": "gpt-4o", "output.value": output}))
    assert run["steps"][0]["model"] == response_model
    assert f"model\t\t{expected}" in reduce_run(run).columns["facts"]


@pytest.mark.parametrize("parent_operation", ["chat", "invoke_agent"])
def test_call_inside_a_tool_adds_to_its_ancestors_tokens(parent_operation):
    columns = reduce_spans(
        make_span(1, None, make_usage("gpt-4o", 20_000, 500) | {"gen_ai.operation.name": parent_operation}),
        make_tool_span(2, 1, "search"),
        make_span(3, 2, make_usage("text-embedding-3-small", 5, 0)),
    )
    assert (columns["input_tokens"], columns["cost_usd"]) == pytest.approx((20_005, 0.0550001))


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.operation.name": "rerank", "gen_ai.request.model": "ms-marco"},
        {"llm.request.type": "rerank"} | make_usage("rerank-english-v3.0", 0, 0),
        {"gen_ai.request.model": "bge-reranker-v2-m3"},
    ],
)
def test_unpriced_rerank_leaves_the_totals_known(attributes):
    columns = reduce_spans(make_span(1), make_span(2, 1, attributes), make_chat_span(3, 1, 1000, 100))
    assert (columns["input_tokens"], columns["cost_usd"]) == pytest.approx((1000, 0.0035))


@pytest.mark.parametrize(("second_start", "expected_count"), [(2.1, 1), (4, 2)])
def test_concurrent_spans_with_one_response_id_are_one_call(second_start, expected_count):
    usage = make_usage("gpt-4o", 1000, 100)
    run = convert_spans(
        make_span(1),
        make_span(2, 1, usage | {"output.value": '{"llm_output": {"id": "chatcmpl-1"}}'}),
        make_span(3, 1, usage | {"gen_ai.response.id": "chatcmpl-1"}, start=second_start),
    )
    assert sum(step["kind"] == "llm" for step in run["steps"]) == expected_count
    assert reduce_run(run).columns["input_tokens"] == 1000 * expected_count


def test_id_in_a_structured_output_is_not_a_response_id():
    attributes = make_usage("gpt-4o", 1000, 100) | {"output.value": '{"id": "order-7", "model": "sedan"}'}
    columns = reduce_spans(make_span(1), *(make_span(number, 1, attributes, start=1) for number in (2, 3)))
    assert columns["cost_usd"] == pytest.approx(0.007)


def test_model_span_that_wraps_an_identical_one_is_not_a_call():
    run = convert_spans(make_chat_span(1, None, seconds=5), make_chat_span(2, 1))
    assert [step["kind"] for step in run["steps"]] == ["other", "llm"]
    assert reduce_run(run).columns["input_tokens"] == 10


def test_client_and_server_spans_are_one_tool_call():
    run = convert_spans(
        make_tool_span(1, None, "refund", '{"amount": 40}', status={"code": 2}),
        make_span(2, 1, name="POST /mcp"),
        make_span(3, 2, {"mcp.method.name": "tools/call"}, name="tools/call refund"),
    )
    assert list_tool_calls(run) == [("refund", {"amount": 40}, "failed")]


def test_recursive_calls_stay_separate():
    run = convert_spans(
        make_tool_span(1, None, "walk", '{"depth": 1}'), make_tool_span(2, 1, "walk", '{"depth": 2}')
    )
    assert len(list_tool_calls(run)) == 2


def test_summary_and_handoff_spans_are_not_tool_calls():
    run = convert_spans(
        make_tool_span(1, None, "(merged tools)"),
        make_tool_span(2, None, "transfer_to_agent"),
        make_span(3, None, {"openinference.span.kind": "TOOL"}, name="handoff to Billing"),
        make_tool_span(4, None, "transfer_to_account"),
    )
    assert [step["kind"] for step in run["steps"]] == ["other", "handoff", "handoff", "tool"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"args": [], "sanitize_inputs_outputs": False, "kwargs": {"amount": 40}},
        {"args": [{"amount": 40}], "sanitize_inputs_outputs": True, "kwargs": {}},
        {"kwargs": {"amount": 40}},
        {"type": "tool_call", "name": "refund", "id": "1", "args": {"amount": 40}},
        {"method": "tools/call", "params": {"name": "refund", "arguments": {"amount": 40}}},
        {"tool_name": "refund", "arguments": {"amount": 40}},
    ],
)
def test_argument_wrapper_is_removed(arguments):
    run = convert_spans(make_tool_span(1, None, "refund", json.dumps(arguments)))
    assert list_tool_calls(run) == [("refund", {"amount": 40}, None)]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"error.type": "tool_error"}, "failed"),
        ({"is_error": True}, "failed"),
        ({"gen_ai.tool.status": "error"}, "failed"),
        ({"output.value": '{"isError": true}'}, "failed"),
        ({"output.value": '{"type": "tool", "data": {"status": "error", "tool_call_id": "1"}}'}, "failed"),
        ({"output.value": '{"isError": false}', "is_error": False, "gen_ai.tool.status": "success"}, None),
    ],
)
def test_returned_error_fails_the_tool(attributes, expected):
    run = convert_spans(make_span(1, None, {"gen_ai.tool.name": "refund"} | attributes))
    assert list_tool_calls(run) == [("refund", {}, expected)]


@pytest.mark.parametrize(
    ("exception_type", "message", "expected"),
    [
        ("Exception", "ParentCommand(Command(goto='billing'))", "success"),
        ("langgraph.errors.ParentCommand", "Command(goto='billing')", "success"),
        ("Exception", "GraphInterrupt(())", "paused"),
        ("ValueError", "ParentCommand(None) is invalid", "failed"),
    ],
)
def test_routing_is_not_an_error(exception_type, message, expected):
    event = ("exception", {"exception.type": exception_type, "exception.message": message})
    assert convert_spans(make_span(1, status={"code": 2}, events=[event]))["status"] == expected


def test_prompt_version_and_langsmith_thread_are_read():
    run = convert_spans(make_span(1, None, {"gen_ai.prompt.version": 3, "langsmith.metadata.thread_id": "t"}))
    assert (run["steps"][0]["prompt_version"], run["session_id"]) == ("3", "t")


def test_run_covers_every_request_of_a_remote_trace():
    run = convert_spans(
        make_span(2, 1, {"input.value": "first"}, start=0, flags=769),
        make_span(3, 1, start=5, seconds=4, flags=769, status={"code": 2, "message": "timeout"}),
    )
    assert (run["input_payload"], run["status"], run["error"]) == ("first", "failed", "timeout")
    assert reduce_run(run).columns["latency_ms"] == 9000


def test_claude_code_spans_have_usage_tools_and_outcomes():
    usage = {
        "input_tokens": 10,
        "output_tokens": 200,
        "cache_read_tokens": 8000,
        "cache_creation_tokens": 2000,
    }
    run = convert_spans(
        make_span(1, name="claude_code.interaction"),
        make_span(2, 1, {"model": HAIKU} | usage, name="claude_code.llm_request"),
        make_span(3, 1, {"tool_name": "Bash", "full_command": "make"}, name="claude_code.tool"),
        make_span(4, 3, {"success": False}, name="claude_code.tool.execution"),
        make_span(5, 1, {"tool_name": "Edit"}, name="claude_code.tool"),
        make_span(6, 5, {"decision": "reject"}, name="claude_code.tool.blocked_on_user"),
    )
    assert list_tool_calls(run) == [("Bash", {"command": "make"}, "failed"), ("Edit", {}, "blocked")]
    columns = reduce_run(run).columns
    assert (columns["input_tokens"], columns["cost_usd"]) == pytest.approx((10_010, 0.00431))


@pytest.mark.parametrize(
    "fields",
    [
        {"attributes": {"tool.name": "refund", "input.value": '{"amount": 40}'}},
        {"attributes": {"tool": {"name": "refund"}, "input": {"value": {"amount": 40}}}},
        {"attributes.tool.name": "refund", "attributes.input.value": '{"amount": 40}'},
    ],
    ids=["flat", "nested", "data frame"],
)
def test_phoenix_export_has_its_kind_and_status(fields):
    span = {
        "name": "span",
        "context": {"trace_id": "ab" * 16, "span_id": "01" * 8},
        "span_kind": "TOOL",
        "start_time": "2027-01-08T09:00:00+00:00",
        "status_code": "ERROR",
        "status_message": "declined",
    }
    [run] = convert_documents("otlp", [span | fields], "acme")
    assert (list_tool_calls(run), run["error"]) == ([("refund", {"amount": 40}, "failed")], "declined")
