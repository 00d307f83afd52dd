"""Rules for counting calls, shared by the SDK (for an open run) and the function (for a finished run).

Kinds and statuses are the lowercase values of `StepKind` and `Status`.
"""

from collections.abc import Container

SUCCESSFUL_STATUSES = ("success", "warning")
REQUEST_KINDS = ("llm", "guardrail")
"""Kinds of step that request or check a call without executing it."""

type ChildTool = tuple[str | None, str | None]
"""The `parent_step_id` of a step, and the tool that the step executed."""


def get_executed_tool(kind: str, name: str | None, tool_name: str | None) -> str | None:
    """Return the name of the tool that a step executed, or None if it executed none."""
    if kind == "tool":
        return tool_name or name
    return None if kind in REQUEST_KINDS else tool_name


def is_tool_wrapper(step_id: str | None, tool: str, child_tools: Container[ChildTool]) -> bool:
    """A step and its child that execute the same tool are one call, which is counted on the child."""
    return (step_id, tool) in child_tools
