"""Run the dashboard in a child process, and proxy its HTTP requests and WebSocket connections."""

import asyncio
import os
from contextlib import suppress
from typing import Self

import httpx
from starlette.background import BackgroundTask
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets import ConnectionClosed, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, unix_connect

from aether_stack.server.child_process import start_child_server

DASHBOARD_PATH_PREFIXES = ("/_stcore/", "/static/", "/media/", "/favicon", "/ui/")
START_TIMEOUT_SECONDS = 120
# The dashboard signs in as its user, so these variables are removed from its environment.
_SECRET_VARIABLE_PREFIXES = ("AETHER_ADMIN_", "AETHER_DATABASE_", "AETHER_MONITORING_", "SUPABASE_")
_HOP_BY_HOP_HEADER_PREFIXES = (
    "connection",
    "keep-alive",
    "upgrade",
    "date",
    "server",
    "x-forwarded-",
    "sec-websocket-",
)


def is_dashboard_path(path: str) -> bool:
    return path == "/" or path.startswith(DASHBOARD_PATH_PREFIXES)


class DashboardProxy:
    def __init__(self, api_url: str) -> None:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_SECRET_VARIABLE_PREFIXES)
        }
        self._environment = inherited | {"AETHER_API_URL": api_url}

    def __enter__(self) -> Self:
        self._child = start_child_server("aether_stack.server.dashboard_process", self._environment)
        self._transport = httpx.AsyncHTTPTransport(
            verify=False, uds=self._child.socket_path, limits=httpx.Limits(max_keepalive_connections=0)
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill_process()  # the dashboard has no state to persist

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._child.process.poll() is not None:
            self.__exit__()
            self.__enter__()
        if scope["type"] == "websocket":
            await self._proxy_websocket(WebSocket(scope, receive, send))
        else:
            response = await self._proxy_request(Request(scope, receive))
            await response(scope, receive, send)

    async def _proxy_request(self, request: Request) -> Response:
        upstream_request = httpx.Request(
            request.method,
            httpx.URL("http://dashboard", raw_path=_get_request_target(request)),
            headers=[
                (name.encode(), value.encode("latin-1")) for name, value in _build_upstream_headers(request)
            ],
            content=None if request.method in ("GET", "HEAD") else request.stream(),
        )
        try:
            upstream_response = await self._transport.handle_async_request(upstream_request)
        except httpx.TransportError:
            return PlainTextResponse("The dashboard is not running. See the server's log for the cause.", 502)
        response = StreamingResponse(
            upstream_response.aiter_raw(),
            upstream_response.status_code,
            background=BackgroundTask(upstream_response.aclose),
        )
        response.raw_headers = [
            (name, value)
            for name, value in upstream_response.headers.raw
            if not name.decode().lower().startswith(_HOP_BY_HOP_HEADER_PREFIXES)
        ]
        return response

    async def _proxy_websocket(self, browser: WebSocket) -> None:
        try:
            dashboard = await unix_connect(
                self._child.socket_path,
                f"ws://{browser.url.netloc or 'dashboard'}{_get_request_target(browser).decode('latin-1')}",
                additional_headers=[
                    (name, value) for name, value in _build_upstream_headers(browser) if name != "host"
                ],
                subprotocols=[Subprotocol(name) for name in browser.scope["subprotocols"]] or None,
                user_agent_header=None,
                compression=None,
                max_size=None,
                open_timeout=START_TIMEOUT_SECONDS,
                ping_interval=None,
            )
        except OSError, ValueError, WebSocketException:
            await browser.close()
            return
        async with dashboard:
            await browser.accept(dashboard.subprotocol)
            forwarding_task = asyncio.create_task(_forward_messages_to_browser(dashboard, browser))
            with suppress(ConnectionClosed):
                while (message := await browser.receive())["type"] == "websocket.receive":
                    await dashboard.send(message.get("text") or message.get("bytes") or b"")
            forwarding_task.cancel()


async def _forward_messages_to_browser(dashboard: ClientConnection, browser: WebSocket) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):  # Starlette raises either after a disconnect
        with suppress(ConnectionClosed):
            async for data in dashboard:
                await (browser.send_text(data) if isinstance(data, str) else browser.send_bytes(data))
        await browser.close()


def _get_request_target(connection: HTTPConnection) -> bytes:
    return b"?".join(filter(None, (connection.scope["raw_path"], connection.scope["query_string"])))


def _build_upstream_headers(connection: HTTPConnection) -> list[tuple[str, str]]:
    headers = [
        (name, value)
        for name, value in connection.headers.items()
        if not name.startswith(_HOP_BY_HOP_HEADER_PREFIXES)
    ]
    scheme = "https" if connection.url.is_secure else "http"
    # With x-forwarded-by, the dashboard knows that the API has the same public address.
    return [*headers, ("x-forwarded-proto", scheme), ("x-forwarded-by", "aether-serve")]
