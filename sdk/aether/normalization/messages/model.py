"""The canonical form of a message."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import to_json

type Role = Literal["system", "user", "assistant", "tool"]


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: Any = None
    id: str | None = None
    step_id: str | None = None


@dataclass(slots=True)
class Message:
    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    tool_name: str | None = None
    is_error: bool = False
    reasoning: str | None = None
    step_id: str | None = None
    run_id: str | None = None


def format_value(value: Any) -> str:
    """Return a string unchanged, None as an empty string, and any other value as JSON text."""
    if isinstance(value, str):
        return value
    return "" if value is None else to_json(value, fallback=str).decode()
