"""A failure that a framework converts to a result does not satisfy `required_order`."""

import asyncio
from functools import partial

import pytest
from agents import Agent, Runner, function_tool
from agents.mcp import MCPServer
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from mcp.types import CallToolResult, Tool

import aether
from aether import WorkflowGuardrailStop, langgraph, openai_agents
from aether._integrations import registry

MCP_ERROR = CallToolResult.model_validate(
    {"content": [{"type": "text", "text": "mismatch"}], "isError": True}
)


class FailingServer(MCPServer):
    name = "identity"
    connect = cleanup = list_prompts = get_prompt = None

    async def list_tools(self, *arguments):
        return [Tool.model_validate({"name": "verify_identity", "inputSchema": {"type": "object"}})]

    async def call_tool(self, *arguments, **options):
        return MCP_ERROR


def make_agent(calls, name="support", **options):
    outputs = [function_call(tool, arguments, call_id=tool) for tool, arguments in calls.items()]
    model = ScriptedModel([ModelStep([output]) for output in [*outputs, assistant_message("done")]])
    return Agent(name=name, model=model, **options)


@pytest.fixture
def refund(executed_tools):
    return function_tool(lambda: executed_tools.append("refund"), name_override="refund")


@pytest.mark.parametrize("outcome", ["mcp error", "formatted error", "timeout", "flagged result", "success"])
def test_openai_agents_tool_satisfies_order_only_on_success(workflow, refund, executed_tools, outcome):
    @function_tool(
        failure_error_function=lambda *_: "try again",
        timeout=0.01 if outcome == "timeout" else 60,
        timeout_error_function=lambda *_: "try later",
    )
    async def verify_identity():
        if outcome == "timeout":
            await asyncio.Event().wait()
        if outcome == "formatted error":
            raise ValueError("mismatch")
        return MCP_ERROR if outcome == "flagged result" else "verified"

    options = {"tools": [refund, verify_identity]}
    if outcome == "mcp error":
        options = {"tools": [refund], "mcp_servers": [FailingServer()]}
    agent = make_agent({"verify_identity": {}, "refund": {}}, **options)
    workflow.set_policy(required_order=[{"action": "refund", "after": "verify_identity"}])
    if outcome == "success":
        openai_agents.run_sync(agent, "hello", **workflow.ids)
        assert executed_tools == ["refund"]
        return
    with pytest.raises(WorkflowGuardrailStop):
        openai_agents.run_sync(agent, "hello", **workflow.ids)
    assert (executed_tools, workflow.list_steps("tool")[0]["status"]) == ([], "failed")


@pytest.mark.parametrize("method_name", ["run", "run_sync", "run_streamed"])
def test_sub_agent_is_checked_through_runner_method_saved_before_patching(
    workflow, refund, executed_tools, method_name
):
    registry.uninstall_integrations()
    method = getattr(Runner, method_name)
    billing = make_agent({"refund": {}}, "billing", tools=[refund])
    agent = make_agent({"billing": {"input": "refund"}}, tools=[billing.as_tool("billing", "Billing")])
    start = partial(method, agent, "hello", hooks=openai_agents.AetherOpenAIAgentsHooks())

    async def consume_stream():
        async for _ in start().stream_events():
            pass

    entry_points = {
        "run": lambda: asyncio.run(start()),
        "run_sync": start,
        "run_streamed": lambda: asyncio.run(consume_stream()),
    }
    workflow.set_policy(blocked_actions=["refund"])
    with aether.run(**workflow.ids), pytest.raises(WorkflowGuardrailStop):
        entry_points[method_name]()
    assert executed_tools == []


def invoke_tool_node(workflow, function):
    tool = StructuredTool(name="act", func=function, args_schema={"type": "object", "properties": {}})
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([tool])).add_edge(START, "tools").compile()
    message = AIMessage("", tool_calls=[{"name": "act", "args": {}, "id": "1"}])
    langgraph.invoke(graph, {"messages": [message]}, **workflow.ids)


def test_langgraph_tool_with_flagged_result_is_failed(workflow):
    invoke_tool_node(workflow, lambda: MCP_ERROR)
    assert [(step["status"], step["error"]) for step in workflow.list_steps("tool")] == [
        ("failed", "mismatch")
    ]


def test_langgraph_tool_is_checked_with_arguments_bound_by_partial(workflow, executed_tools):
    workflow.set_policy(
        argument_conditions=[{"action": "act", "argument": "amount", "max": 9, "optional": True}]
    )
    with pytest.raises(WorkflowGuardrailStop):
        invoke_tool_node(workflow, partial(lambda amount: executed_tools.append(amount), 500))
    assert executed_tools == []
