"""Rejects input that a route would ignore. A misspelled filter would otherwise match everything."""

from fastapi import Request
from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Cookie, Header, Path
from fastapi.routing import APIRoute
from fastapi.security import HTTPBasic

from aether.wire.error_codes import ErrorCode
from aether.wire.fields import describe_unknown_name
from aether_ingest.errors import ApiException

_REDIRECT_PATH = "/"
"""This route passes its query on to the dashboard."""


async def reject_unknown_input(request: Request) -> None:
    """Raise 422 for a query parameter that the route does not declare, or for a body if it takes none."""
    route: APIRoute = request.scope["route"]
    if message := _check_query(route, request) or await _check_body(route, request):
        await _run_access_checks(route.dependant, request)  # 401 and 403 take precedence
        raise ApiException(422, ErrorCode.INVALID_REQUEST, message)


def _check_query(route: APIRoute, request: Request) -> str | None:
    if not request.query_params or route.path == _REDIRECT_PATH:
        return None
    fields = get_flat_params(route.dependant)
    # The fields of a query model are not instances of Query.
    valid_names = [
        field.alias for field in fields if not isinstance(field.field_info, Path | Header | Cookie)
    ]
    for name in request.query_params:
        if name not in valid_names:
            return describe_unknown_name("query parameter", name, valid_names)
    return None


async def _check_body(route: APIRoute, request: Request) -> str | None:
    """The model of a route that takes a body rejects unknown keys itself."""
    if request.method == "GET" or route.body_field or "requestBody" in (route.openapi_extra or {}):
        return None
    is_empty = b"".join((await request.body()).split(maxsplit=3)) in (b"", b"{}", b"null")
    return None if is_empty else "body: this route takes none"


async def _run_access_checks(dependant: Dependant, request: Request) -> None:
    if isinstance(dependant.call, HTTPBasic):
        await dependant.call(request)
    for dependency in dependant.dependencies:
        await _run_access_checks(dependency, request)
