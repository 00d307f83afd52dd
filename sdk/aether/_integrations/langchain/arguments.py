"""Resolves a LangChain tool call's arguments to the values that the tool will receive."""

from contextlib import suppress
from typing import Any

# Importing that module installs `tools`, which imports this one.
lazy from langchain_core.tools.base import BaseTool

from aether._guardrails.check_request import ActionCall
from aether._integrations.session import build_action_call, is_aether_tool


def get_tool_function(tool: BaseTool, is_async: bool) -> object:
    return (is_async and getattr(tool, "coroutine", None)) or getattr(tool, "func", None)


def is_handoff(tool: BaseTool | None) -> bool:
    """langgraph-supervisor and langgraph-swarm mark their handoff tools with this metadata key."""
    return tool is not None and "__handoff_destination" in (tool.metadata or {})


def is_proxy_tool(tool: BaseTool) -> bool:
    """Whether LangChain generated the tool's function, as it does for the tool of an MCP server."""
    module_name = getattr(getattr(tool, "coroutine", None), "__module__", None) or ""
    return module_name.startswith(("langchain.mcp.", "langchain_mcp_adapters."))


def resolve_call(tool: BaseTool, tool_input: Any, call_id: str | None) -> ActionCall:
    """Apply the tool's coercions and defaults: for example, the model's `"500"` becomes `500`."""
    functions = (get_tool_function(tool, False), get_tool_function(tool, True))
    return build_action_call(
        tool.name,
        _parse_arguments(tool, tool_input, call_id),
        next(filter(is_aether_tool, functions), functions[0] or functions[1]),
    )


def _parse_arguments(tool: BaseTool, tool_input: Any, call_id: str | None) -> dict[str, Any]:
    if not isinstance(tool_input, dict):
        return {next(iter(tool.args), "input"): tool_input}
    with suppress(Exception):
        return tool._filter_injected_args(dict(tool._parse_input(dict(tool_input), call_id)))  # type: ignore[arg-type]
    # Before its node starts, a call lacks the state that LangGraph injects, so full parsing fails.
    with suppress(Exception):
        return dict(tool.tool_call_schema.model_validate(tool_input))  # type: ignore[union-attr]
    return tool._filter_injected_args(tool_input)
