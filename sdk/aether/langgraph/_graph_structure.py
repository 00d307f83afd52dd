"""Extracts a compiled graph's routers and tools, which callbacks do not expose."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableBinding
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from aether._integrations.session import suppress_internal_errors

_structure_cache: WeakKeyDictionary[Pregel[Any, Any, Any, Any], Any] = WeakKeyDictionary()


class GraphStructure:
    def __init__(self) -> None:
        self.routers: dict[tuple[str, str], dict[Any, str]] = {}
        """Maps (node name, router name) to a mapping from the router's return values to target nodes."""
        self.tools: dict[str, BaseTool] = {}
        self.nodes_with_tools: set[str] = set()
        self.output_tool_names: set[str] = set()
        """The tools through which `create_agent` requests structured output."""
        self._tool_nodes: set[str] = set()
        self._other_nodes: set[str] = set()

    @classmethod
    def from_graph(cls, graph: Any) -> Self:
        while isinstance(graph, RunnableBinding):
            graph = graph.bound
        structure = cls()
        if isinstance(graph, Pregel):
            if graph not in _structure_cache:
                with suppress_internal_errors():
                    for component in (
                        graph,
                        *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True)),
                    ):
                        structure._add_graph(component)
                _structure_cache[graph] = structure
            structure = _structure_cache[graph]
        return structure

    def is_tool_node(self, name: str) -> bool:
        """Whether every node with this name is a ToolNode, which only calls its tools."""
        return name in self._tool_nodes and name not in self._other_nodes

    def _add_graph(self, graph: Any) -> None:
        for name, branches in getattr(getattr(graph, "builder", None), "branches", {}).items():
            for branch in branches.values():
                self.output_tool_names.update(_list_output_tool_names(branch.path))
                for router_name in (branch.path.get_name(), branch.path.name or ""):  # sync, async
                    self.routers.setdefault((name, router_name), {}).update(branch.ends or {})
        for name, node in getattr(graph, "nodes", {}).items():
            (self._tool_nodes if isinstance(node.bound, ToolNode) else self._other_nodes).add(name)
            for tool in _find_tools(node.bound, depth=4):
                self.tools.setdefault(tool.name, tool)
                self.nodes_with_tools.add(name)


def _list_output_tool_names(router: Any) -> list[str]:
    """A graph from `create_agent` has these names only in the closures of its routers."""
    function = getattr(router, "func", None)
    if inspect.isfunction(function) and function.__module__.startswith("langchain.agents"):
        return list(inspect.getclosurevars(function).nonlocals.get("structured_output_tools", ()))
    return []


def _find_tools(value: Any, depth: int) -> Iterator[BaseTool]:
    """Find the tools that a custom node references through variables, attributes, lists or dicts."""
    if isinstance(value, BaseTool):
        yield value
    elif isinstance(value, ToolNode):
        yield from value.tools_by_name.values()
    elif depth:
        for referent in _list_referents(value):
            yield from _find_tools(referent, depth - 1)


def _list_referents(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if isinstance(next(iter(items), None), BaseTool) else []
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that is not assigned yet
            variables = inspect.getclosurevars(value)
            return [*variables.nonlocals.values(), *variables.globals.values()]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return list(getattr(value, "__dict__", {}).values())
