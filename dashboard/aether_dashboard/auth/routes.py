"""The sign-in and sign-out routes. The session token is stored in an HttpOnly cookie."""

import re
import secrets
from contextlib import suppress
from datetime import UTC
from functools import partial
from urllib.parse import parse_qsl, quote

from markupsafe import Markup
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from aether.client import ApiError, Client
from aether.typed_client import DeploymentApi
from aether_dashboard.components.branding import FAVICON, LOGO, STYLESHEET
from aether_dashboard.components.markup import build_notice, build_tag
from aether_dashboard.configuration import get_api_url
from aether_dashboard.session_client import SESSION_COOKIE, SIGN_IN_PATH, SIGN_OUT_PATH, create_client

DEVICE_COOKIE = "aether_device"
"""Identifies a browser across sessions, so that the API rate-limits its failed sign-ins separately."""
DEVICE_COOKIE_MAX_AGE_SECONDS = 365 * 86_400
MAX_FORM_BYTES = 10_000


def _build_field(name: str, **attributes: object) -> Markup:
    return build_tag("label", name.capitalize(), build_tag("input", name=name, required=1, **attributes))


def _build_form_response(error_message: str | None = None, status: int = 200, username: str = "") -> Response:
    # A form without an action posts to the current URL, whose query string selects the view to redirect to.
    form = build_tag(
        "form",
        LOGO,
        build_tag("h1", "Sign in"),
        error_message and build_notice(error_message, "danger"),
        _build_field("username", value=username, autocomplete="username", autofocus=1),
        _build_field("password", type="password", autocomplete="current-password"),
        build_tag("button", "Sign in"),
        build_tag(
            "p.muted", "Use a key's username and password, or admin with the deployment's admin password."
        ),
        method="post",
    )
    head = [
        build_tag("meta", name="viewport", content="width=device-width"),
        build_tag("link", rel="icon", href=f"data:image/svg+xml,{quote(FAVICON)}"),
        build_tag("title", "Sign in · Aether"),
        STYLESHEET,
    ]
    page = build_tag("html", build_tag("head", head), build_tag("body.ae.sign-in", form), lang="en")
    return HTMLResponse(f"<!doctype html>{page}", status, {"Cache-Control": "no-store"})


def _create_session(request: Request, username: str, password: str) -> Response:
    device_secret = request.cookies.get(DEVICE_COOKIE, "")
    if not re.fullmatch("[0-9a-f]{64}", device_secret):
        device_secret = secrets.token_hex(32)
    try:
        with Client(get_api_url(), username, password) as client:
            session = DeploymentApi(client).create_session(device_secret=device_secret)
    except ApiError as error:
        return _build_form_response(f"Could not sign in: {error}.", error.status or 503, username)
    if session.role == "agent":
        message = "An agent key sends runs and cannot read them. Sign in with another key."
        return _build_form_response(message, 403, username)
    response = RedirectResponse(f"/?{request.url.query}".rstrip("?"), 303)
    set_cookie = partial(
        response.set_cookie,
        httponly=True,
        samesite="lax",  # "strict" would require a new sign-in after every link from another site.
        secure=request.headers.get("origin", str(request.url)).startswith("https:"),
    )
    set_cookie(SESSION_COOKIE, session.token, expires=session.expires_at.astimezone(UTC))
    set_cookie(DEVICE_COOKIE, device_secret, max_age=DEVICE_COOKIE_MAX_AGE_SECONDS, path=SIGN_IN_PATH)
    return response


async def sign_in(request: Request) -> Response:
    if request.method != "POST":
        return _build_form_response()
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            return _build_form_response("That is too long for a username and password.", 413)
    fields = dict(parse_qsl(body.decode(errors="replace")))
    username, password = fields.get("username", "").strip(), fields.get("password", "").strip()
    return await run_in_threadpool(_create_session, request, username, password)


def sign_out(request: Request) -> Response:
    # Delete the cookie even if the API call fails.
    with suppress(ApiError), create_client(request.cookies.get(SESSION_COOKIE)) as client:
        DeploymentApi(client).delete_session()
    response = RedirectResponse(SIGN_IN_PATH, 303)
    response.delete_cookie(SESSION_COOKIE)
    return response


AUTH_ROUTES = [
    Route(SIGN_IN_PATH, sign_in, methods=["GET", "POST"]),
    Route(SIGN_OUT_PATH, sign_out, methods=["POST"]),
]
