"""Forwards ingest requests to the workers, after authentication and admission in the main process."""

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from aether.settings import INGEST_PATH
from aether_ingest.api.admission import get_slot_owner
from aether_ingest.api.auth import authenticate_request
from aether_ingest.api.limiter import FairLimiter
from aether_ingest.api.middleware import OTLP_PATHS, get_body_limits, read_encoded_body
from aether_ingest.api.routes.traces import build_otlp_error_response
from aether_ingest.app import handle_http_exception
from aether_ingest.errors import ApiException
from aether_stack.server.worker_pool import WorkerPool
from aether_stack.server.worker_protocol import HttpRequest

MAX_VERDICT_BODY_BYTES = 20_000
_FORWARDED_SCOPE_KEYS = ("type", "method", "scheme", "path", "raw_path", "query_string", "headers", "caller")


def is_ingest_request(scope: Scope) -> bool:
    return scope.get("method") == "POST" and scope["path"] in (INGEST_PATH, *OTLP_PATHS)


async def serve_ingest_request(
    app: FastAPI, pool: WorkerPool, scope: Scope, receive: Receive, send: Send
) -> None:
    if _is_verdict_request(scope):
        return await app(scope, receive, send)
    with pool.track_demand():
        if not pool.has_ready_worker():
            return await app(scope, receive, send)
        scope["app"] = app
        request = Request(scope)
        try:
            if (await authenticate_request(request)).role in ("agent", "admin"):
                await _forward_request(app.state.limiters.other_requests, pool, scope, receive, send)
            else:  # The route can reject it without reading its body.
                await app(scope, receive, send)
        except ApiException as error:
            is_otlp = scope["path"] in OTLP_PATHS
            response = (
                build_otlp_error_response(request, error)
                if is_otlp
                else await handle_http_exception(request, error)
            )
            await response(scope, receive, send)


def _is_verdict_request(scope: Scope) -> bool:
    """Whether it is a small batch with `assess`, as `guardrail()` sends. An agent waits for that one."""
    if b"assess=true" not in scope["query_string"]:
        return False
    length = Headers(scope=scope).get("content-length")
    return length is not None and int(length) <= MAX_VERDICT_BODY_BYTES


async def _forward_request(
    limiter: FairLimiter, pool: WorkerPool, scope: Scope, receive: Receive, send: Send
) -> None:
    body = await read_encoded_body(scope, receive, get_body_limits(scope["path"], is_serverless=False))
    if body is None:
        return
    owner = get_slot_owner(scope)
    await limiter.acquire(owner)
    try:
        forwarded_scope = {key: scope[key] for key in _FORWARDED_SCOPE_KEYS}
        reply = await pool.send_request(HttpRequest(forwarded_scope, body), receive)
    finally:
        limiter.release(owner)
    for message in reply.asgi_messages:
        await send(message)
