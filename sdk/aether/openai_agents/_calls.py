"""Extracts tool calls and token usage from a model's response."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    Handoff,
    LocalShellTool,
    ModelResponse,
    ShellTool,
    Tool,
)

from aether._guardrails.check_request import ActionCall
from aether._integrations.session import build_action_call
from aether.normalization.model_apis.base import parse_arguments
from aether.normalization.token_usage import read_openai_usage

_LOCAL_TOOL_CLASSES = {
    "computer_call": ComputerTool,
    "shell_call": ShellTool,
    "local_shell_call": LocalShellTool,
    "apply_patch_call": ApplyPatchTool,
}
_HOSTED_CALL_TYPES = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)


def get_tool_function(tool: Tool) -> object:
    return getattr(tool, "__wrapped__", None)


def resolve_call(tool: Tool, raw_arguments: str) -> ActionCall:
    """Apply the tool's coercions and defaults: for example, the model's `"500"` becomes `500`."""
    arguments = parse_arguments(raw_arguments)
    # Only a function tool parses its arguments. If parsing fails, the tool does not run either.
    with suppress(Exception):
        prepared = tool.on_invoke_tool.prepare_arguments(raw_arguments, tool.name)  # type: ignore[union-attr]
        names = [name for name in tool.params_json_schema["properties"] if name not in prepared.kwargs]  # type: ignore[union-attr]
        if len(names) == len(prepared.args):
            arguments = dict(zip(names, prepared.args, strict=True)) | prepared.kwargs
    return build_action_call(getattr(tool, "qualified_name", tool.name), arguments, get_tool_function(tool))


def _list_output_items(response: ModelResponse) -> list[dict[str, Any]]:
    return [dict(item) for item in response.to_input_items()]


def extract_requested_calls(agent: Agent[Any], response: ModelResponse) -> Iterator[ActionCall]:
    """Yield the calls that this process will execute. Handoffs are encoded as calls, and are excluded."""
    tools = {getattr(tool, "qualified_name", tool.name): tool for tool in agent.tools}
    handoffs = {
        handoff.tool_name if isinstance(handoff, Handoff) else Handoff.default_tool_name(handoff)
        for handoff in agent.handoffs
    }
    for item in _list_output_items(response):
        if item.get("type") in ("function_call", "custom_tool_call") and item["name"] not in handoffs:
            name = ".".join(dict.fromkeys(filter(None, (item.get("namespace"), item["name"]))))
            raw_arguments = item.get("arguments") or item.get("input") or ""
            yield (
                resolve_call(tools[name], raw_arguments)
                if name in tools
                else ActionCall(name, parse_arguments(raw_arguments))
            )
        elif tool_class := _LOCAL_TOOL_CLASSES.get(item.get("type", "")):
            arguments = item.get("action") or item.get("operation") or {"actions": item.get("actions")}
            yield from [
                ActionCall(tool.name, arguments) for tool in agent.tools if isinstance(tool, tool_class)
            ][:1]


def extract_hosted_calls(response: ModelResponse) -> Iterator[ActionCall]:
    """Yield the calls that the provider has already executed."""
    for item in _list_output_items(response):
        if item.get("type") in _HOSTED_CALL_TYPES:
            arguments = item.get("action") or parse_arguments(item.get("arguments", ""))
            yield ActionCall(item.get("name") or item["type"].removesuffix("_call"), arguments)


def extract_usage(response: ModelResponse) -> dict[str, Any]:
    usage = response.usage
    if not (usage.input_tokens or usage.output_tokens):  # the SDK reports missing usage as zeros
        return {}
    details = {name: dict(getattr(usage, name)) for name in ("input_tokens_details", "output_tokens_details")}
    return read_openai_usage(vars(usage) | details)
