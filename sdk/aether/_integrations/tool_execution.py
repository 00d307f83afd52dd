"""Records and checks a tool call that is made outside a framework's agent, such as one of an MCP client."""

from contextlib import AbstractContextManager
from typing import Any, Self

from aether._guardrails.check_flow import CheckFlow
from aether._guardrails.check_request import ActionCall
from aether._guardrails.enforcement import build_step_fields
from aether._guardrails.forwarded_calls import claim_forwarded_call, has_arguments, mark_counted
from aether._guardrails.run_state import get_guardrail_state
from aether._integrations.session import IntegrationSession, bind_context_variable
from aether._tracing import context
from aether._tracing.step import Step, get_current_step


class ToolExecution:
    """If an outer layer has a step for the same call, that step stays the only one."""

    def __init__(
        self, session: IntegrationSession, layer: str, call: ActionCall, has_step: bool, is_proxy: bool
    ) -> None:
        self._session, self._call = session, call
        self._outer_step = _claim_outer_step(call, layer)
        self.step = Step(None, {})
        if has_step and self._outer_step is None:
            self.step = session.open_tool_step(call, context.get_current_scope(), is_proxy)

    @classmethod
    def create(
        cls, layer: str, call: ActionCall, has_step: bool = True, is_proxy: bool = False
    ) -> Self | None:
        """Return None if `instrument` is undone. `has_step` is false if the tool records its own step."""
        session = IntegrationSession.from_instrumentation(standalone=True)
        return cls(session, layer, call, has_step, is_proxy) if session else None

    def activate_context(self) -> AbstractContextManager[None]:
        scope = self._session.scope if self.step.closed else self.step
        return bind_context_variable(context.scope_variable, scope)

    def check_policy(self) -> CheckFlow[None]:
        if not self.step.closed:
            yield from self._session.check_tool(self.step, self._call)
        elif step := self._outer_step:
            # The outer layer has already consumed the limits and the approval of its own action.
            call, action = self._call, step.get("selected_action")
            if action != call.action:
                # Rules match a call's function too, so the inner name is checked and recorded as that.
                call = call._replace(action=action, extra_fields={"function": call.action})
                step.set(function_calls=build_step_fields(call)["function_calls"])
            elif has_arguments(step, call):
                return
            yield from self._session.check_tool(step, mark_counted(call))

    def end(self, error: BaseException | None, output: Any = None) -> None:
        self.step.end(error, output_payload=output)
        self._session.end_session(error, output)

    async def aend(self, error: BaseException | None, output: Any = None) -> None:
        self.step.end(error, output_payload=output)
        await self._session.aend_session(error, output)

    def observe_result(self, result: object) -> None:
        """An outer layer may convert `result` to text, which loses its error flag."""
        (self._outer_step or self.step).observe_result(result)


def _claim_outer_step(call: ActionCall, layer: str) -> Step | None:
    """Return the current step if it is that of `call`. Each step is returned once to each `layer`."""
    step = get_current_step()
    if step is None or not step.is_tool or not (action := step.get("selected_action")):
        return None
    state = get_guardrail_state(step.run)
    # A framework can prefix or rename the tools of a server.
    is_same_call = action == call.action or (
        step.step_id in state.proxy_step_ids and has_arguments(step, call)
    )
    if not (is_same_call and claim_forwarded_call(step, layer)):
        return None
    state.forwarded_actions[step.step_id] = call.action
    return step
