"""Answers the `tools/call` requests of the `mcp` client. Its other requests reach the server."""

from functools import wraps
from typing import Any

from pydantic import TypeAdapter

from aether._integrations.mcp import read_call
from aether._integrations.tool_execution import ToolExecution
from aether._replay.case_playback import CasePlayback
from aether.normalization.messages.model import format_value


def install_patches(module: Any, playback: CasePlayback) -> None:
    send_request, tool_names = module.ClientSession.send_request, set[str]()

    @wraps(send_request)
    async def send_contained(session: Any, request: Any, result_type: Any, *args: Any, **options: Any) -> Any:
        message = getattr(request, "root", request)
        if (method := getattr(message, "method", None)) != "tools/call":
            result = await send_request(session, request, result_type, *args, **options)
            if method == "tools/list":
                tool_names.update(tool.name for tool in result.tools)
            return result
        call = read_call(message.params)
        if (execution := ToolExecution.create("replay", call)) is None:
            playback.stop_case(f"{call.action} cannot be contained after aether.uninstrument()")
        try:
            with execution.activate_context():
                output = playback.simulate_call(None, call.action, "side_effect", call.arguments)
        except Exception as error:
            await execution.aend(error)
            raise
        if not (isinstance(output, dict) and isinstance(output.get("content"), list)):
            output = {"content": [{"type": "text", "text": format_value(output)}]}
        await execution.aend(None, output)
        adapter = result_type if isinstance(result_type, TypeAdapter) else TypeAdapter(result_type)
        return adapter.validate_python(output)

    module.ClientSession.send_request = send_contained
    playback.tool_finders.append(tool_names.__contains__)
