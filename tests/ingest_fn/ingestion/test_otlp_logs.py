import pytest
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from support.spans import format_trace_id, make_chat_span, make_export_request, make_span, to_otlp_json

SECRET = "sk-" + "aB3dE6gH9jK2mN5pQ8sT1vW4"


@pytest.fixture
def agent(api, tenant):
    with api.create_role_client("agent", tenant) as client:
        yield client


def export_spans(agent, *spans):
    agent.post("/v1/traces", json=to_otlp_json(make_export_request(*spans))).raise_for_status()


def export_logs(agent, *records):
    return agent.post("/v1/logs", json={"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}).json()


def make_log_record(name, content, time=1, **fields):
    return {
        "traceId": format_trace_id(1),
        "spanId": f"{1:016x}",
        "timeUnixNano": str(time),
        "eventName": name,
        "body": {"kvlistValue": {"values": [{"key": "content", "value": {"stringValue": content}}]}},
    } | fields


def assemble_traces(api, tenant):
    api.execute_sql("update aether.traces set due_at = now() where tenant_id = %s", tenant)
    api.run_jobs()
    assert api.get("/traces/pending", tenant_id=tenant)["items"] == []


def get_first_step(api, tenant):
    return api.get(f"/workflows/{tenant}/support/runs/{format_trace_id(1)}")["run"]["steps"][0]


def count_runs(api, tenant):
    return len(api.execute_sql("select run_id from public.aether_observations where tenant_id = %s", tenant))


def test_standard_exporter_adds_masked_messages_to_their_span(api, tenant, agent):
    authorization = next(agent.auth.auth_flow(agent.build_request("POST", "/"))).headers["Authorization"]
    provider = LoggerProvider(shutdown_on_exit=False)
    exporter = OTLPLogExporter(f"{api.url}/v1/logs", headers={"Authorization": authorization})
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    context = set_span_in_context(NonRecordingSpan(SpanContext(1, 1, is_remote=False)))
    logger = provider.get_logger("test")
    logger.emit(event_name="gen_ai.user.message", body={"content": f"use {SECRET}"}, context=context)
    logger.emit(event_name="gen_ai.choice", body={"message": {"content": "done"}}, context=context)
    provider.shutdown()
    export_spans(agent, make_chat_span(1, None))
    assemble_traces(api, tenant)
    step = get_first_step(api, tenant)
    [message] = step["input_payload"]
    assert (message["role"], message["content"][:4]) == ("user", "use ")
    assert SECRET not in message["content"]
    assert step["output_payload"] == [{"message": {"content": "done"}}]


@pytest.mark.parametrize("is_late", [False, True])
def test_messages_are_ordered_by_time_and_deduplicated(api, tenant, agent, is_late):
    export_spans(agent, make_chat_span(1, None))
    if is_late:
        assemble_traces(api, tenant)
    question = make_log_record("gen_ai.user.message", "question", time=2)
    assert export_logs(agent, question) == {}
    assert export_logs(agent, question, make_log_record("gen_ai.system.message", "rules")) == {}
    assemble_traces(api, tenant)
    assert get_first_step(api, tenant)["input_payload"] == [
        {"role": "system", "content": "rules"},
        {"role": "user", "content": "question"},
    ]


def test_other_records_are_ignored_and_a_message_without_a_span_is_rejected(api, tenant, agent):
    response = export_logs(
        agent, make_log_record("", "started"), make_log_record("gen_ai.user.message", "question", spanId="")
    )
    assert response["partialSuccess"]["rejectedLogRecords"] == "1"
    assert api.get("/traces/pending", tenant_id=tenant)["items"] == []
    assert agent.post("/v1/logs", json={"resourceLogs": [1]}).status_code == 400


def test_messages_without_spans_make_no_run(api, tenant, agent):
    export_logs(agent, make_log_record("gen_ai.user.message", "question"))
    assemble_traces(api, tenant)
    assert count_runs(api, tenant) == 0


def test_only_traces_with_agent_work_make_runs(api, tenant, agent):
    export_spans(
        agent,
        make_span(1, attributes={"http.route": "/chat"}, name="POST /chat"),
        make_chat_span(2, 1),
        make_span(1, attributes={"http.route": "/health"}, name="GET /health", trace=2),
        make_span(1, attributes={"db.system.name": "redis"}, name="expire", trace=3),
        make_span(1, name="readiness probe", trace=4),
    )
    assemble_traces(api, tenant)
    assert count_runs(api, tenant) == 1
    assert get_first_step(api, tenant)["name"] == "POST /chat"
