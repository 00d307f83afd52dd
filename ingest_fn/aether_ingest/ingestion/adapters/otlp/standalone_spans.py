"""Decode a span that is outside an export request and has its attributes in a plain JSON object.

The console exporter, CloudWatch, Phoenix and test harnesses write this format, with different field names.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import TypeAdapter

from aether.normalization.spans.conventions import (
    INPUT,
    INPUT_LISTS,
    OUTPUT,
    OUTPUT_LISTS,
    STEP_KINDS,
    TOOL_ARGUMENTS,
    TOOL_RESULT,
)
from aether.normalization.spans.span import Span
from aether.wire.fields import Time
from aether_ingest.ingestion.adapters.otlp.decoding import ExportRequest, decode_json_span

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TRACE_ID_FIELDS = frozenset({"traceId", "trace_id", "context", "context.trace_id"})
_PAYLOAD_ATTRIBUTES = frozenset(INPUT + OUTPUT + TOOL_ARGUMENTS + TOOL_RESULT) - {
    "gen_ai.prompt",
    "ai.prompt",
}
_validate_time = TypeAdapter[datetime](Time).validate_python


def decode_standalone_span(document: Any) -> ExportRequest | None:
    """Return None if `document` is neither a span nor a log record that contains one."""
    if not isinstance(document, dict):
        return None
    for span in (document, *document.values()):
        if isinstance(span, dict) and "name" in span and span.keys() & _TRACE_ID_FIELDS:
            export, resource = ExportRequest(), span.get("resource")
            attributes = resource.get("attributes") if isinstance(resource, dict) else None
            export.add_spans(attributes if isinstance(attributes, dict) else {}, [span], _decode_span)
            return export
    return None


def _decode_span(document: dict[str, Any]) -> tuple[str, Span]:
    fields = document | (document.get("context") or {})

    def get_first_field(*names: str) -> Any:
        return next((fields[name] for name in names if fields.get(name)), "")

    status = document.get("status") or {}
    if not isinstance(status, dict):
        status = {"code": status}
    status = document | status  # Phoenix has `status_code` and `status_message` at the top level.
    is_failed = str(status.get("code", status.get("status_code"))).upper().endswith(("ERROR", "2"))
    trace_id, span = decode_json_span({
        "traceId": get_first_field("traceId", "trace_id", "context.trace_id").removeprefix("0x"),
        "spanId": get_first_field("spanId", "span_id", "context.span_id").removeprefix("0x"),
        "parentSpanId": get_first_field("parentSpanId", "parent_span_id", "parent_id").removeprefix("0x"),
        "flags": document.get("flags"),
        "name": document["name"],
        "startTimeUnixNano": _convert_to_nanoseconds(get_first_field("startTimeUnixNano", "start_time")),
        "endTimeUnixNano": _convert_to_nanoseconds(get_first_field("endTimeUnixNano", "end_time")),
    })  # fmt: skip
    message = status.get("message") or status.get("description") or status.get("status_message")
    span["error"] = str(message or "") if is_failed else None
    span["attributes"] = _get_attributes(document)
    if "span_kind" in document:
        span["attributes"] = _read_phoenix_attributes(document)
    span["events"] = [
        {
            "name": str(event.get("name") or event.get("event_name") or ""),
            "attributes": _get_attributes(event),
        }
        for event in get_first_field("events", "span_events")
    ]
    return trace_id, span


def _read_phoenix_attributes(document: dict[str, Any]) -> dict[str, Any]:
    """Phoenix exports attributes as nested objects, or as the `attributes.` columns of a data frame."""
    columns = {
        name.removeprefix("attributes."): value
        for name, value in document.items()
        if name.startswith("attributes.")
    }
    attributes = dict(_flatten_attributes(_get_attributes(document) | columns))
    if str(document["span_kind"]).lower() in STEP_KINDS["openinference.span.kind"]:
        attributes.setdefault("openinference.span.kind", document["span_kind"])
    return attributes


def _flatten_attributes(attributes: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in attributes.items():
        name = f"{prefix}{key}"
        if isinstance(value, list) and f"{name}." in INPUT_LISTS + OUTPUT_LISTS:
            value = dict(enumerate(value))
        if isinstance(value, dict) and name not in _PAYLOAD_ATTRIBUTES:
            yield from _flatten_attributes(value, f"{name}.")
        elif value is not None:
            yield name, value


def _get_attributes(span_or_event: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(attributes := span_or_event.get("attributes") or {}, dict):
        raise ValueError("attributes of a span outside resourceSpans must be an object")
    return attributes


def _convert_to_nanoseconds(timestamp: Any) -> Any:
    if isinstance(timestamp, int) and 10**12 <= timestamp < 10**13:  # pandas writes milliseconds
        return timestamp * 10**6
    is_iso_format = isinstance(timestamp, str) and ":" in timestamp
    return (
        (_validate_time(timestamp) - _EPOCH) // timedelta(microseconds=1) * 1000
        if is_iso_format
        else timestamp
    )
