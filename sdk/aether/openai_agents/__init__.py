"""Runs an OpenAI Agents SDK agent as one Aether run, and enforces the policy on its tools.

Each function accepts the arguments of Runner's method of the same name, plus `workflow_id`, `tenant_id` and
any other run field. With `wait=False`, a call that needs an approval raises ApprovalPending.
"""

from typing import Any, cast

from agents import Agent, RunResult, RunResultStreaming

from aether._integrations.registry import register_integration
from aether._integrations.session import IntegrationSession, bind_context_variable
from aether._tracing import context
from aether.openai_agents import _runner_patch, _tool_error_patch
from aether.openai_agents._hooks import AetherOpenAIAgentsHooks

__all__ = ["AetherOpenAIAgentsHooks", "run", "run_streamed", "run_sync"]

register_integration(_runner_patch)
register_integration(_tool_error_patch)


async def run(starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
    """`Runner.run`. Raises WorkflowGuardrailStop if the policy blocks."""
    with bind_context_variable(context.scope_variable, _open_session(starting_agent, input, options).scope):
        method = _runner_patch.get_monitored_method("run")
        return cast(RunResult, await method(starting_agent, input, **options))


def run_sync(starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
    """`Runner.run_sync`. Raises WorkflowGuardrailStop if the policy blocks."""
    with bind_context_variable(context.scope_variable, _open_session(starting_agent, input, options).scope):
        method = _runner_patch.get_monitored_method("run_sync")
        return cast(RunResult, method(starting_agent, input, **options))


def run_streamed(starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
    """`Runner.run_streamed`. Its `stream_events` raises WorkflowGuardrailStop if the policy blocks."""
    with bind_context_variable(context.scope_variable, _open_session(starting_agent, input, options).scope):
        method = _runner_patch.get_monitored_method("run_streamed")
        return cast(RunResultStreaming, method(starting_agent, input, **options))


def _open_session(agent: Agent[Any], input: Any, options: dict[str, Any]) -> IntegrationSession:
    session = options[_runner_patch.SESSION_OPTION] = IntegrationSession.from_options(
        options, **_runner_patch.build_run_fields(agent, input, options)
    )
    return session
