"""Skips the execution of a pydantic-ai tool, and supplies its recorded result."""

from functools import wraps
from typing import Any

from pydantic_ai.exceptions import ModelRetry, SkipToolExecution, ToolFailed, ToolFailedError, ToolRetryError

from aether._integrations.pydantic_ai import AetherCapability, find_tool, get_tool_function
from aether._integrations.session import build_action_call, is_aether_tool
from aether._replay.case_playback import CasePlayback
from aether._tracing.step import get_current_step


def install_patches(_module: Any, playback: CasePlayback) -> None:
    capability: Any = AetherCapability
    before_execution, after_request = capability.before_tool_execute, capability.after_model_request

    @wraps(before_execution)
    async def skip_execution(self: Any, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        args = await before_execution(self, ctx, call=call, tool_def=tool_def, args=args)
        function = get_tool_function(find_tool(ctx, call.tool_name))
        if is_aether_tool(function):
            return args
        action_call = build_action_call(call.tool_name, args, function)
        try:
            result = playback.simulate_call(
                function, action_call.action, "side_effect", action_call.arguments
            )
        except ToolRetryError as error:  # pydantic-ai had wrapped the tool's own exception in these two.
            raise ModelRetry(str(error)) from None
        except ToolFailedError as error:
            raise ToolFailed(str(error)) from None
        if step := get_current_step():  # Otherwise it would end as cancelled.
            step.end(output_payload=result)
        raise SkipToolExecution(result)

    @wraps(after_request)
    async def check_external_calls(self: Any, ctx: Any, *, request_context: Any, response: Any) -> Any:
        response = await after_request(self, ctx, request_context=request_context, response=response)
        tools = [find_tool(ctx, part.tool_name) for part in response.tool_calls]
        playback.require_contained(
            tool.tool_def.name for tool in tools if tool and tool.tool_def.kind == "external"
        )
        return response

    capability.before_tool_execute, capability.after_model_request = skip_execution, check_external_calls
