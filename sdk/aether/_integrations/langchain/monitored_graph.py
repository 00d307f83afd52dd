"""Finds the monitored graph that a LangChain call belongs to, without importing LangGraph."""

from contextvars import ContextVar
from typing import Any

from aether._integrations.session import IntegrationSession


class GraphHandler:
    """The base class of the callback handler that records a graph, with its models and tools."""

    session: IntegrationSession


current_callbacks: ContextVar[Any] = ContextVar("aether_langgraph", default=None)
"""The `GraphHandler` of the graph that is executing."""


def find_graph_handler(callback_manager: object) -> Any:
    """A thread that a node starts lacks the context variable, but may have received the node's config."""
    handlers = getattr(callback_manager, "handlers", ())
    return current_callbacks.get() or next(
        (handler for handler in reversed(handlers) if isinstance(handler, GraphHandler)), None
    )
