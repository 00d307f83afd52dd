"""Determines whether this process is contained, which means that a replay started it.

A contained process sends no record or check, and executes no tool. `_replay` sets this state in the child
process that it forks; the layers below it only read it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

from aether._runtime import runtime
from aether.exceptions import ReplayError


class CaseGuard(Protocol):
    """The methods of `_replay.case_playback.CasePlayback` that the guardrails and integrations call."""

    def require_contained(self, tool_names: Iterable[str], is_forced: bool = False) -> None: ...

    def stop_case(self, reason: str) -> NoReturn: ...


def is_contained() -> bool:
    return runtime.replay.is_contained


def get_case_playback() -> CaseGuard | None:
    """Return None unless this process executes an experiment's case."""
    return runtime.replay.worker and runtime.replay.active_playback  # type: ignore[no-any-return]


def simulate_tool_call(function: Callable[..., Any], name: str, tool_type: str, arguments: Any) -> Any:
    """Return the value that replaces a tool's result in a contained process."""
    if (playback := runtime.replay.active_playback) is None:
        raise ReplayError(f"{name} did not run: a replay started this process")
    return playback.simulate_call(function, name, tool_type, arguments)
