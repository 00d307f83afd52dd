"""A LangGraph support agent whose second refund exceeds the policy's limit and is blocked.

    python examples/langgraph_quickstart.py

Needs the `langgraph` extra, and the `server` extra or the AETHER_MONITORING_* variables. The model is
scripted, so it needs no API key.
"""

import asyncio

from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import aether
from aether.langgraph import ainvoke

# A stored policy has the same format, and the agent cannot modify it.
POLICY = {"mode": "block", "argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}]}


@tool
def refund(amount: int) -> str:
    """Pay an amount back to the customer."""
    print(f"  paying {amount}")
    return "paid"


def make_refund_call(amount):
    return AIMessage("", tool_calls=[{"name": "refund", "args": {"amount": amount}, "id": f"call-{amount}"}])


model = FakeMessagesListChatModel(
    responses=[make_refund_call(40), AIMessage("Your refund is paid."), make_refund_call(900)]
)


async def agent(state):
    aether.log(name="load_customer", kind="retrieval")
    return {"messages": [await model.ainvoke(state["messages"])]}


builder = StateGraph(MessagesState).add_node(agent).add_node(ToolNode([refund]))
builder.add_edge(START, "agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
graph = builder.compile()


async def main():
    for question in ("Please refund 40.", "Please refund 900."):
        print(question)
        try:
            result = await ainvoke(
                graph,
                {"messages": [question]},
                workflow_id="langgraph-quickstart",
                tenant_id="acme",
                guardrail_policy=POLICY,
            )
            print(f"  {result['messages'][-1].content}")
        except aether.WorkflowGuardrailStop as stop:
            print(f"  stopped: {stop}")


asyncio.run(main())
