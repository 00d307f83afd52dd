"""Decode an OTLP export request, in protobuf or JSON, into span dicts grouped by trace."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from aether.normalization.spans.span import Attributes, Span

TRACE_ID_BYTES = 16
SPAN_ID_BYTES = 8
_ERROR_STATUS_CODES = (trace_pb2.Status.STATUS_CODE_ERROR, "STATUS_CODE_ERROR")
DECODING_ERRORS = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)


class LogEvent(TypedDict):
    """An event of a span that was sent as a log record."""

    span_id: str
    time: int
    name: str
    attributes: Attributes


class TracePart(TypedDict):
    """The spans or log events of one trace that one process sent in one request."""

    trace_id: str
    resource: Attributes
    spans: list[Span]
    log_events: NotRequired[list[LogEvent]]


@dataclass
class ExportRequest:
    parts: list[TracePart] = field(default_factory=list)
    record_errors: list[str] = field(default_factory=list)
    """One message for each span or log record that could not be decoded."""

    @classmethod
    def from_protobuf(cls, body: bytes) -> Self:
        try:
            request = ExportTraceServiceRequest.FromString(body)
        except DecodeError:
            raise ValueError("not a protobuf ExportTraceServiceRequest") from None
        export = cls()
        for resource_spans in request.resource_spans:
            spans = (span for scope in resource_spans.scope_spans for span in scope.spans)
            export.add_spans(
                decode_protobuf_attributes(resource_spans.resource.attributes), spans, _decode_protobuf_span
            )
        return export

    @classmethod
    def from_json(cls, request: Any) -> Self:
        """Avoids protobuf's JSON parser, which reads hex ids as base64 and fails on any invalid span."""
        if not isinstance(request, dict) or (request and "resourceSpans" not in request):
            raise ValueError("not an OTLP/JSON trace request, which is an object with resourceSpans")
        export = cls()
        try:
            for resource_spans in request.get("resourceSpans") or ():
                scopes = resource_spans.get("scopeSpans") or ()
                spans = (span for scope in scopes for span in scope.get("spans") or ())
                export.add_spans(
                    decode_json_attributes(resource_spans.get("resource") or {}), spans, decode_json_span
                )
        except DECODING_ERRORS as error:
            raise ValueError(f"resourceSpans: {format_decoding_error(error)}") from None
        return export

    def add_spans(
        self, resource: Attributes, spans: Iterable[Any], decode_span: Callable[[Any], tuple[str, Span]]
    ) -> None:
        spans_by_trace: dict[str, list[Span]] = {}
        for index, encoded_span in enumerate(spans):
            try:
                trace_id, span = decode_span(encoded_span)
                if not (0 < span["start"] < 2**64 and 0 <= span["end"] < 2**64):
                    raise ValueError("startTimeUnixNano and endTimeUnixNano must be nanoseconds since 1970")
            except DECODING_ERRORS as error:
                self.record_errors.append(f"spans[{index}]: {format_decoding_error(error)}")
            else:
                spans_by_trace.setdefault(trace_id, []).append(span)
        self.parts += (
            {"trace_id": key, "resource": resource, "spans": trace_spans}
            for key, trace_spans in spans_by_trace.items()
        )

    def add_log_events(
        self,
        resource: Attributes,
        records: Iterable[Any],
        decode_record: Callable[[Any], Iterable[tuple[str, LogEvent]]],
    ) -> None:
        events_by_trace: dict[str, list[LogEvent]] = {}
        for index, record in enumerate(records):
            try:
                for trace_id, event in decode_record(record):
                    events_by_trace.setdefault(trace_id, []).append(event)
            except DECODING_ERRORS as error:
                self.record_errors.append(f"logRecords[{index}]: {format_decoding_error(error)}")
        self.parts += (
            {"trace_id": key, "resource": resource, "spans": [], "log_events": events}
            for key, events in events_by_trace.items()
        )


def format_decoding_error(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error.args[0]} is missing"
    return str(error) if isinstance(error, ValueError) else f"invalid OTLP/JSON structure ({error})"


def format_id(id_bytes: bytes, byte_count: int, name: str) -> str:
    if len(id_bytes) != byte_count or not any(id_bytes):
        raise ValueError(f"{name} must be {byte_count} bytes ({2 * byte_count} hex digits), not all zero")
    return id_bytes.hex()


def _format_parent_id(id_bytes: bytes) -> str | None:
    return format_id(id_bytes, SPAN_ID_BYTES, "parentSpanId") if any(id_bytes) else None


def _decode_protobuf_span(span: trace_pb2.Span) -> tuple[str, Span]:
    return format_id(span.trace_id, TRACE_ID_BYTES, "traceId"), {
        "id": format_id(span.span_id, SPAN_ID_BYTES, "spanId"),
        "parent": _format_parent_id(span.parent_span_id),
        "remote_parent": bool(span.flags & trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK),
        "name": span.name,
        "start": span.start_time_unix_nano,
        "end": span.end_time_unix_nano,
        "error": span.status.message if span.status.code in _ERROR_STATUS_CODES else None,
        "attributes": decode_protobuf_attributes(span.attributes),
        "events": [
            {"name": event.name, "attributes": decode_protobuf_attributes(event.attributes)}
            for event in span.events
        ],
        "links": [{"trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()} for link in span.links],
    }


def decode_protobuf_attributes(pairs: Iterable[KeyValue]) -> Attributes:
    return {pair.key: pair.value.string_value or decode_protobuf_value(pair.value) for pair in pairs}


def decode_protobuf_value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [decode_protobuf_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return decode_protobuf_attributes(value.kvlist_value.values)
        case "bytes_value":
            return b64encode(value.bytes_value).decode()
        case scalar:
            return getattr(value, scalar)


def decode_json_id(message: Any, name: str, byte_count: int) -> bytes:
    """OTLP/JSON encodes ids in hex, and protobuf's JSON serializer in base64. The length tells which."""
    text = message.get(name) or ""
    with suppress(TypeError, ValueError):
        return bytes.fromhex(text) if len(text) == 2 * byte_count else b64decode(text, validate=True)
    raise ValueError(f"{name} must be {2 * byte_count} hex digits")


def decode_json_span(span: Any) -> tuple[str, Span]:
    status = span.get("status") or {}
    return format_id(decode_json_id(span, "traceId", TRACE_ID_BYTES), TRACE_ID_BYTES, "traceId"), {
        "id": format_id(decode_json_id(span, "spanId", SPAN_ID_BYTES), SPAN_ID_BYTES, "spanId"),
        "parent": _format_parent_id(decode_json_id(span, "parentSpanId", SPAN_ID_BYTES)),
        "remote_parent": bool(int(span.get("flags") or 0) & trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK),
        "name": str(span.get("name") or ""),
        "start": _decode_json_timestamp(span, "startTimeUnixNano"),
        "end": _decode_json_timestamp(span, "endTimeUnixNano"),
        "error": str(status.get("message") or "") if status.get("code") in _ERROR_STATUS_CODES else None,
        "attributes": decode_json_attributes(span),
        "events": [
            {"name": str(event.get("name") or ""), "attributes": decode_json_attributes(event)}
            for event in span.get("events") or ()
        ],
        "links": [
            {
                "trace_id": decode_json_id(link, "traceId", TRACE_ID_BYTES).hex(),
                "span_id": decode_json_id(link, "spanId", SPAN_ID_BYTES).hex(),
            }
            for link in span.get("links") or ()
        ],
    }


def _decode_json_timestamp(span: Any, name: str) -> int:
    with suppress(TypeError, ValueError):
        return int(span.get(name) or 0)
    raise ValueError(f"{name} must be nanoseconds since 1970")


def decode_json_attributes(message: Any, name: str = "attributes") -> Attributes:
    return {str(pair["key"]): decode_json_value(pair.get("value")) for pair in message.get(name) or ()}


def decode_json_value(value: Any) -> Any:
    for value_type, content in (value or {}).items():
        match value_type:
            case "stringValue" | "boolValue" | "bytesValue":
                return content
            case "intValue":
                return int(content)
            case "doubleValue":
                return float(content)
            case "arrayValue":
                return [decode_json_value(item) for item in content.get("values") or ()]
            case "kvlistValue":
                return decode_json_attributes(content, "values")
    return None
