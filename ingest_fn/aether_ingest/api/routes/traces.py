"""The OTLP/HTTP endpoints. They mask and stage spans and events, which jobs/traces.py assembles into runs."""

import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from pydantic import BaseModel, Field

from aether.limits import MAX_EXPANDED_BYTES, MAX_INFLATED_BYTES
from aether.normalization.spans.conventions import TENANT
from aether.wire.error_codes import ErrorCode
from aether.wire.response import Page
from aether.wire.system import PendingTrace
from aether_ingest import operations
from aether_ingest.api.auth import Agent, Viewer
from aether_ingest.api.dependencies import Db, Paging, RawBody
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.caller import Caller
from aether_ingest.database import Database
from aether_ingest.errors import ApiException
from aether_ingest.ingestion import pipeline
from aether_ingest.ingestion.adapters.otlp.decoding import ExportRequest, TracePart
from aether_ingest.ingestion.adapters.otlp.log_decoding import decode_json_logs, decode_protobuf_logs
from aether_ingest.ingestion.adapters.otlp.runs import get_tenant_id
from aether_ingest.ingestion.adapters.otlp.staged_parts import encode_part
from aether_ingest.ingestion.rows import Row
from aether_ingest.json_parsing import parse_json

log = logging.getLogger("aether.ingest")

PROTOBUF = "application/x-protobuf"
JSON = "application/json"
MAX_TRACE_PARTS = 10_000
MAX_REPORTED_REASONS = 5
_BINARY_SCHEMA = {"type": "string", "format": "binary"}


class OtlpPartialSuccess(BaseModel):
    rejected_spans: str = Field(alias="rejectedSpans", description="An integer; OTLP/JSON quotes an int64.")
    error_message: str = Field(alias="errorMessage")


class OtlpExportResponse(BaseModel):
    """The JSON encoding of ExportTraceServiceResponse. It is empty if every span was accepted."""

    partial_success: OtlpPartialSuccess | None = Field(None, alias="partialSuccess")


class OtlpLogsPartialSuccess(BaseModel):
    rejected_log_records: str = Field(alias="rejectedLogRecords", description="A quoted integer.")
    error_message: str = Field(alias="errorMessage")


class OtlpLogsResponse(BaseModel):
    """The JSON encoding of ExportLogsServiceResponse. It is empty if no record was rejected."""

    partial_success: OtlpLogsPartialSuccess | None = Field(None, alias="partialSuccess")


def _describe_route(list_name: str, response_model: type[BaseModel]) -> dict[str, Any]:
    content = {
        JSON: {"schema": {"type": "object", "properties": {list_name: {"type": "array"}}}},
        PROTOBUF: {"schema": _BINARY_SCHEMA},
    }
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": {200: {"model": response_model, "content": {PROTOBUF: {"schema": _BINARY_SCHEMA}}}},
    }


def _get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def build_otlp_error_response(request: Request, error: ApiException) -> Response:
    """OTLP requires an error response to be a google.rpc.Status in the request's encoding."""
    if _get_media_type(request) != PROTOBUF:
        content = {"message": error.detail, "detail": error.detail, "code": error.code}
        return JsonResponse(content, error.status_code, error.headers)
    # Importing Status would add a dependency. This encodes identically: both have the message in field 2.
    encoded = ExportTracePartialSuccess(error_message=error.detail).SerializeToString()
    return Response(encoded, error.status_code, error.headers, PROTOBUF)


class _OtlpRoute(APIRoute):
    """Converts an ApiException to an OTLP error response."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_otlp_request(request: Request) -> Response:
            try:
                return await handle_request(request)
            except ApiException as error:
                return build_otlp_error_response(request, error)

        return handle_otlp_request


router, _otlp_router = create_router("traces"), APIRouter(route_class=_OtlpRoute)


def _get_idle_timeout_seconds(part: TracePart) -> int:
    """Return how long to wait for more spans. A remote parent's span may arrive soon or never."""
    if any(span["parent"] is None for span in part["spans"]):
        return 10
    return 60 if any(span["remote_parent"] for span in part["spans"]) else 600


def _reduce_trace_part(caller: Caller, part: TracePart) -> Row:
    try:
        tenant_id = get_tenant_id(part, caller.tenant_id)
    except ValueError as error:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, str(error)) from None
    staged = encode_part(part, tenant_id)
    columns = {
        "tenant_id": tenant_id,
        "run_id": part["trace_id"],
        "digest": staged.digest,
        "quiet": _get_idle_timeout_seconds(part),
        "span_count": len(part["spans"]),
        # The database limits the sum to MAX_INFLATED_BYTES, so a trace expands to at most MAX_EXPANDED_BYTES.
        "bytes": max(len(staged.body), staged.expanded_bytes * MAX_INFLATED_BYTES // MAX_EXPANDED_BYTES),
        "value_digests": staged.value_digests or None,
    }
    lines = b"%b\n%b" % (staged.body, staged.values) if staged.value_digests else staged.body
    return Row((tenant_id, part["trace_id"]), columns, lines)


def _decode_request(
    body: bytes,
    media_type: str,
    decode_protobuf: Callable[[bytes], ExportRequest],
    decode_json: Callable[[Any], ExportRequest],
) -> ExportRequest:
    if media_type not in (PROTOBUF, JSON):
        message = f"Content-Type: send {PROTOBUF} or {JSON}; gRPC is not supported"
        raise ApiException(415, ErrorCode.INVALID_REQUEST, message)
    try:
        export = decode_protobuf(body) if media_type == PROTOBUF else decode_json(parse_json(body))
    except ValueError as error:
        raise ApiException(400, ErrorCode.INVALID_REQUEST, f"body: {error}") from None
    if len(export.parts) > MAX_TRACE_PARTS:
        message = f"body: more than {MAX_TRACE_PARTS:,} traces in one request"
        raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, message)
    return export


def _stage_parts(db: Database, caller: Caller, export: ExportRequest) -> tuple[int, str]:
    """Return the number of rejected spans or log records, and the reasons."""
    stages = [partial(_reduce_trace_part, caller)]
    record_type = pipeline.RecordType(
        "trace_parts", operations.STORE_TRACE_PARTS, stages, has_tenant_field=False
    )
    rejections = pipeline.store_records(db, caller, export.parts, record_type).rejected
    if rejections and len(rejections) == len(export.parts):
        # Many exporters ignore a partial success, so respond with 403 if the key is for another tenant.
        caller.authorize_tenant(export.parts[0]["resource"].get(TENANT) or None)
    rejected_parts = [export.parts[rejection.index] for rejection in rejections]
    rejected_count = len(export.record_errors) + sum(
        len(part["spans"]) + len(part.get("log_events", ())) for part in rejected_parts
    )
    reasons = dict.fromkeys(export.record_errors + [rejection.reason for rejection in rejections])
    message = "; ".join(list(reasons)[:MAX_REPORTED_REASONS])
    if rejected_count:
        log.warning("rejected %d spans or log records from %s: %r", rejected_count, caller.actor, message)
    return rejected_count, message


def _encode_response(response: Message, media_type: str) -> Response:
    encoded = response.SerializeToString() if media_type == PROTOBUF else MessageToJson(response, indent=None)
    return Response(encoded, media_type=media_type)


@_otlp_router.post("/v1/traces", **_describe_route("resourceSpans", OtlpExportResponse))
def export_traces(caller: Agent, db: Db, body: RawBody, request: Request) -> Response:
    """Commit OpenTelemetry spans, as protobuf or JSON. The response counts the rejected spans."""
    media_type, response = _get_media_type(request), ExportTraceServiceResponse()
    export = _decode_request(body, media_type, ExportRequest.from_protobuf, ExportRequest.from_json)
    rejected_count, message = _stage_parts(db, caller, export)
    if rejected_count:
        response.partial_success.rejected_spans = rejected_count
        response.partial_success.error_message = message
    return _encode_response(response, media_type)


@_otlp_router.post("/v1/logs", **_describe_route("resourceLogs", OtlpLogsResponse))
def export_logs(caller: Agent, db: Db, body: RawBody, request: Request) -> Response:
    """Commit the GenAI messages in OpenTelemetry log records, for their spans. Other records are ignored."""
    media_type, response = _get_media_type(request), ExportLogsServiceResponse()
    export = _decode_request(body, media_type, decode_protobuf_logs, decode_json_logs)
    rejected_count, message = _stage_parts(db, caller, export)
    if rejected_count:
        response.partial_success.rejected_log_records = rejected_count
        response.partial_success.error_message = message
    return _encode_response(response, media_type)


router.include_router(_otlp_router)


@router.get("/traces/pending")
def list_pending_traces(
    caller: Viewer, db: Db, paging: Paging, tenant_id: str | None = None
) -> JsonResponse[Page[PendingTrace]]:
    """List the traces that are not yet runs: scheduled for `due_at`, or failed with an `error`."""
    return respond_with(
        db, operations.LIST_PENDING_TRACES, {"tenant_id": caller.authorize_tenant(tenant_id), **paging}
    )
