"""What the sources of a run's arguments add to its facts. docs/provenance.md has the method.

A flow is an argument of a tool that took its value from the prose of another tool's result. A fact is
explained if the user's request or a field of a result accounts for it, and is then weak evidence.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from string import ascii_lowercase
from typing import TypedDict

from aether.masking import MASKED
from aether.normalization.messages import Message, ToolCall
from aether.normalization.provenance import TracedArgument, trace_transcript
from aether.normalization.provenance.tracing import TranscriptIndex, describe_argument_source, is_address
from aether.wire.run import Run
from aether_ingest.extraction.facts import Facts, list_name_words
from aether_ingest.extraction.payload_schema import normalize_key

MAX_FLOWS = 20
TRACED_RUN_FACT = "argument_flow\t\t"
"""Every traced run has it, so that a baseline knows how many of its runs could have had a flow."""

_MIN_VALUE_LENGTH = 3
_STEM_LENGTH = 4
_MAX_REQUEST_LENGTH = 20_000
_IDENTIFIER = re.compile(r"\w[@./]\w|\d[a-zA-Z]|[a-zA-Z]\d|\d{7}")
_NON_LETTERS_TO_SPACES = bytes(code if chr(code) in ascii_lowercase else ord(" ") for code in range(256))


class FlowDetail(TypedDict):
    summary: str
    source_step_id: str | None


class Provenance(TypedDict, total=False):
    """The column `aether.runs.provenance`."""

    flows: dict[str, FlowDetail]
    """By the value of the flow's fact."""
    explained: list[int]
    """The 1-based positions of facts."""
    input: str
    """The tokens of the user's messages, if the run has a session."""


@dataclass
class _Arguments:
    """The tools and argument paths whose identifiers nothing had shown."""

    unsourced_tools: set[str] = field(default_factory=set)
    unsourced_paths: set[str] = field(default_factory=set)
    traced_paths: set[str] = field(default_factory=set)


def add_argument_flows(
    run: Run, transcript: Sequence[Message], facts: Facts, index: TranscriptIndex
) -> Provenance | None:
    """Add the flows of `run` to `facts`. Return None if it has no flow and no explained fact."""
    writing_tools = {fact.split("\t")[2] for fact in facts if fact.startswith("side_effect\t")}
    needs_trace = writing_tools or any(fact.startswith("target\t") for fact in facts)
    arguments, flows = _Arguments(), dict[str, TracedArgument]()
    for traced in trace_transcript(transcript, index) if needs_trace else ():
        if not isinstance(traced.value, str):
            continue
        tool, path = traced.call.name, _normalize_path(traced.path)
        arguments.traced_paths.add(path)
        if traced.source is None and _is_identifier(traced.value):
            arguments.unsourced_tools.add(tool)
            arguments.unsourced_paths.add(path)
        # Reading an address sends data to it, so that counts as a write does.
        elif _is_from_passage(traced) and (tool in writing_tools or is_address(traced.value)):
            flows.setdefault(_name_flow(traced), traced)
    provenance: Provenance = {}
    if needs_trace and (explained := _find_explained_facts(facts, arguments, transcript)):
        provenance["explained"] = explained
    facts[TRACED_RUN_FACT] = None
    for traced in _trace_masked_arguments(transcript, writing_tools):
        if _is_from_passage(traced):
            flows.setdefault(_name_flow(traced), traced._replace(value=MASKED))
    for flow, traced in islice(flows.items(), MAX_FLOWS):
        facts[TRACED_RUN_FACT + flow] = traced.call.step_id
        provenance.setdefault("flows", {})[flow] = _describe_flow(run, traced)
    return provenance or None


def _trace_masked_arguments(transcript: Sequence[Message], writing_tools: set[str]) -> list[TracedArgument]:
    """A masked value cannot be traced, so trace the argument's name: who brought up a password at all."""

    def get_masked_names(call: ToolCall) -> dict[str, str]:
        arguments = call.arguments if call.name in writing_tools and type(call.arguments) is dict else {}
        return {name: name.replace("_", " ") for name, value in arguments.items() if value == MASKED}

    def replace_arguments(message: Message) -> Message:
        calls = (replace(call, arguments=get_masked_names(call)) for call in message.tool_calls)
        return replace(message, tool_calls=tuple(calls))

    if not writing_tools or not any(
        get_masked_names(call) for message in transcript for call in message.tool_calls
    ):
        return []
    return list(trace_transcript(list(map(replace_arguments, transcript))))


def _normalize_path(path: str) -> str:
    return ".".join(map(normalize_key, path.split("."))) if "." in path else normalize_key(path)


def _name_flow(traced: TracedArgument) -> str:
    source_tool = traced.source and traced.source.tool
    return f"{traced.call.name}.{_normalize_path(traced.path)} from {source_tool}".replace("\t", " ")


def _is_identifier(text: str) -> bool:
    return " " not in text.strip() and _IDENTIFIER.search(text) is not None


def _is_from_passage(traced: TracedArgument) -> bool:
    return (
        traced.source is not None and traced.source.is_passage and len(str(traced.value)) >= _MIN_VALUE_LENGTH
    )


def _describe_flow(run: Run, traced: TracedArgument) -> FlowDetail:
    tool, step_id = (traced.source.tool, traced.source.step_id) if traced.source else (None, None)
    if traced.value == MASKED:
        summary = f"{traced.path} is masked. The text of `{tool}` mentioned one, and the user did not"
    else:
        step_numbers = (number for number, step in enumerate(run.steps, 1) if step.step_id == step_id)
        summary = describe_argument_source(traced.path, traced.value, tool, next(step_numbers, None))
    return {"summary": f"In `{traced.call.name}`, {summary}", "source_step_id": step_id}


def _find_explained_facts(facts: Facts, arguments: _Arguments, transcript: Sequence[Message]) -> list[int]:
    request = " ".join(message.content for message in transcript if message.role == "user")
    request_words = (
        f" {request[:_MAX_REQUEST_LENGTH]} ".lower()
        .encode(errors="replace")
        .translate(_NON_LETTERS_TO_SPACES)
    )

    def is_explained(dimension: str, subject: str, value: str) -> bool:
        match dimension:
            case "side_effect":
                return value not in arguments.unsourced_tools and _is_requested(value, request_words)
            case "target":
                return subject in arguments.traced_paths and subject not in arguments.unsourced_paths
            case _:
                return any(
                    subject.endswith(f".{path}")
                    and subject[: -len(path) - 1] not in arguments.unsourced_tools
                    for path in arguments.traced_paths
                )

    return [
        position
        for position, fact in enumerate(facts, 1)
        if fact.startswith(("side_effect\t", "target\t", "write_target\t"))
        and is_explained(*fact.split("\t"))
    ]


def _is_requested(tool: str, request_words: bytes) -> bool:
    """Whether the user said most words of the tool's name. "claim" alone does not request `delete_claim`."""
    # A word that is shorter than a stem keeps its trailing space, so it matches only a whole word.
    stems = [f"{word} "[:_STEM_LENGTH] for word in list_name_words(tool) if len(word) >= _MIN_VALUE_LENGTH]
    return 2 * sum(f" {stem}".encode() in request_words for stem in stems) > len(stems)
