"""Adds to each call the sources of its arguments, for the policy key `argument_sources`."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from aether.normalization.messages import Message
from aether.normalization.provenance.call_sources import CallSources, list_source_names, map_argument_values
from aether.normalization.provenance.source_index import SourceIndex
from aether.normalization.provenance.tokens import compact_number, list_spellings
from aether.normalization.provenance.tracing import MAX_VALUE_LENGTH, TranscriptIndex
from aether.wire.run import Run
from aether_ingest.extraction.tool_calls import Call

MAX_SESSION_INPUT_LENGTH = 16_000
UNREPORTED = "unreported"
"""Replaces the source names of a value for which a check sent none."""


class CallTracer(TranscriptIndex):
    """Sets `sources` on each of `calls` when the transcript reaches its step."""

    def __init__(self, run: Run, calls: list[Call]) -> None:
        super().__init__()
        self._run = run
        self.add_steps(run.steps)
        self._step_indexes = {step.step_id: index for index, step in enumerate(run.steps)}
        self._pending_calls = deque(call for call in calls if call.get("args"))

    def add_message(self, message: Message) -> None:
        if self._pending_calls and (index := self._step_indexes.get(message.step_id)) is not None:
            # A model step's own messages precede its calls, whereas a tool step's result follows its call.
            is_result = message.role == "tool" and self._run.steps[index].kind != "llm"
            self._trace_calls_before(index + is_result)
        super().add_message(message)

    def trace_remaining_calls(self, transcript: Sequence[Message]) -> None:
        while self._pending_calls and self.message_count < len(transcript):
            self.add_message(transcript[self.message_count])
        self._trace_calls_before(len(self._run.steps))

    def _trace_calls_before(self, step_index: int) -> None:
        pending_calls = self._pending_calls
        while pending_calls and self._step_indexes.get(pending_calls[0].get("step"), 0) < step_index:
            call = pending_calls.popleft()
            call["sources"] = _build_sources(
                self._get_arguments(call),
                lambda _path, _position, value: list_source_names(self, value),
                has_session=self._run.session_id is not None,
            )

    def _get_arguments(self, call: Call) -> Any:
        if "at" not in call:
            return call["args"]
        step_index, field_name, *rest = call["at"].split(",")
        value = getattr(self._run.steps[int(step_index)], field_name)
        return value[int(rest[0])].arguments if rest else value


def complete_reported_sources(
    arguments: dict[str, Any], reported: CallSources | None, has_session: bool
) -> CallSources:
    """Return an entry for every value of `arguments`, so that one that the check omits is a violation."""

    def get_reported_names(path: str, position: int, _value: str | float) -> list[str]:
        entries = (reported or {}).get(path, [])
        return entries[position] if position < len(entries) else [UNREPORTED]

    return _build_sources(arguments, get_reported_names, has_session)


def extract_session_input(transcript: Sequence[Message]) -> str:
    """Return the tokens of the run's own turns, in which later runs of its session look up their values."""
    index, texts = SourceIndex(), list[str]()
    start_index = _find_own_turn_index(transcript)
    for position, message in enumerate(transcript):
        if message.role == "tool":
            index.add_quotable_result(message.content)
        elif message.role == "user" and position >= start_index:
            texts.append(index.format_input_tokens(message.content))
    return "|".join(texts)[-MAX_SESSION_INPUT_LENGTH:]


def _find_own_turn_index(transcript: Sequence[Message]) -> int:
    """The first model call receives the history, and the run's own turn after the last answer in it."""
    first_step_id = next((message.step_id for message in transcript if message.role == "user"), None)
    if first_step_id is None:
        return 0
    turn_indexes = (
        index
        for index, (previous, message) in enumerate(pairwise(transcript), 1)
        if (previous.role, message.role, message.step_id) == ("assistant", "user", first_step_id)
    )
    return max(turn_indexes, default=0)


def _build_sources(
    arguments: dict[str, Any], get_names: Callable[[str, int, str | float], list[str]], has_session: bool
) -> CallSources:
    """In a session, a value that is not from this run's input gets `=SPELLING` for each of its spellings.

    A path whose values all have the same entry keeps one.
    """

    def build_entry(path: str, position: int, value: str | float) -> list[str]:
        names = get_names(path, position, value)
        if not has_session or "input" in names or UNREPORTED in names or isinstance(value, bool):
            return names
        spellings = list_spellings(value) if len(str(value)) <= MAX_VALUE_LENGTH else []
        number = compact_number(spellings[0]) if spellings else None
        return names + [f"={text}" for text in dict.fromkeys([*spellings, number]) if text]

    return {
        path: entries[:1] if entries.count(entries[0]) == len(entries) else entries
        for path, entries in map_argument_values(arguments, build_entry).items()
    }
