"""The session cookie, and the API client that authenticates with its token."""

from aether.client import ApiError, Client
from aether.wire.error_codes import ErrorCode
from aether_dashboard.configuration import get_api_url

SESSION_COOKIE = "aether_session"
SIGN_IN_PATH = "/ui/sign-in"
SIGN_OUT_PATH = "/ui/sign-out"


def create_client(token: object) -> Client:
    """Return a client for the session `token`, or raise a 401 if the token is missing or malformed."""
    # A client without a token would use the credentials in this process's environment.
    if not token or not isinstance(token, str) or not token.isascii():
        raise ApiError(401, "not signed in", code=ErrorCode.UNAUTHENTICATED)
    return Client(get_api_url(), token=token)
