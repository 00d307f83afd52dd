"""The HTTP client that the SDK, the CLI and the dashboard share."""

import encodings.idna  # noqa: F401 - the first connection would import it, perhaps during a fork
import gzip
import json
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote, urlsplit

import httpx
from pydantic_core import to_json, to_jsonable_python

from aether import settings
from aether.wire.error_codes import ErrorCode

if TYPE_CHECKING:
    import pandas as pd

TEXT_PAGE_SIZE = 200
"""Runs per request to `/history/texts`, which reads the content of each."""
_MIN_GZIP_BYTES = 2_000
_MAX_UNCOMPRESSED_BYTES = 2_000_000  # fits Lambda's 6 MB even if escaping triples it
_MAX_DOWNLOAD_ATTEMPTS = 3


class ApiError(Exception):
    """A request failed.

    `status` is None when there was no valid response. `retry_after` is in seconds. `code` is the API's
    error code, such as `not_found`, or None when the response had none.
    """

    def __init__(
        self, status: int | None, message: str, retry_after: float | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, retry_after, code)
        self.status, self.message, self.retry_after, self.code = status, message, retry_after, code

    def __str__(self) -> str:
        return self.message


def workflow_path(tenant_id: str, workflow_id: str) -> str:
    return f"/workflows/{quote(tenant_id, safe='')}/{quote(workflow_id, safe='')}"


class Client:
    """Calls the API and returns its JSON. Thread-safe.

    Without `url` it calls the configured deployment, or else the embedded database. The environment's
    credentials are sent to the configured origin only.
    """

    def __init__(
        self,
        url: str | None = None,
        username: str | None = None,
        password: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 30,
    ) -> None:
        transport = None
        auth = None if username is None else (username, password or "")
        if url is None:
            configured = settings.load_settings()
            url = configured.api_url
            if not configured.enabled:
                raise ApiError(None, f"monitoring is off: {settings.ENABLED_VARIABLE} is false")
            if url is None:
                if not configured.embedded:
                    raise ApiError(None, settings.NO_DEPLOYMENT_MESSAGE)
                transport, embedded_auth = _connect_embedded()
                url, auth = "http://embedded", auth or embedded_auth
        base = httpx.URL(settings.parse_base_url(url, "url"))
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        if base.userinfo:
            auth = auth or (base.username, base.password)
        self._http = httpx.Client(
            auth=None if token else auth or _get_environment_credentials(self.url),
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
            transport=transport,
            # Loading the certificates takes tens of milliseconds, and redirects are never followed.
            verify=base.scheme == "https",
        )

    def get(self, path: str, /, **params: Any) -> Any:
        return self.request("GET", path, params=params)

    def post(self, path: str, /, body: Any = None, **params: Any) -> Any:
        return self.request("POST", path, body, params=params)

    def put(self, path: str, /, body: Any = None, **params: Any) -> Any:
        return self.request("PUT", path, body, params=params)

    def delete(self, path: str, /, **params: Any) -> Any:
        return self.request("DELETE", path, params=params)

    def pages(self, path: str, /, **params: Any) -> Iterator[dict[str, Any]]:
        """Iterate over every item of a list, fetching each page on demand."""
        while True:
            page = self.get(path, **params)
            yield from page["items"]
            if not page.get("next"):
                return
            params["cursor"] = page["next"]

    def get_runs_dataframe(self, tenant_id: str, workflow_id: str, **filters: Any) -> pd.DataFrame:
        """Return one row for each run that matches the filters of `/history`, newest first. Requires pandas.

        `input` and `output` are the opening message and the answer. Each score is a column `score:NAME`.
        """
        from aether.run_table import build_run_table, convert_dtypes

        path = f"{workflow_path(tenant_id, workflow_id)}/history/texts"
        return convert_dtypes(build_run_table(self.pages(path, **{"limit": TEXT_PAGE_SIZE, **filters})))

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: dict[str, Any] | None = None,
        timeout: float | None = None,
        content_type: str = "application/json",
        headers: dict[str, str] | None = None,
    ) -> Any:
        """A `bytes` body is sent unchanged, any other as JSON. Parameters that are None are omitted."""
        content = body if body is None or isinstance(body, bytes) else to_json(body, inf_nan_mode="strings")
        headers = ({} if content is None else {"Content-Type": content_type}) | (headers or {})
        query = {name: value for name, value in (params or {}).items() if value is not None}
        send_request = partial(
            self._send_request,
            method,
            f"{self.url}/{path.lstrip('/')}",  # with `base_url`, httpx would parse it twice
            to_jsonable_python(query) if query else None,
            timeout,
        )
        try:
            response_body = send_request(*_compress_body(content, headers)).content
        except ApiError as error:
            if error.code == ErrorCode.RESPONSE_TOO_LARGE:
                response_body = _download_in_parts(lambda extra: send_request(None, headers | extra))
            elif error.code == ErrorCode.BODY_DAMAGED and len(content or b"") <= _MAX_UNCOMPRESSED_BYTES:
                response_body = send_request(content, headers).content
            else:
                raise
        try:
            return json.loads(response_body) if response_body else None
        except ValueError:
            raise ApiError(
                None, f"{self.url} did not respond with JSON; is it an Aether deployment?"
            ) from None

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_request(
        self,
        method: str,
        url: str,
        params: dict[str, Any] | None,
        timeout: float | None,
        content: bytes | None,
        headers: dict[str, str],
    ) -> httpx.Response:
        try:
            response = self._http.request(
                method,
                url,
                content=content,
                headers=headers,
                params=params,
                timeout=self._http.timeout if timeout is None else timeout,
            )
        except httpx.HTTPError as error:
            raise ApiError(None, f"{method} {url} failed: {str(error) or type(error).__name__}") from error
        if not response.is_success:
            raise self._build_error(response)
        return response

    def _build_error(self, response: httpx.Response) -> ApiError:
        try:
            body = response.json()
            message, code = str(body["detail"]), body.get("code")
        except ValueError, LookupError, TypeError:
            location = (
                f", pointing to {response.headers['location']}" if response.has_redirect_location else ""
            )
            message, code = (
                f"{self.url} responded with {response.status_code} {response.reason_phrase}{location}",
                None,
            )
        return ApiError(
            response.status_code,
            message,
            _parse_retry_after(response),
            code if isinstance(code, str) else None,
        )


def _compress_body(content: bytes | None, headers: dict[str, str]) -> tuple[bytes | None, dict[str, str]]:
    if not content or len(content) < _MIN_GZIP_BYTES:
        return content, headers
    headers = headers | {"Content-Encoding": "gzip"}
    # A Function URL may convert a body with a text type to UTF-8, which destroys gzip data.
    if headers["Content-Type"] == "application/json":
        headers["Content-Type"] = "application/octet-stream"
    return gzip.compress(content, 1), headers


def _download_in_parts(send_request: Callable[[dict[str, str]], httpx.Response]) -> bytes:
    """Fetch a response in byte ranges, and start again if it changes between two of them."""
    for _ in range(_MAX_DOWNLOAD_ATTEMPTS):
        body, etags = b"", set()
        while True:
            response = send_request({"Range": f"bytes={len(body)}-"})
            etags.add(response.headers.get("ETag"))
            if response.status_code != 206 or len(etags) > 1 or not response.content:
                break
            body += response.content
            if response.headers.get("Content-Range", "").endswith(f"/{len(body)}"):
                return body
    raise ApiError(None, f"a large response changed during each of {_MAX_DOWNLOAD_ATTEMPTS} downloads")


def _connect_embedded() -> tuple[httpx.BaseTransport, tuple[str, str]]:
    try:
        transport, auth = import_module("aether_stack.server.embedded_client").connect()
    except Exception as error:
        raise ApiError(None, f"the embedded database did not start: {error}") from error
    return transport, auth


def _get_environment_credentials(url: str) -> tuple[str, str] | None:
    try:
        configured = settings.load_settings()
    except settings.ConfigurationError:
        return None  # The caller passed `url`, so an invalid address in the environment is irrelevant.
    origins = [
        _parse_origin(address) for address in (configured.api_url, configured.dashboard_url) if address
    ]
    if configured.username and _parse_origin(url) in origins:
        return configured.username, configured.password or ""
    return None


def _parse_origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _parse_retry_after(response: httpx.Response) -> float | None:
    value = response.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return max(0, mktime_tz(date) - time.time()) if date else None
