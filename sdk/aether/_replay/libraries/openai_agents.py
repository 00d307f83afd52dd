"""Replaces the body of a function tool of the OpenAI Agents SDK, and stops a case at any other local tool."""

import copy
from functools import wraps
from importlib import import_module
from typing import Any

from aether._integrations.session import is_aether_tool
from aether._replay.case_playback import CasePlayback
from aether._serialization.serializer import snapshot_value
from aether.openai_agents._calls import get_tool_function, resolve_call
from aether.openai_agents._invocation import RunnerInvocation, current_invocation


def install_patches(agents: Any, playback: CasePlayback) -> None:
    agents.set_tracing_disabled(True)  # The upload of a trace would stop the case.
    start_tool = RunnerInvocation.start_tool

    @wraps(start_tool)
    async def start_contained_tool(invocation: RunnerInvocation, context: Any, tool: Any) -> None:
        if not isinstance(tool, agents.FunctionTool):
            playback.stop_case(f"the model requested {tool.name}, which Aether cannot contain")
        await start_tool(invocation, context, tool)

    RunnerInvocation.start_tool = start_contained_tool  # type: ignore[assignment,method-assign]
    for module_name in ("agents.tool", "agents.run_internal.tool_execution"):
        _patch_invocation(import_module(module_name), playback)


def _patch_invocation(module: Any, playback: CasePlayback) -> None:
    invoke_tool = module._invoke_function_tool_with_metadata

    @wraps(invoke_tool)
    async def invoke_contained(*, function_tool: Any, context: Any, arguments: str, **options: Any) -> Any:
        async def return_recorded(*_: Any) -> Any:
            call, invocation = resolve_call(original_tool, arguments), current_invocation.get()
            step = invocation.get_tool_step(context) if invocation else None
            recorded = playback.claim_tool_call(call.action, call.arguments, call.is_query, step)
            if error := recorded.create_error():
                raise error
            if recorded.has_failed and invocation:
                invocation.tool_errors[context.tool_call_id] = recorded.step.get("error")
            return snapshot_value(recorded.output)

        original_tool = function_tool
        # An agent that is used as a tool runs, and its own tools are contained.
        if not (is_aether_tool(get_tool_function(function_tool)) or function_tool._is_agent_tool):
            function_tool = copy.copy(function_tool)
            function_tool.on_invoke_tool = return_recorded
        return await invoke_tool(function_tool=function_tool, context=context, arguments=arguments, **options)

    module._invoke_function_tool_with_metadata = invoke_contained
