"""The base class and field types of response models, and the bodies that every route shares."""

from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    PlainSerializer,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue

RETAIN_SOURCE = object()
"""The validation context with which a ResponseModel keeps its input, for `to_json_object`."""


def format_timestamp(timestamp: datetime) -> str:
    """ISO 8601 as Postgres writes it: a numeric offset, and no trailing zeros in the fraction."""
    fraction = f".{timestamp.microsecond:06d}".rstrip("0").rstrip(".")
    text = timestamp.isoformat(timespec="seconds")
    return f"{text[:19]}{fraction}{text[19:]}"


Timestamp = Annotated[
    datetime,
    PlainSerializer(format_timestamp, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
Number = Annotated[int | float, WithJsonSchema({"type": "number"})]
"""A JSON number that keeps its representation: `float` would serialize 5 as 5.0."""


@dataclass(frozen=True)
class DocumentedAs:
    """Annotates unvalidated JSON with the type whose schema OpenAPI shows for it."""

    documented_type: Any

    def __get_pydantic_json_schema__(self, _: object, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        adapter = TypeAdapter(self.documented_type)
        adapter.rebuild()
        return handler(adapter.core_schema)


class ResponseModel(BaseModel):
    """A response body. Fields that a newer server adds stay readable as attributes."""

    # A slot, because a private attribute would affect equality and slow every instantiation.
    __slots__ = ("_source",)
    model_config = ConfigDict(extra="allow", defer_build=True)

    @model_validator(mode="wrap")
    @classmethod
    def _retain_source(
        cls, source: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        model = validate(source)
        if info.context is RETAIN_SOURCE and isinstance(source, dict):
            object.__setattr__(model, "_source", source)
        return model

    def to_json_object(self) -> dict[str, Any]:
        """The JSON object that the server sent, with its key order and without defaults for absent keys."""
        source: dict[str, Any] | None = getattr(self, "_source", None)
        return self.model_dump(mode="json", exclude_unset=True) if source is None else deepcopy(source)


class Page[Item](ResponseModel):
    """One page of a list, newest first. Pass `next` as `cursor` to get the following page."""

    items: list[Item]
    next: str | None = None


class CountedPage[Item](Page[Item]):
    """A page of a list whose length is known."""

    total: int = Field(description="The number of items on all pages.")


class ErrorResponse(ResponseModel):
    detail: str = Field(description="The field and the cause, in English.")
    code: str = Field(description="Machine-readable, such as `not_found`.")


class EmptyResponse(ResponseModel):
    """An empty JSON object."""


class DataEnvelope[Data](ResponseModel):
    data: Data
