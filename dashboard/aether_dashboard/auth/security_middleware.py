"""Middleware that rejects cross-origin requests, sets security headers and redirects to sign-in."""

from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from aether import settings
from aether_dashboard.session_client import SESSION_COOKIE, SIGN_IN_PATH

SECURITY_HEADERS = {
    # Graphviz is WebAssembly, and Streamlit's page has an inline script and inline styles.
    "Content-Security-Policy": "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; "
    "script-src 'self' 'unsafe-inline' 'wasm-unsafe-eval'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_cross_origin(connection: HTTPConnection) -> bool:
    """Stricter than Streamlit's check, which allows every localhost port; cookies ignore the port too."""
    origin = connection.headers.get("origin")
    allowed_hosts = (
        connection.headers.get("host"),
        urlsplit(settings.get_variable("AETHER_UI_URL") or "").netloc or None,
    )
    return origin is not None and origin.partition("://")[2] not in allowed_hosts


class SecurityMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        await self._select_handler(scope)(scope, receive, send_with_headers)

    def _select_handler(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan":
            return self.app
        connection = HTTPConnection(scope)
        if is_cross_origin(connection):
            forbidden = PlainTextResponse("Origin: cross-origin requests are not allowed", 403)
            return WebSocketClose() if scope["type"] == "websocket" else forbidden
        if scope["type"] == "http" and scope["path"] == "/" and SESSION_COOKIE not in connection.cookies:
            return RedirectResponse(f"{SIGN_IN_PATH}?{connection.url.query}".rstrip("?"), 303)
        return self.app
