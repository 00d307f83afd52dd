"""LangGraph agents with a scripted model."""

import asyncio
import json
from itertools import count

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import aether.langgraph

GRAPH_INPUT = {"messages": [("user", "hello")]}
THREAD_CONFIG = {"configurable": {"thread_id": "thread-1"}}
USAGE = {
    "input_tokens": 100,
    "output_tokens": 7,
    "total_tokens": 107,
    "input_token_details": {"cache_read": 90},
}
_call_ids = count()


class ScriptedModel(BaseChatModel):
    """Each turn is a list of (tool, arguments). Like a real provider, it rejects a call without a result."""

    turns: list
    model: str = "gpt-4o"
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **options):
        return self.bind(**options)

    def _generate(self, messages, stop=None, run_manager=None, **options):
        requested_ids = {call["id"] for message in messages for call in getattr(message, "tool_calls", ())}
        assert requested_ids == {message.tool_call_id for message in messages if message.type == "tool"}
        turn = self.turns.pop(0) if self.turns else []
        calls = [
            {"name": name, "args": arguments, "id": f"call-{next(_call_ids)}"} for name, arguments in turn
        ]
        message = AIMessage("" if calls else "done", tool_calls=calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        message = self._generate(messages).generations[0].message
        yield ChatGenerationChunk(message=AIMessageChunk(message.content, usage_metadata=USAGE))
        for index, call in enumerate(message.tool_calls):
            chunk = {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[chunk]))


def make_tools(executed_tools):
    @tool
    def lookup(order: str):
        """Find an order."""
        executed_tools.append("lookup")
        return "found"

    @tool
    def refund(amount: int, currency: str = "EUR"):
        """Pay money back."""
        executed_tools.append("refund")
        return f"refunded {amount}"

    return [lookup, refund]


def make_agent(turns, tools, checkpointer=None, retry_policy=None, **tool_node_options):
    """`tools` is a list for a ToolNode, or a node."""
    model = ScriptedModel(turns=list(turns))

    def call_model(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def acall_model(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("agent", RunnableLambda(call_model, acall_model), retry_policy=retry_policy)
    node = ToolNode(tools, **tool_node_options) if isinstance(tools, list) else tools
    graph.add_node("tools", node, retry_policy=retry_policy)
    graph.add_edge(START, "agent").add_edge("tools", "agent").add_conditional_edges("agent", tools_condition)
    return graph.compile(checkpointer=checkpointer)


def _get_last_value(chunks):
    return [value for mode, value in chunks if mode == "values"][-1]


def stream(*arguments, **options):
    return _get_last_value(aether.langgraph.stream(*arguments, stream_mode=["messages", "values"], **options))


def ainvoke(*arguments, **options):
    return asyncio.run(aether.langgraph.ainvoke(*arguments, **options))


def astream(*arguments, **options):
    async def consume_stream():
        chunks = aether.langgraph.astream(*arguments, stream_mode=["messages", "values"], **options)
        return _get_last_value([chunk async for chunk in chunks])

    return asyncio.run(consume_stream())


ENTRY_POINTS = [aether.langgraph.invoke, ainvoke, stream, astream]
