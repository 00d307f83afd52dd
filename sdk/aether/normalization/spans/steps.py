"""Convert one span to one step. Unrecognized and invalid attributes are kept in `metadata`."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from aether.normalization.spans import claude_code, conventions
from aether.normalization.spans.attributes import (
    parse_dict_literal,
    parse_json_string,
    pop_attribute,
    pop_fields,
    pop_flattened_list,
)
from aether.normalization.spans.model_calls import pop_model_fields
from aether.normalization.spans.outcomes import get_status_fields
from aether.normalization.spans.span import Attributes, Span, StepFields
from aether.normalization.truncation import truncate_fields

REMOTE_PARENT = "otel.remote_parent"
_FIELD_BY_ATTRIBUTE = {name: field for field, names in conventions.STEP_FIELDS.items() for name in names}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CALL_WRAPPER_KEYS = frozenset({"args", "kwargs", "sanitize_inputs_outputs"})
"""OpenLLMetry's decorator and OpenInference's smolagents record the Python call."""
_EVENT_BODY = "gen_ai.event.content"
"""A span event has no body, so the Azure SDKs and Semantic Kernel write it to this attribute as JSON."""
_HANDOFF_SPAN_NAME = re.compile(r"handoff( to .*)?")

type _Truncator = Callable[[StepFields], StepFields]


def convert_span(span: Span, truncate_step: _Truncator = truncate_fields) -> StepFields:
    name = str(span["name"] or "span")
    attributes, events = _merge_details_events(span["attributes"], span["events"])
    if name.startswith(claude_code.SPAN_PREFIX):
        claude_code.translate_attributes(name, attributes)
    kind, tool = _get_step_kind(attributes), None
    if kind == "tool":
        kind, tool = _classify_tool_span(name, attributes)

    payloads = _pop_payload_fields(kind, attributes, events)
    step: StepFields = {
        "step_id": span["id"],
        "parent_step_id": span["parent"],
        "name": name,
        "kind": kind,
        "started_at": _format_timestamp(span["start"]),
        **get_status_fields(span, attributes, payloads["output_payload"] if tool else None),
        **pop_model_fields(attributes, kind, payloads["output_payload"]),
        **pop_fields(attributes, _FIELD_BY_ATTRIBUTE, str),
        "prompt_text": pop_attribute(attributes, conventions.PROMPT_TEXT, str),
        **payloads,
    }
    if span["end"] >= span["start"]:
        step["finished_at"] = _format_timestamp(span["end"])
    if tool:
        arguments = _unwrap_arguments(step.pop("input_payload"), tool)
        step["tool_name"] = tool
        step.setdefault("selected_action", tool)
        step["function_calls"] = [{"function_name": tool, "arguments": arguments}]

    otel_metadata = {"otel.events": events, "otel.links": span["links"], REMOTE_PARENT: span["remote_parent"]}
    step["metadata"] = attributes | {name: value for name, value in otel_metadata.items() if value}
    return truncate_step({field: value for field, value in step.items() if value is not None})


def read_event_payloads(events: list[dict[str, Any]], truncate_step: _Truncator) -> StepFields:
    """Return the input and output in a span's `events`, for events that arrive after the span."""
    payloads = _pop_payload_fields("llm", *_merge_details_events({}, events))
    return truncate_step({field: payload for field, payload in payloads.items() if payload is not None})


def _merge_details_events(
    attributes: Attributes, events: list[dict[str, Any]]
) -> tuple[Attributes, list[dict[str, Any]]]:
    """Return a copy of `attributes` with those of the details events, and the other events."""
    attributes, other_events = dict(attributes), []
    for event in events:
        if event["name"] == conventions.DETAILS_EVENT:
            attributes = event["attributes"] | attributes
        else:
            other_events.append(event)
    return attributes, other_events


def _classify_tool_span(name: str, attributes: Attributes) -> tuple[str, str | None]:
    """Return the kind and the tool name of a span that its instrumentation marks as a tool."""
    is_explicit = "aether.kind" in attributes
    tool = pop_attribute(attributes, conventions.TOOL_NAME, str)
    if not tool:
        if _HANDOFF_SPAN_NAME.fullmatch(name) and not is_explicit:  # OpenInference's OpenAI Agents
            return "handoff", None
        prefix = next((prefix for prefix in conventions.TOOL_SPAN_PREFIXES if name.startswith(prefix)), "")
        tool = name.removeprefix(prefix) or name
    if tool in conventions.NON_TOOL_KINDS and not is_explicit:
        return conventions.NON_TOOL_KINDS[tool], None
    return "tool", tool


def _format_timestamp(nanoseconds: int) -> str:
    return (_EPOCH + timedelta(microseconds=nanoseconds // 1000)).isoformat()


def _get_step_kind(attributes: Attributes) -> str:
    for name, kinds in conventions.STEP_KINDS.items():
        if name in attributes and (kind := kinds.get(str(attributes[name]).lower())):
            return kind
    if any(name in attributes for name in conventions.MODEL):
        return "llm"
    return "tool" if "gen_ai.tool.name" in attributes else "other"


def _pop_payload_fields(kind: str, attributes: Attributes, events: list[dict[str, Any]]) -> StepFields:
    def pop_payload(names: tuple[str, ...], prefixes: tuple[str, ...], event_names: tuple[str, ...]) -> Any:
        if (payload := pop_attribute(attributes, names, parse_json_string)) is not None:
            return payload
        messages = pop_flattened_list(attributes, prefixes)
        if not messages:
            messages = [_read_event_message(event, kind) for event in events if event["name"] in event_names]
            events[:] = [event for event in events if event["name"] not in event_names]
        if kind == "tool" and len(messages) == 1:
            return parse_json_string(messages[0].get("content", messages[0]))
        return messages or None

    argument_names, result_names = (
        (conventions.TOOL_ARGUMENTS, conventions.TOOL_RESULT) if kind == "tool" else ((), ())
    )
    return {
        "input_payload": pop_payload(
            argument_names + conventions.INPUT, conventions.INPUT_LISTS, conventions.INPUT_EVENTS
        ),
        "output_payload": pop_payload(
            result_names + conventions.OUTPUT, conventions.OUTPUT_LISTS, conventions.OUTPUT_EVENTS
        ),
    }


def _read_event_message(event: dict[str, Any], kind: str) -> Attributes:
    """Return the message in `event`. A `gen_ai.ROLE.message` event has its role only in its name."""
    message: Attributes = event["attributes"]
    if isinstance(body := parse_json_string(message.get(_EVENT_BODY)), dict):
        message = {name: value for name, value in message.items() if name != _EVENT_BODY} | body
    if kind != "tool" and event["name"].endswith(".message"):
        return {"role": event["name"].split(".")[1]} | message
    return message


def _unwrap_arguments(payload: Any, tool: str) -> dict[str, Any]:
    """Return a tool's arguments by name, without the wrapper that the instrumentation library added."""
    match payload:
        case None:
            return {}
        case {"args": list(positional), "kwargs": dict(named)} if payload.keys() <= _CALL_WRAPPER_KEYS:
            if (
                len(positional) == 1
                and isinstance(positional[0], dict)
                and "sanitize_inputs_outputs" in payload
            ):
                return positional[0] | named  # smolagents also accepts the arguments as one dict
            return ({"args": positional} if positional else {}) | named
        case {"type": "tool_call", "name": _, "args": dict(named)}:  # LangChain's ToolCall
            return named
        case {"method": "tools/call", "params": {"arguments": dict(named)}}:  # an MCP request
            return named
        case {"tool_name": name, "arguments": dict(named)} if name == tool:  # OpenLLMetry's MCP
            return named
        case {"kwargs": dict(named)} if len(payload) == 1:  # OpenInference's LlamaIndex
            return named
        case {"input_str": _, "inputs": dict(named)} | {"input_str": _, "kwargs": {"inputs": dict(named)}}:
            return named  # OpenLLMetry's LangChain
        case {"tool_string": _, "calling": str(call)}:  # OpenInference's CrewAI
            return parse_dict_literal(call.partition(" arguments=")[2]) or payload
        case dict():
            return payload
        case str():  # LangChain records `str(arguments)`
            return parse_dict_literal(payload) or {"input": payload}
    return {"input": payload}
