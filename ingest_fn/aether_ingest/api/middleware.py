"""ASGI middleware: routing on the encoded path, and reading request bodies within limits."""

import codecs
from typing import NamedTuple, cast
from urllib.parse import quote

from isal import isal_zlib  # Decompresses about twice as fast as zlib.
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aether.json_text import sanitize_json
from aether.limits import MAX_BODY_BYTES, MAX_INFLATED_BYTES
from aether.settings import INGEST_PATH
from aether.wire.error_codes import ErrorCode
from aether_ingest.api.auth import authenticate_request
from aether_ingest.errors import ApiException
from aether_ingest.json_parsing import parse_json

_GzipError = cast(type[Exception], isal_zlib.error)  # isal's stubs declare it as an instance.

ORIGINAL_BODY_KEY = "aether.original_body"
"""The ASGI scope's key for the decompressed body before it was sanitized."""
_GZIP_WINDOW_BITS = 31
_DECOMPRESSION_CHUNK_BYTES = 2**20
_GZIP_FIRST_BYTE = b"\x1f"  # ASCII, so it survives a conversion to text, unlike the second byte
_BINARY_MEDIA_TYPES = ("application/octet-stream", "application/gzip")


class BodyLimits(NamedTuple):
    sent_bytes: int
    inflated_bytes: int


DEFAULT_LIMITS = BodyLimits(MAX_BODY_BYTES, MAX_INFLATED_BYTES)
SERVER_TRACE_LIMITS = BodyLimits(64_000_000, 64_000_000)
"""For OTLP on a long-lived server. By default an exporter sends 512 spans uncompressed, and drops a 413."""
OTLP_PATHS = ("/v1/traces", "/v1/logs")


def get_body_limits(path: str, is_serverless: bool) -> BodyLimits:
    return SERVER_TRACE_LIMITS if path in OTLP_PATHS and not is_serverless else DEFAULT_LIMITS


class EncodedPathMiddleware:
    """Routes on the percent-encoded path, in which a slash inside an id is still %2F."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            raw_path = (scope.get("raw_path") or b"").decode(errors="replace").partition("?")[0]
            scope["path"] = raw_path or scope.get("aws.event", {}).get("rawPath") or quote(scope["path"])
        await self.app(scope, receive, send)


class BodyMiddleware:
    """Passes the request body through `_read_body` when a route first reads it."""

    def __init__(self, app: ASGIApp, is_serverless: bool) -> None:
        self.app, self.is_serverless = app, is_serverless

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_body_unread = scope["type"] == "http"
        if is_body_unread:
            _restore_json_content_type(MutableHeaders(scope=scope))

        async def receive_message() -> Message:
            nonlocal is_body_unread
            if not is_body_unread:
                return await receive()
            is_body_unread = False
            return await _read_body(scope, receive, get_body_limits(scope["path"], self.is_serverless))

        await self.app(scope, receive_message, send)


def _restore_json_content_type(headers: MutableHeaders) -> None:
    """Clients label gzipped JSON as binary, because a Function URL may pass any other body as text."""
    if headers.get("content-type") in _BINARY_MEDIA_TYPES and "content-encoding" in headers:
        headers["content-type"] = "application/json"


async def read_encoded_body(scope: Scope, receive: Receive, limits: BodyLimits) -> bytes | None:
    """Return the whole body as it was sent, or None if the caller disconnected."""
    _check_body_size(int(Headers(scope=scope).get("content-length", 0)), limits)
    chunks, size, has_more = [], 0, True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            return None
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        has_more = message.get("more_body", False)
        _check_body_size(size, limits)
    return b"".join(chunks)


async def _read_body(scope: Scope, receive: Receive, limits: BodyLimits) -> Message:
    """Authenticate, then return the whole body, decompressed and sanitized, as one ASGI message."""
    # FastAPI parses a body before it resolves dependencies, and a large one takes much memory.
    await authenticate_request(Request(scope))
    if (body := await read_encoded_body(scope, receive, limits)) is None:
        return {"type": "http.disconnect"}
    headers = Headers(scope=scope)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "gzip":
        try:
            body = _decompress_body(body, limits)
        except _GzipError as error:
            raise _convert_gzip_error(error, body, scope["path"]) from None
    elif encoding != "identity":
        detail = f"Content-Encoding: {encoding!r} is not supported; use gzip"
        raise ApiException(415, ErrorCode.INVALID_REQUEST, detail)
    scope[ORIGINAL_BODY_KEY] = body
    if "protobuf" not in headers.get("content-type", ""):
        body = sanitize_json(body.removeprefix(codecs.BOM_UTF8))
        if body and getattr(scope.get("route"), "body_field", None):
            parse_json(body)  # FastAPI parses this route's body itself, without the nesting limit
    return {"type": "http.request", "body": body}


def _check_body_size(size: int, limits: BodyLimits) -> None:
    if size > limits.sent_bytes:
        message = f"body: more than {limits.sent_bytes:,} bytes; send smaller batches, or gzip"
        raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, message)


def _convert_gzip_error(error: Exception, body: bytes, path: str) -> ApiException:
    """A body that starts as gzip was damaged in transit. Its status makes every sender keep the records."""
    message = f"body: Content-Encoding is gzip, but decompression failed: {error}"
    if not body.startswith(_GZIP_FIRST_BYTE):
        return ApiException(400, ErrorCode.INVALID_REQUEST, message)
    message += f"; it was damaged in transit, so send it again, as {_BINARY_MEDIA_TYPES[0]} or uncompressed"
    # After a 500, every version of the SDK moves on to its other records. OTLP exporters retry only a 503.
    return ApiException(500 if path == INGEST_PATH else 503, ErrorCode.BODY_DAMAGED, message)


def _decompress_body(body: bytes, limits: BodyLimits) -> bytes:
    """Output beyond MAX_BODY_BYTES is first only measured, so a decompression bomb is never in memory."""
    stream, size = isal_zlib.decompressobj(wbits=_GZIP_WINDOW_BITS), 0
    chunks: list[bytes] = []
    while chunk := stream.decompress(stream.unconsumed_tail if size else body, _DECOMPRESSION_CHUNK_BYTES):
        size += len(chunk)
        if size > limits.inflated_bytes:
            message = f"body: more than {limits.inflated_bytes:,} bytes when inflated"
            raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, message)
        chunks = [*chunks, chunk] if size <= MAX_BODY_BYTES else []
    if not stream.eof or stream.unused_data:
        raise _GzipError("the body is not one whole gzip stream")
    return b"".join(chunks) or isal_zlib.decompress(body, wbits=_GZIP_WINDOW_BITS)
