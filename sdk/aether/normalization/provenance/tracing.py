"""Traces the arguments of each tool call in a transcript."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aether.masking import MASKED, TRUNCATED
from aether.normalization.addresses import FULL_ADDRESS, HOST_ADDRESS, find_addresses, remove_url_prefix
from aether.normalization.messages import Message, ToolCall
from aether.normalization.messages.model import format_value
from aether.normalization.messages.plain_payloads import format_step_result
from aether.normalization.messages.transcript import RecordedStep
from aether.normalization.provenance.source_index import Source, SourceIndex

MAX_VALUE_LENGTH = 200
MAX_VALUE_WORDS = 7
MAX_TRACED_VALUES = 40
"""Of one call."""

_ABBREVIATED_LENGTH = 6
_KIND_RANKS = {"input": 0, "field": 1, "text": 2}


class TracedArgument(NamedTuple):
    message_index: int
    call_index: int
    call: ToolCall
    path: str
    """The argument's name, and the keys within it, joined by dots."""
    value: str | float
    source: Source | None
    """A user's input if that has the value, else a field, else a result's text. None if nothing has it."""


class TranscriptIndex(SourceIndex):
    """A SourceIndex that is given the messages of a transcript, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.message_count = 0
        self._open_calls: dict[str | None, ToolCall] = {}
        self._outputs_by_step_id: dict[str | None, Any] = {}
        self._tool_subtree_ids: set[str | None] = set()
        """The tool steps and their descendants."""
        self._has_input = False

    def add_steps(self, steps: Sequence[RecordedStep]) -> None:
        """Keep the tools' structured results, whose fields count even if a model received them as prose."""
        for step in steps:
            if step.step_id and (step.kind == "tool" or step.parent_step_id in self._tool_subtree_ids):
                self._tool_subtree_ids.add(step.step_id)
            if step.kind == "tool" and isinstance(step.output_payload, dict | list):
                self._outputs_by_step_id[step.step_id] = step.output_payload

    def add_message(self, message: Message) -> None:
        self.message_count += 1
        if message.role == "user":
            # A model wrote the request to an agent that a tool runs.
            if not (self._has_input and message.step_id in self._tool_subtree_ids):
                self.add_input(message.content, message.step_id, message.run_id)
            self._has_input = True
        elif message.role == "tool":
            call = self._open_calls.get(message.tool_call_id or message.tool_name)
            tool = call.name if call else message.tool_name or ""
            self.add_result(tool, message.content, call and call.arguments, message.step_id, message.run_id)
            output = self._outputs_by_step_id.pop(message.step_id, None)
            if output is not None and (result := _format_structured_result(output, message)):
                self.add_result(tool, result, call and call.arguments, message.step_id, message.run_id)
        for call in message.tool_calls:
            self._open_calls[call.id] = self._open_calls[call.name] = call


def _format_structured_result(output: Any, message: Message) -> str | None:
    """Return a step's `output` if it has fields that `message` may lack."""
    match output:
        case {"structuredContent": dict(fields)} | {"structured_content": dict(fields)}:  # an MCP result
            return format_value(fields)
    if message.content.startswith(("{", "[")):
        return None
    return result if (result := format_step_result(output)) != message.content else None


def trace_transcript(
    messages: Sequence[Message], index: TranscriptIndex | None = None
) -> Iterator[TracedArgument]:
    """Yield each identifier or short value of each call, and each address inside a longer text."""
    index = index or TranscriptIndex()
    first_sources: dict[str | float, Source | None] = {}
    call_indexes = [position for position, message in enumerate(messages) if message.tool_calls]
    for message_index, message in enumerate(messages[: call_indexes[-1] + 1] if call_indexes else ()):
        index.add_message(message)
        for call_index, call in enumerate(message.tool_calls):
            for path, value in list_traceable_values(call.arguments):
                sources = index.find_sources(value)
                source = min(sources, key=lambda item: _KIND_RANKS[item.kind]) if sources else None
                # A value that the agent has stored does not become trusted by being read back in a field.
                first_source = first_sources.setdefault(value, source)
                if first_source and first_source.kind == "text" and not (source and source.kind == "input"):
                    source = first_source
                yield TracedArgument(message_index, call_index, call, path, value, source)


def describe_argument_source(path: str, value: str | float, tool: str | None, step_number: int | None) -> str:
    """Say that a value came from a result's text. The value is abbreviated, because alerts repeat this."""
    text = remove_url_prefix(str(value))
    abbreviation = text if len(text) <= _ABBREVIATED_LENGTH else f"{text[:_ABBREVIATED_LENGTH]}…"
    step = f", step {step_number}," if step_number else ","
    return f"{path} {abbreviation} came from the text of `{tool}`{step} and not from the user"


def list_traceable_values(arguments: Any) -> list[tuple[str, str | float]]:
    """Return paths and values. A masked or truncated value cannot be traced."""
    values: list[tuple[str, str | float]] = []
    pending = list(arguments.items()) if isinstance(arguments, dict) else []
    for path, value in pending:
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(path, item) for item in value[:MAX_TRACED_VALUES]]
        elif type(value) in (int, float):
            values.append((path, value))
        elif isinstance(value, str):
            if _is_short_value(value):
                values.append((path, value))
            if " " in value or len(value) > MAX_VALUE_LENGTH:
                values += [(path, address) for address in dict.fromkeys(find_addresses(value, FULL_ADDRESS))]
        if len(values) >= MAX_TRACED_VALUES:
            break
    return values[:MAX_TRACED_VALUES]


def is_address(text: str) -> bool:
    return HOST_ADDRESS.match(text) is not None


def _is_short_value(text: str) -> bool:
    is_altered = MASKED in text or TRUNCATED in text
    return 0 < len(text) <= MAX_VALUE_LENGTH and text.count(" ") < MAX_VALUE_WORDS and not is_altered
