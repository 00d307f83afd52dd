"""Decode the GenAI events in an OTLP logs request. Any other log record is discarded."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from aether.normalization.spans import conventions
from aether.normalization.spans.attributes import parse_json_string
from aether.normalization.spans.span import Attributes
from aether_ingest.ingestion.adapters.otlp import decoding
from aether_ingest.ingestion.adapters.otlp.decoding import ExportRequest, LogEvent

_EVENT_NAMES = (*conventions.INPUT_EVENTS, *conventions.OUTPUT_EVENTS, conventions.DETAILS_EVENT)
_EVENT_NAME_ATTRIBUTE = "event.name"
"""Older SDKs have no field for the name."""


def decode_protobuf_logs(body: bytes) -> ExportRequest:
    try:
        request = ExportLogsServiceRequest.FromString(body)
    except DecodeError:
        raise ValueError("not a protobuf ExportLogsServiceRequest") from None
    export = ExportRequest()
    for resource_logs in request.resource_logs:
        records = (record for scope in resource_logs.scope_logs for record in scope.log_records)
        resource = decoding.decode_protobuf_attributes(resource_logs.resource.attributes)
        export.add_log_events(resource, records, _decode_protobuf_record)
    return export


def decode_json_logs(request: Any) -> ExportRequest:
    if not isinstance(request, dict) or (request and "resourceLogs" not in request):
        raise ValueError("not an OTLP/JSON logs request, which is an object with resourceLogs")
    export = ExportRequest()
    try:
        for resource_logs in request.get("resourceLogs") or ():
            scopes = resource_logs.get("scopeLogs") or ()
            records = (record for scope in scopes for record in scope.get("logRecords") or ())
            resource = decoding.decode_json_attributes(resource_logs.get("resource") or {})
            export.add_log_events(resource, records, _decode_json_record)
    except decoding.DECODING_ERRORS as error:
        raise ValueError(f"resourceLogs: {decoding.format_decoding_error(error)}") from None
    return export


def _decode_protobuf_record(record: Any) -> Iterator[tuple[str, LogEvent]]:
    attributes = decoding.decode_protobuf_attributes(record.attributes)
    name = record.event_name or attributes.get(_EVENT_NAME_ATTRIBUTE)
    if name in _EVENT_NAMES:
        body = decoding.decode_protobuf_value(record.body)
        time = record.time_unix_nano or record.observed_time_unix_nano
        yield _create_event(record.trace_id, record.span_id, time, name, attributes, body)


def _decode_json_record(record: Any) -> Iterator[tuple[str, LogEvent]]:
    attributes = decoding.decode_json_attributes(record)
    name = record.get("eventName") or attributes.get(_EVENT_NAME_ATTRIBUTE)
    if name in _EVENT_NAMES:
        trace_id = decoding.decode_json_id(record, "traceId", decoding.TRACE_ID_BYTES)
        span_id = decoding.decode_json_id(record, "spanId", decoding.SPAN_ID_BYTES)
        time = int(record.get("timeUnixNano") or 0) or int(record.get("observedTimeUnixNano") or 0)
        body = decoding.decode_json_value(record.get("body"))
        yield _create_event(trace_id, span_id, time, name, attributes, body)


def _create_event(
    trace_id: bytes, span_id: bytes, time: int, name: str, attributes: Attributes, body: Any
) -> tuple[str, LogEvent]:
    """A message event has its content in the body and its role in the name."""
    if name != conventions.DETAILS_EVENT:
        body = parse_json_string(body)
        attributes = body if isinstance(body, dict) else {} if body is None else {"content": body}
        if name.endswith(".message"):
            attributes = {"role": name.split(".")[1]} | attributes
    return decoding.format_id(trace_id, decoding.TRACE_ID_BYTES, "traceId"), {
        "span_id": decoding.format_id(span_id, decoding.SPAN_ID_BYTES, "spanId"),
        "time": time,
        "name": name,
        "attributes": attributes,
    }
