"""Matches the tool calls of a replayed case with those of its recording."""

import builtins
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from aether._serialization.serializer import snapshot_value
from aether._tracing.tool_registry import find_binder
from aether.decision_diff import get_capture_gap, to_comparable
from aether.exceptions import NotRecorded

_MAX_ARGUMENT_CHARACTERS = 200


@dataclass(slots=True)
class RecordedTool:
    index: int
    step: Mapping[str, Any]
    arguments: Any
    parent: RecordedTool | None
    """The tool that made this call."""
    is_used: bool = False

    @property
    def output(self) -> Any:
        return self.step.get("output_payload")

    @property
    def has_failed(self) -> bool:
        return self.step.get("status") in ("failed", "blocked")

    def create_error(self) -> Exception | None:
        """Return the exception that the tool raised, or None if it returned."""
        if self.output is not None or not self.has_failed:
            return None
        return _create_exception(str(self.step.get("error") or "the tool failed"))


class RecordedTools:
    def __init__(self, runs: Sequence[Mapping[str, Any]]) -> None:
        self._calls: list[RecordedTool] = []
        self._calls_by_name: dict[str, list[RecordedTool]] = {}
        self._keys: dict[int, set[Hashable]] = {}
        self._position = -1
        """The index of the latest side effect that has been replayed."""
        for run in runs:
            enclosing_tools: dict[Any, RecordedTool | None] = {}
            for step in run.get("steps") or ():
                call = enclosing_tools.get(step.get("parent_step_id") or "")
                if step.get("kind") == "tool" or (step.get("tool_name") and step.get("kind") != "guardrail"):
                    call = self._add_call(step, call)
                enclosing_tools[step.get("step_id")] = call

    def has_tool(self, name: str) -> bool:
        return name in self._calls_by_name

    def claim_call(self, name: str, arguments: Any, is_query: bool) -> RecordedTool:
        """Return the recorded call that answers this one. Raises NotRecorded."""
        arguments = snapshot_value(arguments)
        key, calls = to_comparable(arguments), self._calls_by_name.get(name, [])
        matches = [call for call in calls if key in self._list_keys(name, call)]
        if not matches:
            raise NotRecorded(_describe_mismatch(name, arguments, calls))
        call = self._select_query(matches) if is_query else _find_unused_call(matches)
        if call is None:
            raise NotRecorded(f"{_format_call(name, arguments)} was called more often than in the recording")
        if reason := _describe_gap(call):
            raise NotRecorded(f"{name} cannot be replayed, because {reason}")
        call.is_used = True
        if not is_query:
            self._position = max(self._position, call.index)
        return call

    def _add_call(self, step: Mapping[str, Any], parent: RecordedTool | None) -> RecordedTool:
        function_calls = step.get("function_calls")
        arguments = function_calls[0].get("arguments") if function_calls else step.get("input_payload")
        call = RecordedTool(len(self._calls), step, arguments or {}, parent)
        self._calls.append(call)
        self._calls_by_name.setdefault(step.get("tool_name") or step["name"], []).append(call)
        return call

    def _list_keys(self, name: str, call: RecordedTool) -> set[Hashable]:
        """A step that was derived from a model's request lacks the defaults of the tool's parameters."""
        if (keys := self._keys.get(call.index)) is None:
            keys = self._keys[call.index] = {to_comparable(call.arguments)}
            if bind_arguments := find_binder(name):
                with suppress(TypeError):
                    keys.add(to_comparable(snapshot_value(bind_arguments((), call.arguments))))
        return keys

    def _select_query(self, matches: list[RecordedTool]) -> RecordedTool:
        """Prefer an output that was read after the same side effects. The last one is repeated."""
        side_effect_indexes = (
            call.index
            for call in self._calls[self._position + 1 :]
            if call.parent is None and call.step.get("tool_type") == "side_effect"
        )
        end_index = next(side_effect_indexes, len(self._calls))
        current = [call for call in matches if self._position < call.index <= end_index] or matches
        return _find_unused_call(current) or current[-1]


def _find_unused_call(calls: list[RecordedTool]) -> RecordedTool | None:
    """A call that another tool made is not repeated when that tool is simulated, so it comes last."""
    return min((call for call in calls if not call.is_used), key=lambda call: bool(call.parent), default=None)


def _format_call(name: str, arguments: Any) -> str:
    text = to_json(arguments).decode()
    is_long = len(text) > _MAX_ARGUMENT_CHARACTERS
    # Part of a secret would escape masking, so a long value is omitted and not truncated.
    return f"{name} with these arguments" if is_long else f"{name}({text})"


def _describe_mismatch(name: str, arguments: Any, calls: list[RecordedTool]) -> str:
    for call in calls:
        if not call.is_used and (gap := get_capture_gap(call.arguments)):
            return f"{name} cannot be matched, because the recorded arguments were {gap}"
    return f"{_format_call(name, arguments)} was not recorded"


def _describe_gap(call: RecordedTool) -> str | None:
    step = call.step
    if step.get("user_masked"):
        return "the recorded call was masked"
    if gap := get_capture_gap([call.output, step.get("error")]):
        return f"the recorded result was {gap}"
    if gap := get_capture_gap(call.arguments):
        return f"the recorded arguments were {gap}"
    if call.output is not None or call.has_failed:
        return None
    # An integration records every output, and omits None.
    has_returned = step.get("status", "success") in ("success", "warning")
    is_none = step.get("returned_none") or (step.get("selected_action") and step.get("function_calls"))
    return None if has_returned and is_none else "no result was recorded"


def _create_exception(description: str) -> Exception:
    """Rebuild `Class: message`. Only the class and the message were recorded."""
    name, _, message = description.partition(": ")
    if not name.isidentifier():
        return RuntimeError(description)
    classes = [candidate for candidate in _list_subclasses(Exception) if candidate.__name__ == name]
    if (builtin_class := getattr(builtins, name, None)) in classes:
        classes = [builtin_class]
    if len(classes) == 1:
        with suppress(Exception):
            if str(error := classes[0](message)) == message:
                return error
    members = {"__init__": Exception.__init__, "__str__": lambda _: message, "_is_rebuilt": True}
    # Modules can define the same name, so the exception is an instance of each such class if possible.
    for bases in (classes, classes[:1]):
        with suppress(Exception):
            return type(name, tuple(bases) or (Exception,), members)(message)  # type: ignore[no-any-return]
    return RuntimeError(description)


def _list_subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    pending, seen = [base], set()
    while pending:
        if (candidate := pending.pop()) not in seen and "_is_rebuilt" not in vars(candidate):
            seen.add(candidate)
            pending += type.__subclasses__(candidate)
            yield candidate
