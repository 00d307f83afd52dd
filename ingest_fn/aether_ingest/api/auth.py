"""Authentication of the caller, and authorization by role and tenant."""

import base64
import hashlib
import hmac
from typing import Annotated, Any, TypedDict, final
from urllib.parse import unquote

from fastapi import Depends, Request
from fastapi.security import HTTPBasic

from aether.settings import DEVICE_HEADER
from aether.wire.access import Role
from aether.wire.error_codes import ErrorCode, get_default_error_code
from aether_ingest.api.limiter import FairLimiter
from aether_ingest.caller import Caller
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException


class _Credentials(TypedDict, total=False):
    """Either `token_hash`, for a session, or the other keys, for basic auth."""

    token_hash: str
    username: str
    secret_hash: str | None
    is_admin_password: bool
    device_hash: str | None


class _AuthenticationArguments(_Credentials):
    address: str | None
    rate_limit: int


@final
class _AuthenticationSuccess(TypedDict):
    caller: Caller


@final
class _AuthenticationFailure(TypedDict):
    status: int
    detail: str


AUTHENTICATE = Operation[_AuthenticationArguments, _AuthenticationSuccess | _AuthenticationFailure](
    "authenticate"
)
"""Returns a failure rather than raising it, so that the failed attempt's count is committed."""


def hash_secret(secret: str) -> str:
    """Keys are 256 random bits, so they need no slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def hash_token(request: Request, token: str) -> str:
    """An HMAC keyed by the admin password, so that changing the password invalidates every session."""
    admin_password: str = request.app.state.db.settings.admin_password
    return hmac.new(admin_password.encode(), token.encode(), "sha256").hexdigest()


def get_session_hash(request: Request) -> str | None:
    """The hash of the request's bearer token, if it has one."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return hash_token(request, token.strip()) if scheme.lower() == "bearer" else None


def get_device_hash(request: Request) -> str | None:
    """The hash of the device's own secret. It is ignored until it has been sent with the admin password."""
    secret = request.headers.get(DEVICE_HEADER)
    return hash_token(request, secret) if secret else None


def _parse_credentials(request: Request) -> _Credentials:
    if token_hash := get_session_hash(request):
        return {"token_hash": token_hash}
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        message = "Authorization: send a username and password with basic auth"
        raise ApiException(401, ErrorCode.UNAUTHENTICATED, message)
    try:
        username, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        message = "Authorization: not a username and password in UTF-8 and base64"
        raise ApiException(401, ErrorCode.UNAUTHENTICATED, message) from None
    password_hash = hash_secret(password)
    admin_password_hash = hash_secret(request.app.state.db.settings.admin_password)
    return {
        "username": username if username.isprintable() else "",
        "secret_hash": None if username == "admin" else password_hash,
        "is_admin_password": hmac.compare_digest(password_hash, admin_password_hash),
        "device_hash": get_device_hash(request),
    }


async def authenticate_request(request: Request) -> Caller:
    """Return the request's caller. It is cached in the ASGI scope, so the database is queried once."""
    if "caller" not in request.scope:
        # CSRF: a browser that has cached basic auth credentials would attach them to another site's form.
        if request.method != "GET" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            message = "Sec-Fetch-Site: a request from another site may only use GET"
            raise ApiException(403, ErrorCode.PERMISSION_DENIED, message)
        db: Database = request.app.state.db
        arguments: _AuthenticationArguments = {
            **_parse_credentials(request),
            "address": request.client.host if request.client else None,
            "rate_limit": db.settings.rate_limit,
        }
        limiter: FairLimiter = request.app.state.limiters.authentication
        slot_owner = arguments.get("token_hash") or arguments["username"]
        await limiter.acquire(slot_owner)
        try:
            result = await db.execute_async(AUTHENTICATE, arguments)
        finally:
            limiter.release(slot_owner)
        if "caller" not in result:
            raise ApiException(result["status"], get_default_error_code(result["status"]), result["detail"])
        request.scope["caller"] = result["caller"]
    caller: Caller = request.scope["caller"]
    return caller


class _AccessCheck(HTTPBasic):
    """Subclasses HTTPBasic so that OpenAPI shows the security scheme."""

    def __init__(self, *roles: Role) -> None:
        super().__init__(scheme_name="basic")
        self.roles = roles

    async def __call__(self, request: Request) -> Caller:  # type: ignore[override]
        caller = await authenticate_request(request)
        caller.require_role(*self.roles)
        if "tenant_id" in request.path_params:
            caller.authorize_tenant(unquote(request.path_params["tenant_id"]))
        caller.authorize_tenant(request.query_params.get("tenant_id"))
        return caller


def allow_roles(*roles: Role) -> Any:
    """A dependency that allows admins and `roles`, and authorizes the `tenant_id` of the path or query."""
    return Depends(_AccessCheck(*roles))


AnyCaller = Annotated[Caller, allow_roles("agent", "viewer", "auditor", "operator")]
Agent = Annotated[Caller, allow_roles("agent")]
AgentOrOperator = Annotated[Caller, allow_roles("agent", "operator")]
Viewer = Annotated[Caller, allow_roles("viewer", "auditor", "operator")]
Auditor = Annotated[Caller, allow_roles("auditor", "operator")]
Operator = Annotated[Caller, allow_roles("operator")]
Admin = Annotated[Caller, allow_roles()]
