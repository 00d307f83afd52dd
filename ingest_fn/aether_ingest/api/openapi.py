"""The OpenAPI document: FastAPI's, plus error responses and the bodies that routes parse themselves."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from aether.wire.response import ErrorResponse
from aether.wire.run import DropReport, OpenRun, Run, Score

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
# Their tenant_id is assigned before validation, so a request can omit it.
_MODELS_WITH_DEFAULT_TENANT = (Run, Score, OpenRun, DropReport)
_registered_models: set[type[BaseModel]] = set()


def register_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Add `model` to the document's components, and return a reference to it."""
    _registered_models.add(model)
    return {"$ref": _REFERENCE_TEMPLATE.format(model=model.__name__)}


def describe_json_body(schema: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` of a route that parses its own JSON body."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def build_openapi_document(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    error_response = {
        "description": "Error",
        "content": {"application/json": {"schema": register_schema(ErrorResponse)}},
    }
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own format, which the app replaces
            operation["responses"] |= {"4XX": error_response, "5XX": error_response}
    _, registered = models_json_schema(
        [(model, "validation") for model in _registered_models], ref_template=_REFERENCE_TEMPLATE
    )
    schemas = document["components"]["schemas"]
    schemas |= registered["$defs"] | schemas
    for model in _MODELS_WITH_DEFAULT_TENANT:
        schema = schemas[model.__name__]
        schema["required"] = [name for name in schema["required"] if name != "tenant_id"]
        schema["properties"]["tenant_id"]["description"] = "Defaults to the key's. Present in every response."
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    return document
