"""`aether.instrument` records and checks the calls of the `mcp` client, against an in-process server."""

import asyncio
from contextlib import suppress

import agents
import mcp
import pydantic_ai
import pytest
from agents.mcp import MCPServer as AgentsServer
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic_ai.mcp import MCPToolset

import aether
from support import framework_agents
from support.guarded_runs import MAX_AMOUNT_POLICY
from support.model_agents import ChatAgent
from support.model_server import make_turn
from support.supabase import find_free_port

SINGLE_REFUND_POLICY = {"limits": [{"action": "refund", "max_calls": 1}]}


@pytest.fixture(autouse=True)
def _instrument(workflow):
    aether.instrument(**workflow.ids)


@pytest.fixture
def server(executed_tools):
    server = MCPServer("billing")

    @server.tool()
    def refund(amount: int) -> str:
        if amount < 0:
            raise ValueError("amount is negative")
        executed_tools.append(amount)
        return "paid"

    return server


@pytest.fixture
def call_tool(server):
    async def connect_and_call(name, arguments):
        async with mcp.Client(server) as client:
            try:
                return await client.call_tool(name, arguments)
            except aether.WorkflowGuardrailStop as stop:
                return stop

    def call_tool(name, arguments):
        result = asyncio.run(connect_and_call(name, arguments))
        if isinstance(result, Exception):
            raise result
        return result

    return call_tool


def test_call_outside_a_run_is_a_run(workflow, call_tool):
    assert call_tool("refund", {"amount": 5}).content[0].text == "paid"
    assert call_tool("refund", {"amount": -5}).is_error
    succeeded, failed = (run["steps"] for run in workflow.list_runs())
    assert [step["function_calls"][0]["arguments"] for step in succeeded] == [{"amount": 5}]
    assert succeeded[0]["output_payload"]["content"][0]["text"] == "paid"
    assert [step["status"] for step in succeeded + failed] == ["success", "failed"]


def test_refused_call_does_not_reach_the_server(workflow, call_tool, executed_tools):
    workflow.set_policy(**MAX_AMOUNT_POLICY)
    with aether.run(**workflow.ids):
        call_tool("refund", {"amount": 5})
        with pytest.raises(aether.WorkflowGuardrailStop):
            call_tool("refund", {"amount": 500})
    assert executed_tools == [5]
    assert [step["status"] for step in workflow.list_steps("tool")] == ["success", "blocked"]


def test_limit_per_run_refuses_outside_a_run(workflow, call_tool, executed_tools):
    workflow.set_policy(**SINGLE_REFUND_POLICY)
    with pytest.raises(aether.WorkflowGuardrailStop):
        call_tool("refund", {"amount": 5})
    assert executed_tools == []


def test_session_that_was_open_before_instrument_is_checked(workflow, server):
    async def call_in_open_session():
        aether.uninstrument()
        async with mcp.Client(server) as client:
            aether.instrument(**workflow.ids)
            with pytest.raises(aether.WorkflowGuardrailStop):
                await client.session.call_tool("refund", {"amount": 500})

    workflow.set_policy(**MAX_AMOUNT_POLICY)
    asyncio.run(call_in_open_session())


def test_outage_passes_a_call_unchecked_if_the_mode_was_never_learned(workflow, call_tool, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", f"http://127.0.0.1:{find_free_port()}")
    with aether.run(**workflow.ids) as run:
        call_tool("refund", {"amount": 5})
        assert [step.get("unchecked") for step in run.get_steps()] == [True]


def test_call_that_asks_for_input_is_counted_once(workflow, server, call_tool, executed_tools):
    @server.tool()
    def confirm(context: Context) -> str | mcp.types.InputRequiredResult:
        executed_tools.append(context.request_state)
        return "confirmed" if context.request_state else mcp.types.InputRequiredResult(request_state="asked")

    workflow.set_policy(limits=[{"action": "confirm", "max_calls": 1}])
    with aether.run(**workflow.ids):
        call_tool("confirm", {})
    assert executed_tools == [None, "asked"]
    assert [step["status"] for step in workflow.list_steps("tool")] == ["success"]


@pytest.mark.parametrize("has_decorator", [False, True])
def test_call_that_a_model_client_checked_is_counted_once(
    workflow, models, call_tool, executed_tools, has_decorator
):
    def refund(amount):
        return call_tool("refund", {"amount": amount}).content[0].text

    execute_refund = aether.tool(refund) if has_decorator else refund
    workflow.set_policy(**SINGLE_REFUND_POLICY)
    models.replies += [make_turn(None, ("refund", {"amount": 5})), make_turn("Paid.")]
    with aether.run(**workflow.ids):
        ChatAgent(models.url, lambda _, arguments: execute_refund(**arguments)).respond()
    assert (executed_tools, len(workflow.list_steps("tool"))) == ([5], 1)


def test_one_approval_covers_a_model_call_and_its_tool_call_outside_a_run(
    workflow, models, call_tool, executed_tools
):
    workflow.set_policy(require_approval_actions=["refund"])
    workflow.resolve_approval_in_background("approve")
    models.replies += [make_turn(None, ("refund", {"amount": 5})), make_turn("Paid.")]
    ChatAgent(models.url, lambda name, arguments: call_tool(name, arguments).content[0].text).respond()
    assert (executed_tools, len(workflow.list_approvals())) == ([5], 1)


def test_server_tool_with_the_decorator_is_counted_once(workflow, server, call_tool, executed_tools):
    @server.tool()
    @aether.tool
    async def cancel(order: int, reason: str = "none") -> str:
        executed_tools.append(order)
        return "cancelled"

    workflow.set_policy(limits=[{"action": "cancel", "max_calls": 1}])
    with aether.run(**workflow.ids):
        call_tool("cancel", {"order": 7})
    assert (executed_tools, len(workflow.list_steps("tool"))) == ([7], 1)


@pytest.mark.parametrize(
    ("outer_name", "amounts", "expected_amounts"),
    [("refund", [500], []), ("refund", [5, 6], [5]), ("settle", [5, 6], [5])],
    ids=["changed_arguments", "second_call", "other_action"],
)
def test_enclosing_tool_covers_only_its_own_call(
    workflow, call_tool, executed_tools, outer_name, amounts, expected_amounts
):
    @aether.tool(outer_name)
    def call_server(amount):
        for server_amount in amounts:
            call_tool("refund", {"amount": server_amount})

    workflow.set_policy(**MAX_AMOUNT_POLICY, **SINGLE_REFUND_POLICY)
    with aether.run(**workflow.ids), pytest.raises(aether.WorkflowGuardrailStop):
        call_server(5)
    assert executed_tools == expected_amounts


class _ClientServer(AgentsServer):
    """OpenAI Agents has no in-process transport."""

    name = "billing"
    connect = cleanup = list_prompts = get_prompt = None

    def __init__(self, client):
        super().__init__()
        self._client = client

    async def list_tools(self, *_):
        return (await self._client.list_tools()).tools

    async def call_tool(self, tool_name, arguments, meta=None):
        return await self._client.call_tool(tool_name, arguments)


async def run_openai_agents(url, server):
    async with mcp.Client(server) as client:
        model = framework_agents.create_openai_agents_model(url)
        await agents.Runner.run(
            agents.Agent(name="support", model=model, mcp_servers=[_ClientServer(client)]), "Hi"
        )


async def run_pydantic_ai(url, server, prefix=None):
    toolset = MCPToolset(server).prefixed(prefix) if prefix else MCPToolset(server)
    await pydantic_ai.Agent(framework_agents.create_pydantic_ai_model(url), toolsets=[toolset]).run("Hi")


async def run_prefixed_pydantic_ai(url, server):
    await run_pydantic_ai(url, server, "billing")


async def run_langchain(url, server):
    async with MCPAdapter(server) as adapter:
        agent = create_agent(framework_agents.create_langchain_model(url), await adapter.list_tools())
        await agent.ainvoke({"messages": ["Hi"]})


@pytest.mark.parametrize(
    ("run_agent", "name"),
    [
        (run_openai_agents, "refund"),
        (run_pydantic_ai, "refund"),
        (run_langchain, "refund"),
        (run_prefixed_pydantic_ai, "billing_refund"),
    ],
)
def test_framework_call_of_a_server_tool_is_one_step(
    workflow, models, server, executed_tools, run_agent, name
):
    workflow.set_policy(limits=[{"action": name, "max_calls": 2}], allowed_tools=[name])
    models.replies += [make_turn(None, (name, {"amount": amount})) for amount in (-5, 5, 6, 7)]
    with suppress(aether.WorkflowGuardrailStop, ExceptionGroup):
        asyncio.run(run_agent(models.url, server))
    steps = [(step["name"], step["status"]) for step in workflow.list_steps("tool")]
    assert steps == [(name, "failed"), (name, "success"), (name, "blocked")]
    assert (executed_tools, len(workflow.list_runs())) == ([5], 1)


@pytest.mark.parametrize(
    ("policy", "expected_amounts"),
    [
        ({"blocked_actions": ["refund"]}, []),
        (MAX_AMOUNT_POLICY, [5, 6]),
        ({"limits": [{"action": "refund", "max_calls": 2}]}, [5, 6]),
        ({"limits": [{"action": name, "max_calls": 2} for name in ("refund", "billing_refund")]}, [5, 6]),
    ],
    ids=["block", "condition", "limit", "limits_on_both_names"],
)
def test_rule_on_the_server_name_stops_a_prefixed_tool(
    workflow, models, server, executed_tools, policy, expected_amounts
):
    workflow.set_policy(**policy)
    models.replies += [make_turn(None, ("billing_refund", {"amount": amount})) for amount in (5, 6, 500)]
    with pytest.raises(aether.WorkflowGuardrailStop):
        asyncio.run(run_prefixed_pydantic_ai(models.url, server))
    assert executed_tools == expected_amounts
    expected_steps = [("billing_refund", "success")] * len(expected_amounts) + [("billing_refund", "blocked")]
    assert [(step["name"], step["status"]) for step in workflow.list_steps("tool")] == expected_steps


@pytest.mark.parametrize("name", ["refund", "billing_refund"])
def test_prefixed_tool_needs_one_approval_under_either_name(
    api, workflow, models, server, executed_tools, name
):
    workflow.set_policy(
        require_approval_actions=[name], limits=[{"action": "billing_refund", "max_calls": 1}]
    )
    workflow.resolve_approval_in_background("approve")
    models.replies += [make_turn(None, ("billing_refund", {"amount": 5})), make_turn("Paid.")]
    asyncio.run(run_prefixed_pydantic_ai(models.url, server))
    assert (executed_tools, len(workflow.list_approvals())) == ([5], 1)
    (run,) = workflow.list_runs()
    run_url = "/workflows/{tenant_id}/{workflow_id}/runs/".format(**workflow.ids) + run["run_id"]
    assert api.get(run_url)["assessment"]["guardrail_result"]["violations"] == []


def test_prefixed_server_tool_with_the_decorator_is_counted_once(workflow, models, server, executed_tools):
    @server.tool()
    @aether.tool
    async def cancel(order: int, reason: str = "none") -> str:
        executed_tools.append(order)
        return "cancelled"

    workflow.set_policy(limits=[{"action": "cancel", "max_calls": 2}])
    models.replies += [make_turn(None, ("billing_cancel", {"order": order})) for order in (1, 2, 3)]
    with pytest.raises(aether.WorkflowGuardrailStop):
        asyncio.run(run_prefixed_pydantic_ai(models.url, server))
    assert executed_tools == [1, 2]
    assert [step["status"] for step in workflow.list_steps("tool")] == ["success", "success", "blocked"]
