"""Records and checks a LangChain tool that is called outside a monitored graph."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools.base import BaseTool

from aether._guardrails.check_flow import arun_check_flow, run_check_flow
from aether._integrations.langchain.arguments import (
    get_tool_function,
    is_handoff,
    is_proxy_tool,
    resolve_call,
)
from aether._integrations.langchain.monitored_graph import find_graph_handler
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import is_aether_tool
from aether._integrations.tool_execution import ToolExecution


def install() -> None:
    install_patch(BaseTool, "run", _wrap_run)
    install_patch(BaseTool, "arun", _wrap_arun)


def uninstall() -> None:
    uninstall_patch(_wrap_run)
    uninstall_patch(_wrap_arun)


def _create_execution(
    tool: BaseTool, tool_input: Any, options: dict[str, Any], is_async: bool
) -> ToolExecution | None:
    if find_graph_handler(options.get("callbacks")) or is_handoff(tool):
        return None
    call = resolve_call(tool, tool_input, options.get("tool_call_id"))
    return ToolExecution.create(
        "langchain", call, not is_aether_tool(get_tool_function(tool, is_async)), is_proxy_tool(tool)
    )


def _read_output(execution: ToolExecution, result: Any) -> Any:
    execution.observe_result(result)
    return result.content if isinstance(result, ToolMessage) else result


def _wrap_run(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_with_check(tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
        execution = is_patch_active(_wrap_run) and _create_execution(
            tool, tool_input, options, is_async=False
        )
        if not execution:
            return run(tool, tool_input, *args, **options)
        try:
            with execution.activate_context():
                run_check_flow(execution.check_policy())
                result = run(tool, tool_input, *args, **options)
        except BaseException as error:
            execution.end(error)
            raise
        execution.end(None, _read_output(execution, result))
        return result

    return run_with_check


def _wrap_arun(arun: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(arun)
    async def arun_with_check(tool: BaseTool, tool_input: Any, *args: Any, **options: Any) -> Any:
        execution = is_patch_active(_wrap_arun) and _create_execution(
            tool, tool_input, options, is_async=True
        )
        if not execution:
            return await arun(tool, tool_input, *args, **options)
        try:
            with execution.activate_context():
                await arun_check_flow(execution.check_policy())
                result = await arun(tool, tool_input, *args, **options)
        except BaseException as error:
            await execution.aend(error)
            raise
        await execution.aend(None, _read_output(execution, result))
        return result

    return arun_with_check
