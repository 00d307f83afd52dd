"""Building a request path, validating its response, and pagination."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import cache
from typing import Any, TypedDict
from urllib.parse import quote

from pydantic import BaseModel, TypeAdapter, ValidationError

from aether.client import ApiError, Client
from aether.wire.fields import format_validation_error
from aether.wire.response import RETAIN_SOURCE, Page

TimeArgument = datetime | str
RequestBody = BaseModel | Mapping[str, Any] | bytes
"""A user's own document, such as a run or a policy. `bytes` are sent unchanged."""


class Paging(TypedDict, total=False):
    limit: int | None
    cursor: str | None


class TimeFilters(TypedDict, total=False):
    """`since` is inclusive, and `until` is exclusive."""

    since: TimeArgument | None
    until: TimeArgument | None


class TimePaging(Paging, TimeFilters):
    pass


@cache
def _get_adapter(response_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(response_type)


def encode_segment(value: str) -> str:
    """Percent-encode an id for a path, including dots: the HTTP client would resolve a `..` segment."""
    return quote(value, safe="").replace(".", "%2E")


class BaseApi:
    def __init__(self, client: Client, path_prefix: str = "") -> None:
        self.client = client
        self._path_prefix = path_prefix

    def _send_request[Response](
        self,
        response_type: type[Response],
        method: str,
        path: str,
        params: Mapping[str, object] | None = None,
        *,
        body: object = None,
        headers: dict[str, str] | None = None,
    ) -> Response:
        path = self._path_prefix + path
        document = self.client.request(method, path, body, params=dict(params or {}), headers=headers)
        adapter: TypeAdapter[Response] = _get_adapter(response_type)  # type: ignore[arg-type]
        try:
            return adapter.validate_python(document, context=RETAIN_SOURCE)
        except ValidationError as error:
            cause = format_validation_error(error)
            raise ApiError(
                None, f"{method} {self.client.url}{path} returned an invalid response: {cause}"
            ) from None


def iterate_items[**Parameters, Item](
    list_method: Callable[Parameters, Page[Item]], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Iterator[Item]:
    """Iterate over every item of a list, fetching each page on demand. `limit` is the page size."""
    while True:
        page = list_method(*args, **kwargs)
        yield from page.items
        if not page.next:
            return
        kwargs["cursor"] = page.next
