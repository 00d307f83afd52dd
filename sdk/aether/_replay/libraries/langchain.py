"""Replaces the body of a LangChain tool. Its validation, callbacks and error handling still run."""

import copy
import gc
from functools import cache, wraps
from typing import Any

lazy from langgraph.types import Command

from aether._integrations.langchain.arguments import get_tool_function, is_handoff, resolve_call
from aether._integrations.session import is_aether_tool
from aether._replay.case_playback import CasePlayback
from aether._replay.playback import deserialize_output
from aether._tracing.step import get_current_step

_COMMAND_FIELDS = {"update", "resume", "goto"}


def install_patches(base: Any, playback: CasePlayback) -> None:
    run, arun = base.BaseTool.run, base.BaseTool.arun

    def contain_tool(tool: Any, tool_input: Any, call_id: str | None, is_async: bool) -> Any:
        function = get_tool_function(tool, is_async)
        if is_aether_tool(function) or is_handoff(tool):
            return tool
        contained_tool = copy.copy(tool)

        def return_recorded(*_: Any, **__: Any) -> Any:
            call = resolve_call(tool, tool_input, call_id)
            recorded = playback.claim_tool_call(
                call.action, call.arguments, call.is_query, get_current_step()
            )
            if error := recorded.create_error():
                raise error
            if recorded.has_failed and call_id:  # The output is what the tool's error handler returned.
                vars(contained_tool)["handle_tool_error"] = lambda _: recorded.output
                raise base.ToolException(recorded.output)
            output = _restore_command(deserialize_output(function, recorded.output), call_id)
            return (output, None) if tool.response_format == "content_and_artifact" else output

        async def areturn_recorded(*_: Any, **__: Any) -> Any:
            return return_recorded()

        vars(contained_tool).update(_run=return_recorded, _arun=areturn_recorded)
        return contained_tool

    @wraps(run)
    def run_contained(tool: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
        tool = contain_tool(tool, tool_input, options.get("tool_call_id"), is_async=False)
        return run(tool, tool_input, *args, **options)

    @wraps(arun)
    async def arun_contained(tool: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
        tool = contain_tool(tool, tool_input, options.get("tool_call_id"), is_async=True)
        return await arun(tool, tool_input, *args, **options)

    @cache
    def has_tool(name: str) -> bool:
        """LangChain has no registry of tools, and they can predate this patch."""
        gc.unfreeze()
        return any(base.BaseTool in type(item).__mro__ and item.name == name for item in gc.get_objects())

    base.BaseTool.run, base.BaseTool.arun = run_contained, arun_contained
    playback.tool_finders.append(has_tool)


def _restore_command(output: Any, call_id: str | None) -> Any:
    """The result of a model's call is recorded as text, unless it was a `Command`."""
    if not (call_id and isinstance(output, dict) and output and output.keys() <= _COMMAND_FIELDS):
        return output
    match output:
        case {"update": {"messages": [*_, {"tool_call_id": _} as message]}}:
            message["tool_call_id"] = call_id
    return Command(**output)
