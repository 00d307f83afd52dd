"""The status and error of a span."""

import re
from typing import Any

from aether.normalization.spans import claude_code, conventions
from aether.normalization.spans.span import Attributes, Span, StepFields
from aether.normalization.status import get_exception_class_status
from aether.normalization.tool_results import get_returned_error

_LEADING_CLASS_NAME = re.compile(r"([\w.]{1,200})(?:[(:]|$)")


def get_status_fields(span: Span, attributes: Attributes, tool_result: Any) -> StepFields:
    """Return no fields for a span that succeeded. `tool_result` is None unless the span is a tool's."""
    description = span["error"]
    if description is None:
        description = _get_unraised_error(span["name"], attributes, tool_result)
    if description is None:
        return {}
    exceptions = [event["attributes"] for event in span["events"] if event["name"] == "exception"]
    exception = exceptions[-1] if exceptions else {}
    exception_type = str(exception.get("exception.type") or attributes.get("error.type") or "")
    exception_message = str(exception.get("exception.message") or "")
    # LangSmith records every error as an `Exception` whose message is the repr of the original.
    is_untyped = exception_type in ("", "Exception")
    for text in (exception_message, description) if is_untyped else (exception_type,):
        if (match := _LEADING_CLASS_NAME.match(text)) and (status := _get_control_flow_status(match[1])):
            return {"status": status}
    message = ": ".join(filter(None, (exception_type, exception_message)))
    return {"status": "failed", "error": description or message or None}


def _get_control_flow_status(class_name: str) -> str | None:
    span_status = conventions.CONTROL_FLOW_STATUSES.get(class_name.rpartition(".")[2])
    return span_status or get_exception_class_status(class_name)


def _get_unraised_error(span_name: str, attributes: Attributes, tool_result: Any) -> str | None:
    """Return the message, which may be empty, of an error that did not set the span's status."""
    if tool_result and (message := get_returned_error(_unwrap_tool_message(tool_result))):
        return message
    if attributes.get("error.type") or any(
        str(attributes[name]).lower() in ("true", "error")
        for name in conventions.ERROR_FLAGS
        if name in attributes
    ):
        return ""
    if span_name.startswith(claude_code.SPAN_PREFIX):
        return claude_code.get_reported_error(attributes)
    return None


def _unwrap_tool_message(result: Any) -> Any:
    match result:
        case {"output": output, "kwargs": _}:  # OpenLLMetry's LangChain
            return _unwrap_tool_message(output)
        case (
            {"type": "tool", "data": message}
            | {"lc": _, "kwargs": message}
            | {"output": {"tool_call_id": _} as message}
        ):
            return message
    return result
