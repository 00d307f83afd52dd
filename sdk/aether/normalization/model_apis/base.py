"""The types that every model API is read into, and the interface of its module."""

import json
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json

from aether.normalization.tool_results import get_returned_error

type JsonObject = dict[str, Any]


class ToolCall(NamedTuple):
    call_id: str
    name: str
    arguments: JsonObject


class ToolResult(NamedTuple):
    call_id: str
    output: Any
    error: str | None


class ModelResponse(NamedTuple):
    step_fields: JsonObject
    """The model, output, usage and finish reason. A value is None if the response does not have it."""
    tool_calls: Sequence[ToolCall] = ()
    """The calls that the application is to execute."""
    hosted_calls: Sequence[tuple[ToolCall, ToolResult]] = ()
    """The calls that the provider has already executed."""
    error: str | None = None
    alternative_calls: Sequence[ToolCall] = ()
    """Calls that repeat one of `tool_calls` in another choice. The application executes one choice."""
    pending_id: str | None = None
    """The id of a background response that has not finished."""


class EventKind(Enum):
    METADATA = auto()
    CONTENT = auto()
    TOOL_CALL = auto()
    """Starts or continues a call that the application is to execute."""
    FINISH_REASON = auto()
    """Ends a choice, before the event that has the usage."""
    END = auto()
    ERROR = auto()


class StreamAccumulator(Protocol):
    def add_event(self, event: JsonObject) -> EventKind: ...

    def build_body(self) -> JsonObject:
        """Return the events so far in the form of a response that was not streamed."""


class ModelApi(Protocol):
    """A module of this package."""

    STEP_NAME: str

    def read_response(self, body: JsonObject) -> ModelResponse: ...

    def read_tool_results(self, request: JsonObject) -> Iterable[ToolResult]:
        """Return the tool results in the request's history, newest first. They are read on demand."""

    def create_accumulator(self) -> StreamAccumulator: ...


def parse_json(text: str | bytes) -> Any:
    """Parse all that the client libraries can, including lone surrogates. Raises ValueError."""
    try:
        return from_json(text)
    except ValueError, TypeError:
        return json.loads(text)


def parse_arguments(arguments: Any) -> JsonObject:
    """Return a call's arguments as an object. Any other value, or invalid JSON, is put under `input`."""
    if arguments is None or arguments == "":
        return {}
    try:
        parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError, RecursionError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": arguments}


def list_objects(items: Any) -> list[JsonObject]:
    """Return the objects in `items`. Compatible servers send null or other types in place of lists."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def create_tool_result(call_id: Any, output: Any, is_flagged: bool = False) -> ToolResult:
    """A result is a failure if it is flagged as one, or if its text begins with `Error`."""
    text = (
        output
        if isinstance(output, str)
        else "\n".join(str(block["text"]) for block in list_objects(output) if "text" in block)
    )
    if is_flagged or text.lstrip().startswith("Error"):
        return ToolResult(str(call_id or ""), output, text.strip() or "the tool returned an error result")
    return ToolResult(str(call_id or ""), output, get_returned_error(text or output))


def read_error(body: JsonObject) -> str | None:
    """Return the message of an error that was sent with HTTP status 200."""
    error = body.get("error")
    if isinstance(error, dict):
        parts = (error.get("type") or error.get("code"), error.get("message"))
        return ": ".join(str(part) for part in parts if part) or None
    return str(error) if error else None


def get_forced_tool_name(request: JsonObject) -> str | None:
    """Return the name of the request's only tool if it is forced by name, which imposes a schema."""
    choice = request.get("tool_choice") or request.get("function_call")
    match choice:
        case {"name": str(name)} | {"function": {"name": str(name)}}:
            return name if len(list_objects(request.get("tools") or request.get("functions"))) == 1 else None
    return None
