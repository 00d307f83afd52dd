"""Encodes runs as OTLP requests, with the span attributes that OpenTelemetry instrumentations record."""

import json
import random
from datetime import datetime

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def build_payload_attributes(input_payload, output_payload):
    payloads = {"input.value": input_payload, "output.value": output_payload}
    return {
        name: payload if isinstance(payload, str) else json.dumps(payload)
        for name, payload in payloads.items()
        if payload
    }


def _build_span_attributes(step, build_call_attributes):
    calls = step.get("function_calls")
    build_attributes = build_call_attributes if step.get("kind") == "llm" else build_payload_attributes
    return {
        "gen_ai.operation.name": {"llm": "chat", "tool": "execute_tool"}.get(
            step.get("kind"), "invoke_agent"
        ),
        "gen_ai.request.model": step.get("model"),
        "gen_ai.tool.name": step.get("tool_name"),
        "gen_ai.tool.call.arguments": json.dumps(calls[0]["arguments"]) if calls else None,
        "gen_ai.usage.input_tokens": step.get("input_tokens"),
        "gen_ai.usage.output_tokens": step.get("output_tokens"),
    } | build_attributes(step.get("input_payload"), step.get("output_payload"))


def encode_otlp_body(runs, build_call_attributes=build_payload_attributes):
    request = ExportTraceServiceRequest()
    resource = request.resource_spans.add()
    for key, text in (("service.name", runs[0]["workflow_id"]), ("aether.tenant_id", runs[0]["tenant_id"])):
        resource.resource.attributes.add(key=key).value.string_value = text
    spans = resource.scope_spans.add().spans
    for run in runs:
        rng = random.Random(run["tenant_id"] + run["run_id"])
        trace_id, root_id = rng.randbytes(16), rng.randbytes(8)
        for step in (*run["steps"], run):
            ids = (
                {"span_id": root_id}
                if step is run
                else {"span_id": rng.randbytes(8), "parent_span_id": root_id}
            )
            span = spans.add(trace_id=trace_id, name=step.get("name", "agent"), **ids)
            span.start_time_unix_nano, span.end_time_unix_nano = (
                int(datetime.fromisoformat(step.get(name, run[name])).timestamp() * 1e9)
                for name in ("started_at", "finished_at")
            )
            for key, content in _build_span_attributes(step, build_call_attributes).items():
                if content:
                    field = "int_value" if isinstance(content, int) else "string_value"
                    setattr(span.attributes.add(key=key).value, field, content)
    return request.SerializeToString()


def _flatten_message(prefix, message):
    attributes = {f"{prefix}.{key}": message.get(key) for key in ("role", "content", "tool_call_id")}
    for index, call in enumerate(message.get("tool_calls") or ()):
        call_prefix = f"{prefix}.tool_calls.{index}.tool_call"
        attributes[f"{call_prefix}.id"] = call["id"]
        attributes |= {f"{call_prefix}.function.{key}": value for key, value in call["function"].items()}
    return attributes


def build_openinference_attributes(request, response):
    """Convert OpenAI payloads. OpenInference records each one twice: as JSON, and flattened."""
    attributes = {"openinference.span.kind": "LLM"}
    attributes |= {"input.value": json.dumps(request), "output.value": json.dumps(response)}
    for index, message in enumerate(request["messages"]):
        attributes |= _flatten_message(f"llm.input_messages.{index}.message", message)
    for index, tool in enumerate(request["tools"]):
        attributes[f"llm.tools.{index}.tool.json_schema"] = json.dumps(tool)
    return attributes | _flatten_message("llm.output_messages.0.message", response)


def _convert_block(block):
    match block["type"]:
        case "tool_use":
            return {
                "type": "tool_call",
                "id": block["id"],
                "name": block["name"],
                "arguments": block["input"],
            }
        case "tool_result":
            return {"type": "tool_call_response", "id": block["tool_use_id"], "response": block["content"]}
    return {"type": "text", "content": block["text"]}


def _encode_genai_messages(messages):
    return json.dumps(
        [{"role": m["role"], "parts": list(map(_convert_block, m["content"]))} for m in messages]
    )


def build_genai_attributes(request, response):
    """Convert Anthropic payloads to the OpenTelemetry GenAI conventions."""
    return {
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": request["system"]}]),
        "gen_ai.tool.definitions": json.dumps(request["tools"]),
        "gen_ai.input.messages": _encode_genai_messages(request["messages"]),
        "gen_ai.output.messages": _encode_genai_messages([response]),
    }
