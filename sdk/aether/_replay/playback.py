"""Simulates a handler's tool calls from a recording."""

import threading
from annotationlib import Format
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn, Self, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic_core import to_json

from aether._serialization.serializer import snapshot_value
from aether.decision_diff import are_equal, replay_call, to_comparable
from aether.exceptions import NotRecorded
from aether.masking import UNCAPTURED
from aether.wire.decision import RecordedCall, ToolReplay


class SimulatedResult:
    """A side effect's result in a replay. Access and indexing work; an operation on its value raises."""

    def __init__(self, tool_name: str, playback: Playback) -> None:
        self.__tool_name, self.__playback = tool_name, playback

    def __repr__(self) -> str:
        return f"{UNCAPTURED} SIMULATED {self.__tool_name}"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def _return_self(self, *_: object, **__: object) -> Self:
        return self

    def _raise_unknown(self, *_: object) -> NoReturn:
        self.__playback.raise_not_recorded(f"{self.__tool_name} was simulated, so its result is unknown")

    __getitem__ = __call__ = _return_self
    __bool__ = __iter__ = __len__ = __int__ = __float__ = _raise_unknown
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_unknown
    __add__ = __radd__ = __sub__ = __rsub__ = _raise_unknown
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _raise_unknown


class Playback:
    def __init__(self, recording: list[RecordedCall]) -> None:
        self.calls: list[ToolReplay] = []
        self.has_missing_value = False
        """Whether NotRecorded was raised. Agent frameworks catch a tool's exception and continue."""
        self._queries: dict[tuple[str, Hashable], deque[RecordedCall]] = {}
        """The recorded queries by name and inputs."""
        self._lock = threading.Lock()
        for call in recording:
            if call.is_query:
                matches = self._queries.setdefault((call.name, to_comparable(call.inputs or {})), deque())
                if matches and matches[-1].earlier:
                    matches.pop()
                if not (matches and call.earlier):
                    matches.append(call)

    def raise_not_recorded(self, reason: str) -> NoReturn:
        self.has_missing_value = True
        raise NotRecorded(reason)

    def simulate_call(self, function: Callable[..., Any], name: str, tool_type: str, arguments: Any) -> Any:
        inputs = snapshot_value(arguments)
        if tool_type != "query":
            self.calls.append(replay_call(RecordedCall(name=name, inputs=inputs)))
            return SimulatedResult(name, self)
        call = self._replay_query(name, inputs)
        self.calls.append(call)
        if call.status == "UNKNOWN":
            self.raise_not_recorded(f"{name}: {call.reason}")
        return deserialize_output(function, call.outputs)

    def _replay_query(self, name: str, inputs: Any) -> ToolReplay:
        """Return the recorded outputs of a repeated query in order, and then repeat the last one.

        The order starts at this decision's own calls. If it has none, the latest earlier output is used.
        """
        with self._lock:
            if matches := self._queries.get((name, to_comparable(inputs))):
                return replay_call(matches.popleft() if len(matches) > 1 else matches[0])
        reason = "no call with these inputs was recorded"
        return ToolReplay(name=name, type="query", status="UNKNOWN", inputs=inputs, reason=reason)


def deserialize_output(function: Any, outputs: Any) -> Any:
    """Return a copy of the recorded JSON, as the annotated return type of `function` if that is lossless."""
    with suppress(KeyError, NameError, TypeError, ValueError, PydanticUserError):
        # A parameter's annotation may name a type that only a type checker imports.
        adapter = TypeAdapter(get_type_hints(function, format=Format.FORWARDREF)["return"])
        value = adapter.validate_json(to_json(outputs), by_alias=False, by_name=True)
        if _is_lossless(value, outputs):
            return value
    return snapshot_value(outputs)


def _is_lossless(value: Any, recorded: Any) -> bool:
    """False if deserialization coerced a value, or gave a default to a field that was not recorded."""
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict) and isinstance(recorded, dict):
        items = dict(zip(snapshot_value(dict.fromkeys(value)), value.values(), strict=True))
        return items.keys() == recorded.keys() and all(
            _is_lossless(items[key], recorded[key]) for key in items
        )
    if isinstance(value, (list, tuple)) and isinstance(recorded, list):
        return len(value) == len(recorded) and all(map(_is_lossless, value, recorded, strict=True))
    if isinstance(value, (set, frozenset)):
        return set(map(to_json, snapshot_value(value))) == set(map(to_json, recorded))
    return are_equal(snapshot_value(value), recorded)
