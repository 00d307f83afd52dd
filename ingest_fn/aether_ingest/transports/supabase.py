"""The transport that uses Supabase's Data API."""

import logging

import httpx
from supabase import ClientOptions, PostgrestAPIError, create_client

from aether.wire.error_codes import ErrorCode
from aether_ingest.database import Database, StatementTimeoutError, convert_database_error
from aether_ingest.errors import ApiException
from aether_ingest.settings import Settings

log = logging.getLogger("aether.ingest")


_GATEWAY_TIMEOUT_STATUS_CODES = (504, 524)  # 524 is Cloudflare's


class _GatewayRejectionError(ApiException):
    """A 403 or 413, which can apply to one body or to every request."""


def _check_gateway_response(response: httpx.Response) -> None:
    """The gateway and its firewall respond without an error code, and the client discards the status."""
    status = response.status_code
    if status not in (401, 403, 413, *_GATEWAY_TIMEOUT_STATUS_CODES):
        return
    log.error("Supabase responded with %s: %s", status, response.read()[:300])
    if status in _GATEWAY_TIMEOUT_STATUS_CODES:
        raise _create_timeout_error()
    if status == 401 or (status == 403 and "json" in response.headers.get("content-type", "")):
        message = "SUPABASE_SECRET_KEY: Supabase rejected it; use this project's secret key"
    else:
        message = f"Supabase's firewall responded with {status}; nothing was confirmed"
    raise (ApiException if status == 401 else _GatewayRejectionError)(503, ErrorCode.UNAVAILABLE, message)


def _create_timeout_error() -> ApiException:
    return StatementTimeoutError(503, ErrorCode.UNAVAILABLE, "the Data API timed out; nothing was confirmed")


class SupabaseDatabase(Database):
    """Supabase's Data API, as `service_role`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._http = httpx.Client(timeout=15, event_hooks={"response": [_check_gateway_response]})
        options = ClientOptions(httpx_client=self._http, auto_refresh_token=False, persist_session=False)
        self._client = create_client(settings.supabase_url or "", settings.supabase_key or "", options)

    def _call_function(self, operation: str, document: bytes, timeout_seconds: float) -> str:
        try:
            return self._send_request(operation, document)
        except _GatewayRejectionError:
            # If this raises, the key or the function's address is refused, and senders keep their records.
            self._send_request("health", b"{}")
        try:
            return self._send_request(operation, document)  # the refusal may have been temporary
        except _GatewayRejectionError:
            message = (
                "body: Supabase's firewall refuses this content; "
                "set AETHER_DATABASE_URL to connect the function to Postgres directly"
            )
            raise ApiException(422, ErrorCode.BLOCKED_BY_FIREWALL, message) from None

    def _send_request(self, operation: str, document: bytes) -> str:
        call = self._client.rpc("aether_call", {"operation": operation, "args": document.decode()})
        try:
            return str(call.execute().data)
        except PostgrestAPIError as error:
            raise convert_database_error(error.code, error.message or "") from error
        except httpx.ReadTimeout as error:
            raise _create_timeout_error() from error
        except httpx.HTTPError as error:
            raise convert_database_error(None, repr(error)) from error

    def close(self) -> None:
        self._http.close()
        super().close()
