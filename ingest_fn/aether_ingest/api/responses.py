"""Typed JSON responses, and the router that documents them in OpenAPI."""

from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any, get_args, get_origin, get_type_hints

from fastapi import APIRouter, Response
from fastapi.routing import APIRoute
from pydantic_core import to_json

from aether_ingest.api.admission import wrap_with_admission
from aether_ingest.database import Database, Operation


class JsonResponse[Model](Response):
    """JSON in the shape of `Model`, sent without validation.

    Validation would copy a large body, change how numbers and timestamps are written, and turn a stored
    record that no longer validates into a server error. Tests validate responses against their models.
    """

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return to_json(content, inf_nan_mode="null")


def respond_with[Arguments, Result](
    db: Database, operation: Operation[Arguments, Result], arguments: Arguments
) -> JsonResponse[Result]:
    """Execute `operation` and send its result as the response."""
    return JsonResponse(db.execute_unvalidated(operation, arguments))


class TypedRoute(APIRoute):
    """Takes the response model from a handler's return annotation `JsonResponse[Model]`.

    A synchronous handler runs under admission control. An asynchronous one calls `admit_request` itself.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        return_type = get_type_hints(endpoint, include_extras=True).get("return")
        if get_origin(return_type) is JsonResponse:
            (options["response_model"],) = get_args(return_type)
        if not iscoroutinefunction(endpoint):
            endpoint = wrap_with_admission(endpoint)
        super().__init__(path, endpoint, **options)


def create_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=TypedRoute)
