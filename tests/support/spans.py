"""Factories for OTLP spans and export requests."""

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

BASE_TIME_NS = 1_767_268_800 * 10**9  # 2026-01-01T12:00:00Z


def format_trace_id(number):
    return f"{number:032x}"


def make_span(
    number, parent=None, attributes=None, *, trace=1, name=None, start=None, seconds=1, events=(), **fields
):
    """The span starts `start` seconds after BASE_TIME_NS (by default `number`) and lasts `seconds`."""
    start_ns = BASE_TIME_NS + int((number if start is None else start) * 10**9)
    return Span(
        trace_id=trace.to_bytes(16),
        span_id=number.to_bytes(8),
        parent_span_id=parent.to_bytes(8) if parent else b"",
        name=name or f"span {number}",
        start_time_unix_nano=start_ns,
        end_time_unix_nano=start_ns + int(seconds * 10**9),
        attributes=_encode_attributes(attributes or {}),
        events=[
            Span.Event(name=event, attributes=_encode_attributes(event_attributes))
            for event, event_attributes in events
        ],
        **fields,
    )


def make_tool_span(number, parent, tool, arguments="{}", **fields):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.call.arguments": arguments,
    }
    return make_span(number, parent, attributes, **fields)


def make_chat_span(number, parent, input_tokens=10, output_tokens=5, **fields):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
    }
    return make_span(number, parent, attributes, **fields)


def make_export_request(*spans, resource=None):
    attributes = _encode_attributes({"service.name": "support"} | (resource or {}))
    return ExportTraceServiceRequest(
        resource_spans=[{"resource": {"attributes": attributes}, "scope_spans": [{"spans": spans}]}]
    )


def to_otlp_json(message):
    """Convert to OTLP/JSON, which has hex ids and integer enums."""
    document = MessageToDict(message, use_integers_for_enums=True)
    json_spans = document["resourceSpans"][0]["scopeSpans"][0].get("spans", [])
    for json_span, span in zip(json_spans, message.resource_spans[0].scope_spans[0].spans, strict=True):
        json_span["traceId"], json_span["spanId"] = span.trace_id.hex(), span.span_id.hex()
        json_span["parentSpanId"] = span.parent_span_id.hex()
    return document
