"""Keeps responses within the limits of Lambda and Vercel, by compression and by byte ranges."""

import gzip
import hashlib
import json
import re

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aether.limits import MAX_BODY_BYTES
from aether.wire.error_codes import ErrorCode

MAX_LAMBDA_STRING_BYTES = 6_000_000
_MIN_CHECKED_BYTES = MAX_LAMBDA_STRING_BYTES // 3  # escaping at most triples the size of JSON text
_RANGE_PATTERN = re.compile(r"bytes=(\d{1,18})-(\d{0,18})")


class LargeResponseMiddleware:
    """Serves `Range: bytes=FIRST-[LAST]` for every GET. If `is_serverless`, also bounds whole responses."""

    def __init__(self, app: ASGIApp, is_serverless: bool) -> None:
        self.app, self.is_serverless = app, is_serverless

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "GET":
            return await self.app(scope, receive, send)
        request_headers = MutableHeaders(scope=scope)
        byte_range = _RANGE_PATTERN.fullmatch(request_headers.get("range", ""))
        if byte_range:
            request_headers["accept-encoding"] = "identity"  # offsets refer to the uncompressed body
        elif not self.is_serverless:
            return await self.app(scope, receive, send)
        response = await self._capture_response(scope, receive)
        if response.status_code == 200 and byte_range:
            response = await run_in_threadpool(_select_range, response, *byte_range.groups())
        elif len(response.body) > _MIN_CHECKED_BYTES:
            response = await run_in_threadpool(_fit_host_limits, response, request_headers)
        return await response(scope, receive, send)

    async def _capture_response(self, scope: Scope, receive: Receive) -> Response:
        messages: list[Message] = []

        async def capture_message(message: Message) -> None:
            messages.append(message)

        await self.app(scope, receive, capture_message)
        start, *body_messages = messages
        response = Response(b"".join(message.get("body", b"") for message in body_messages), start["status"])
        response.raw_headers = list(start["headers"])
        return response


def _select_range(response: Response, first: str, last: str) -> Response:
    """The part has a binary type, since it may end inside a character. Its ETag is that of the whole body."""
    size, start = len(response.body), int(first)
    stop = min(size, start + MAX_BODY_BYTES, int(last) + 1 if last else size)
    if start >= stop:
        error = {"detail": f"Range: outside the body of {size:,} bytes", "code": ErrorCode.INVALID_REQUEST}
        return JSONResponse(error, 416, {"Content-Range": f"bytes */{size}"})
    headers = {
        "Content-Range": f"bytes {start}-{stop - 1}/{size}",
        "ETag": f'"{hashlib.sha256(response.body).hexdigest()[:32]}"',
    }
    return Response(response.body[start:stop], 206, headers, "application/octet-stream")


def _fit_host_limits(response: Response, request_headers: Headers) -> Response:
    """Lambda returns a text body as a JSON string, and a binary one as base64."""
    body, is_compressed = bytes(response.body), "content-encoding" in response.headers
    if len(body) <= MAX_BODY_BYTES and (
        is_compressed or len(json.dumps(body.decode(errors="replace"))) <= MAX_LAMBDA_STRING_BYTES
    ):
        return response
    # A request without Accept-Encoding accepts every encoding (RFC 9110, section 12.5.3).
    if "accept-encoding" not in request_headers and len(body := gzip.compress(body, 1)) <= MAX_BODY_BYTES:
        return Response(body, response.status_code, {"Content-Encoding": "gzip"}, "application/json")
    detail = "the response exceeds this host's limit; request it in parts, starting with Range: bytes=0-"
    return JSONResponse({"detail": detail, "code": ErrorCode.RESPONSE_TOO_LARGE}, 406)
