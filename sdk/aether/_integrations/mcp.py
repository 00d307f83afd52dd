"""Records and checks the `tools/call` requests of the `mcp` client.

Client middleware is provisional and is fixed when a session is created, so it would miss a session that is
already open. Every request passes through the public `ClientSession.send_request`, which is wrapped instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mcp.client.session import ClientSession

from aether._guardrails.check_flow import arun_check_flow
from aether._guardrails.check_request import ActionCall
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import suppress_internal_errors
from aether._integrations.tool_execution import ToolExecution

_SUSPENDED_CALLS_ATTRIBUTE = "_aether_suspended_calls"
"""On a session: the calls for which the server has asked for input. Another request continues each."""


def install() -> None:
    install_patch(ClientSession, "send_request", _wrap_send_request)


def uninstall() -> None:
    uninstall_patch(_wrap_send_request)


def _wrap_send_request(send_request: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send_request)
    async def send_with_check(session: ClientSession, request: Any, *args: Any, **options: Any) -> Any:
        message = getattr(request, "root", request)  # mcp 1.x wraps each request in a root model.
        if not is_patch_active(_wrap_send_request) or getattr(message, "method", None) != "tools/call":
            return await send_request(session, request, *args, **options)
        call = read_call(message.params)
        resumed_execution = _pop_suspended_call(session, call, message.params)
        if (execution := resumed_execution or ToolExecution.create("mcp", call)) is None:
            return await send_request(session, request, *args, **options)
        try:
            with execution.activate_context():
                if resumed_execution is None:
                    await arun_check_flow(execution.check_policy())
                result = await send_request(session, request, *args, **options)
        except BaseException as error:
            await execution.aend(error)
            raise
        if getattr(result, "result_type", None) == "input_required":
            vars(session).setdefault(_SUSPENDED_CALLS_ATTRIBUTE, []).append((call, execution))
        else:
            execution.observe_result(result)
            await execution.aend(None, _convert_result(result))
        return result

    return send_with_check


def _get_parameter(parameters: Any, name: str) -> Any:
    return parameters.get(name) if isinstance(parameters, dict) else getattr(parameters, name, None)


def read_call(parameters: Any) -> ActionCall:
    return ActionCall(
        str(_get_parameter(parameters, "name")), dict(_get_parameter(parameters, "arguments") or {})
    )


def _pop_suspended_call(session: ClientSession, call: ActionCall, parameters: Any) -> ToolExecution | None:
    if all(_get_parameter(parameters, name) is None for name in ("input_responses", "request_state")):
        return None
    suspended_calls: list[tuple[ActionCall, ToolExecution]] = getattr(session, _SUSPENDED_CALLS_ATTRIBUTE, [])
    for index, (suspended_call, _) in enumerate(suspended_calls):
        if suspended_call == call:
            return suspended_calls.pop(index)[1]
    return None


def _convert_result(result: Any) -> Any:
    with suppress_internal_errors():
        return result.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude={"meta", "result_type"}
        )
    return None
