"""Converts LangChain messages and LangGraph values to step fields."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langgraph.types import Command, Send

from aether._integrations.langchain.messages import convert_message
from aether.masking import TRUNCATED


def to_payload(value: Any, latest_only: bool = False, depth: int = 4) -> Any:
    """Convert messages to role, content and tool calls. `latest_only` omits a history's earlier messages."""
    if isinstance(value, BaseMessage):
        return convert_message(value)
    if not depth:
        return value
    if isinstance(value, Command):
        value = {name: part for name in ("update", "resume", "goto") if (part := getattr(value, name))}
    if isinstance(value, dict):
        return {key: to_payload(item, latest_only, depth - 1) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[-1], BaseMessage | Command):
        if latest_only and len(value) > 1:
            return [f"{TRUNCATED} {len(value) - 1} earlier messages", to_payload(value[-1])]
        return [to_payload(item, latest_only, depth - 1) for item in value]
    return value


def find_pending_calls(state: Any) -> list[ToolCall]:
    """Return the tool calls without a result in a node's input: in its message lists, or passed by Send."""
    match state:
        case {"tool_call": {"name": _, "args": _} as call}:
            return [call]
        case [*_, {"type": "tool_call"}]:
            return list(state)
    channels = vars(state) if hasattr(state, "__dict__") else state
    calls: list[ToolCall] = []
    for messages in channels.values() if isinstance(channels, Mapping) else [state]:
        completed_call_ids = set()
        for message in reversed(messages) if isinstance(messages, list) else ():
            if isinstance(message, AIMessage):
                calls += (call for call in message.tool_calls if call["id"] not in completed_call_ids)
            if not isinstance(message, ToolMessage):
                break
            completed_call_ids.add(message.tool_call_id)
    return calls


def format_route_targets(route: Any, names: Mapping[Any, str]) -> str:
    """Format the distinct nodes that a router or Command selected, ignoring the number of Sends to each."""
    targets = route if isinstance(route, list | tuple) else [route]
    return ",".join(
        sorted(
            {
                target.node if isinstance(target, Send) else str(names.get(target, target))
                for target in targets
            }
        )
    )
