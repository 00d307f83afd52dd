"""The run hooks that record agents, handoffs, model calls and tools into the open Aether run."""

from typing import Any

from agents import Agent, ModelResponse, RunHooks, Tool

from aether._integrations.session import IntegrationSession
from aether._tracing.api import record_missing_run
from aether._tracing.run import get_latest_run
from aether.openai_agents._invocation import RunnerInvocation, current_invocation


class AetherOpenAIAgentsHooks(RunHooks[Any]):
    """Pass as `hooks=` inside `aether.run` or after `aether.init`. The optional `hooks` are called too."""

    def __init__(self, hooks: RunHooks[Any] | None = None) -> None:
        self._user_hooks = hooks or RunHooks[Any]()
        self._fallback_invocation: RunnerInvocation | None = None

    def _get_invocation(self) -> RunnerInvocation | None:
        if invocation := current_invocation.get():
            invocation.hooks = invocation.hooks or self
            return invocation if invocation.hooks is self else None
        if (run := get_latest_run()) is None:
            record_missing_run()
            return None
        # The agent was not started through Runner's patched methods.
        if self._fallback_invocation is None or self._fallback_invocation.session.run is not run:
            self._fallback_invocation = RunnerInvocation(IntegrationSession(run))
        return self._fallback_invocation

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        if invocation := self._get_invocation():
            invocation.start_agent(agent)
        await self._user_hooks.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        if invocation := self._get_invocation():
            invocation.end_agent(output)
        await self._user_hooks.on_agent_end(context, agent, output)

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        if invocation := self._get_invocation():
            invocation.record_handoff(from_agent, to_agent)
        await self._user_hooks.on_handoff(context, from_agent, to_agent)

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        if invocation := self._get_invocation():
            invocation.start_model(agent, system_prompt, input_items)
        await self._user_hooks.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        if invocation := self._get_invocation():
            await invocation.end_model(agent, response)
        await self._user_hooks.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        if invocation := self._get_invocation():
            await invocation.start_tool(context, tool)
        await self._user_hooks.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Tool, result: object) -> None:
        if invocation := self._get_invocation():
            invocation.end_tool(context, tool, result)
        await self._user_hooks.on_tool_end(context, agent, tool, result)
