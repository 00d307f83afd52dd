"""Observes the tool failures that the SDK passes to hooks as ordinary results.

Those are an MCP result with `isError`, an exception that a `failure_error_function` formats, and a timeout.
"""

import time
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from agents import tool
from agents.mcp.util import MCPUtil
from agents.run_internal import tool_execution

from aether._integrations.patching import WrapperFactory, install_patch, uninstall_patch
from aether._integrations.session import bind_context_variable
from aether._tracing.context import scope_variable
from aether.normalization.tool_results import get_returned_error
from aether.openai_agents._invocation import current_invocation

_CLOCK_RESOLUTION_SECONDS = time.get_clock_info("monotonic").resolution
"""An event loop can fire a timer this much early."""
_FORMAT_ERROR_FUNCTION = "maybe_invoke_function_tool_failure_error_function"


def install() -> None:
    for owner, name, create_wrapper in _PATCHES:
        install_patch(owner, name, create_wrapper)


def uninstall() -> None:
    for _, _, create_wrapper in _PATCHES:
        uninstall_patch(create_wrapper)


def _record_error(context: object, error: str | None = None) -> None:
    if invocation := current_invocation.get():
        invocation.tool_errors[getattr(context, "tool_call_id", None)] = error


def _wrap_extract_custom_data(method: Any) -> Any:
    """This is the only function that receives both an MCP result and the context of its call."""

    @wraps(method.__func__)
    async def extract_custom_data(cls: type[MCPUtil], /, **options: Any) -> Any:
        if error := get_returned_error(options.get("result")):
            _record_error(options.get("context"), error)
        return await method.__get__(None, cls)(**options)

    return classmethod(extract_custom_data)


def _wrap_format_error(format_error: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(format_error)
    async def record_and_format_error(**options: Any) -> Any:
        _record_error(options.get("context"))
        return await format_error(**options)

    return record_and_format_error


def _wrap_invoke_tool(invoke_tool: Callable[..., Any]) -> Callable[..., Any]:
    """The message of a `timeout_error_function` carries no flag, so only the elapsed time identifies it."""

    @wraps(invoke_tool)
    async def invoke_and_detect_timeout(**options: Any) -> Any:
        timeout_seconds = getattr(options.get("function_tool"), "timeout_seconds", None)
        started_at = time.monotonic() - _CLOCK_RESOLUTION_SECONDS
        invocation = current_invocation.get()
        step = invocation and invocation.get_tool_step(options.get("context"))
        # A hook cannot make the step current, which an inner layer needs to recognize the call.
        with bind_context_variable(
            scope_variable, step if step and not step.closed else scope_variable.get()
        ):
            result = await invoke_tool(**options)
        if timeout_seconds is not None and time.monotonic() - started_at >= timeout_seconds:
            _record_error(options.get("context"), f"the tool timed out after {timeout_seconds} seconds")
        return result

    return invoke_and_detect_timeout


_PATCHES: tuple[tuple[object, str, WrapperFactory], ...] = (
    (MCPUtil, "_extract_custom_data", _wrap_extract_custom_data),
    (tool, _FORMAT_ERROR_FUNCTION, _wrap_format_error),
    # A factory identifies one patch, so the second module needs a distinct object.
    (tool_execution, _FORMAT_ERROR_FUNCTION, partial(_wrap_format_error)),
    (tool_execution, "_invoke_function_tool_with_metadata", _wrap_invoke_tool),
)
