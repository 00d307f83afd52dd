"""One request that the client integration, the span bridge and an OTLP exporter all see."""

import openai
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import aether
from support.model_server import make_turn


def test_exported_spans_join_the_run_and_its_call_is_counted_once(api, workflow, models, tenant):
    aether.instrument("support", tenant)
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("application")
    models.replies.append(make_turn("Hi"))
    with tracer.start_as_current_span("POST /ask"), aether.run("support", tenant, user_id="ann"):
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}
        with tracer.start_as_current_span("chat", attributes=attributes):
            client = openai.OpenAI(base_url=models.url, api_key="none")
            client.chat.completions.create(model="gpt-4.1", messages=[{"role": "user", "content": "Hello"}])
    with api.create_role_client("agent", tenant) as agent:
        body = encode_spans(exporter.get_finished_spans()).SerializeToString()
        agent.post("/v1/traces", content=body, headers={"content-type": "application/x-protobuf"})
    assert aether.flush(60) == 0
    api.execute_sql("update aether.traces set due_at = now() where tenant_id = %s", tenant)

    (run,) = workflow.list_runs()
    assert run["user_id"] == "ann"
    steps = [(step["name"], step.get("input_tokens")) for step in run["steps"]]
    assert steps == [("chat", 100), ("POST /ask", None)]
    assert run["steps"][0]["input_payload"]["messages"] == [{"role": "user", "content": "Hello"}]
    assert api.get("/traces/pending", tenant_id=tenant)["items"] == []
