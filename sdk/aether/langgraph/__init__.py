"""Runs a LangGraph graph as one Aether run, and enforces the policy on its tools.

Each function accepts the arguments of the graph's method of the same name, plus `workflow_id`, `tenant_id`
and any other run field. With `wait=False`, a pending approval pauses the graph.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from aether._integrations.registry import register_integration
from aether._integrations.session import IntegrationSession
from aether.langgraph import _callback_hooks, _tool_patch
from aether.langgraph._invocation import Invocation, SessionFactory

__all__ = ["ainvoke", "astream", "invoke", "stream"]

register_integration(_callback_hooks)
register_integration(_tool_patch)


def invoke(graph: Any, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
    """`graph.invoke`. Raises WorkflowGuardrailStop if the policy blocks."""
    with (
        Invocation.from_graph(graph, input, config, _bind_options(options)) as invocation,
        invocation.activate_context(),
    ):
        return graph.invoke(invocation.input, invocation.config, **options)


async def ainvoke(graph: Any, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
    """`graph.ainvoke`. Raises WorkflowGuardrailStop if the policy blocks."""
    async with await Invocation.afrom_graph(graph, input, config, _bind_options(options)) as invocation:
        with invocation.activate_context():
            return await graph.ainvoke(invocation.input, invocation.config, **options)


def stream(graph: Any, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
    """`graph.stream`. The run is current only while the graph executes, not in the caller's loop."""
    yield from Invocation.from_graph(graph, input, config, _bind_options(options)).iterate(
        graph.stream, options
    )


async def astream(
    graph: Any, input: Any, config: RunnableConfig | None = None, **options: Any
) -> AsyncIterator[Any]:
    """`graph.astream`. The run is current only while the graph executes, not in the caller's loop."""
    invocation = await Invocation.afrom_graph(graph, input, config, _bind_options(options))
    async with aclosing(invocation.aiterate(graph.astream, options)) as chunks:
        async for chunk in chunks:
            yield chunk


def _bind_options(options: dict[str, Any]) -> SessionFactory:
    """The factory removes Aether's own options from `options`."""
    return partial(IntegrationSession.from_options, options)
