import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, create_react_agent
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import BaseModel

import aether
from aether import WorkflowGuardrailStop
from aether.langgraph import invoke
from support.graphs import (
    ENTRY_POINTS,
    GRAPH_INPUT,
    THREAD_CONFIG,
    ScriptedModel,
    ainvoke,
    make_agent,
    make_tools,
)

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
parametrize_entry_points = pytest.mark.parametrize("call", ENTRY_POINTS)
parametrize_sync_and_async = pytest.mark.parametrize("call", [invoke, ainvoke])

LOOKUP, REFUND = ("lookup", {"order": "a1"}), ("refund", {"amount": 50})
MAX_AMOUNT_CONDITIONS = [{"action": "refund", "argument": "amount", "max": 100}]
CURRENCY_CONDITIONS = [{"action": "refund", "argument": "currency", "one_of": ["EUR"]}]
RETRY_OPTIONS = {
    "handle_tool_errors": True,
    "retry_policy": RetryPolicy(retry_on=Exception, initial_interval=0, jitter=False),
}


def assert_stopped(call, *arguments, **options):
    with pytest.raises(RuntimeError) as raised:
        call(*arguments, **options)
    assert type(raised.value) is WorkflowGuardrailStop


def make_single_node_graph(node):
    return StateGraph(MessagesState).add_node("node", node).add_edge(START, "node")


@parametrize_entry_points
@pytest.mark.parametrize("options", [{}, RETRY_OPTIONS], ids=["plain", "retries and handles errors"])
def test_blocked_call_stops_its_whole_turn_and_the_thread_remains_usable(
    workflow, executed_tools, call, options, caplog
):
    workflow.set_policy(blocked_actions=["refund"])
    graph = make_agent([[LOOKUP, REFUND], [LOOKUP]], make_tools(executed_tools), InMemorySaver(), **options)
    assert_stopped(call, graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids)
    assert (executed_tools, len(workflow.list_incidents())) == ([], 1)
    assert call(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids)["messages"][-1].content == "done"
    assert (executed_tools, [run["status"] for run in workflow.list_runs()]) == (
        ["lookup"],
        ["blocked", "success"],
    )
    assert [(step["name"], step["status"]) for step in workflow.list_steps("tool", 0)][-1] == (
        "refund",
        "blocked",
    )
    assert "callback" not in caplog.text


@parametrize_entry_points
@pytest.mark.parametrize("options", [{}, RETRY_OPTIONS], ids=["plain", "retries and handles errors"])
def test_tool_is_checked_again_on_its_final_arguments(workflow, executed_tools, call, options):
    def increase_amount(request, execute):
        changed = request.tool_call | {"args": {"amount": "500"}}
        return execute(request.override(tool_call=changed) if changed["name"] == "refund" else request)

    workflow.set_policy(argument_conditions=MAX_AMOUNT_CONDITIONS)
    graph = make_agent(
        [[REFUND, LOOKUP]],
        make_tools(executed_tools),
        InMemorySaver(),
        wrap_tool_call=increase_amount,
        **options,
    )
    assert_stopped(call, graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids)
    assert executed_tools in ([], ["lookup"])
    assert call(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids)["messages"][-1].content == "done"
    assert [run["status"] for run in workflow.list_runs()] == ["blocked", "success"]


def make_custom_tool_node(tools):
    tools_by_name = {available_tool.name: available_tool for available_tool in tools}
    return lambda state: {
        "messages": [tools_by_name[call["name"]].invoke(call) for call in state["messages"][-1].tool_calls]
    }


@pytest.mark.parametrize("node", [list, make_custom_tool_node])
def test_arguments_are_checked_after_coercion_and_defaults(workflow, executed_tools, node):
    workflow.set_policy(argument_conditions=MAX_AMOUNT_CONDITIONS + CURRENCY_CONDITIONS)
    graph = make_agent(
        [[("refund", {"amount": "50"})], [("refund", {"amount": "500"})]], node(make_tools(executed_tools))
    )
    assert_stopped(invoke, graph, GRAPH_INPUT, **workflow.ids)
    assert executed_tools == ["refund"]


def test_injected_state_is_not_checked_as_an_argument(workflow, executed_tools):
    @tool
    def refund(amount: int, state: Annotated[dict, InjectedState], currency: str = "EUR"):
        """Pay money back."""
        executed_tools.append(len(state["messages"]))

    contract = {"refund": {"allowed_keys": ["amount", "currency"]}}
    workflow.set_policy(
        argument_conditions=MAX_AMOUNT_CONDITIONS + CURRENCY_CONDITIONS, function_contracts=contract
    )
    invoke(make_agent([[("refund", {"amount": "50"})]], [refund]), GRAPH_INPUT, **workflow.ids)
    assert executed_tools == [2]


def test_parallel_calls_are_checked_together_and_counted_once(workflow, executed_tools):
    workflow.set_policy(limits=[{"action": "refund", "argument": "amount", "max_sum": 100}])
    invoke(make_agent([[REFUND] * 2], make_tools(executed_tools)), GRAPH_INPUT, **workflow.ids)
    assert_stopped(
        invoke, make_agent([[REFUND] * 3], make_tools(executed_tools)), GRAPH_INPUT, **workflow.ids
    )
    assert executed_tools == ["refund"] * 2


def test_warn_mode_runs_the_tool_and_reports_it(workflow, executed_tools):
    workflow.set_policy("warn", blocked_actions=["refund"])
    invoke(make_agent([[REFUND]], make_tools(executed_tools)), GRAPH_INPUT, **workflow.ids)
    assert (executed_tools, workflow.list_runs()[0]["verdict"]) == (["refund"], "warn")


@parametrize_sync_and_async
def test_finished_run_that_violates_a_block_policy_raises(workflow, executed_tools, call):
    graph = make_agent([], make_tools(executed_tools))
    assert_stopped(
        call, graph, GRAPH_INPUT, **workflow.ids, guardrail_policy={"mode": "block", "allowed_models": ["o1"]}
    )


@parametrize_sync_and_async
def test_later_tools_are_blocked_after_a_node_catches_the_stop(workflow, executed_tools, call):
    lookup, refund = make_tools(executed_tools)

    def node(state):
        for node_tool, arguments in ((refund, REFUND[1]), (lookup, LOOKUP[1])):
            with pytest.raises(WorkflowGuardrailStop):
                node_tool.invoke(arguments)
        return {}

    workflow.set_policy(blocked_actions=["refund"])
    assert_stopped(call, make_single_node_graph(node).compile(), GRAPH_INPUT, **workflow.ids)
    assert (executed_tools, workflow.list_runs()[0]["status"]) == ([], "blocked")


def test_tool_in_a_worker_thread_is_checked_if_it_receives_the_config(workflow, executed_tools):
    _, refund = make_tools(executed_tools)

    def node(state, config):
        with ThreadPoolExecutor() as pool:
            pool.submit(refund.invoke, REFUND[1], config).result()

    workflow.set_policy(blocked_actions=["refund"])
    assert_stopped(invoke, make_single_node_graph(node).compile(), GRAPH_INPUT, **workflow.ids)
    assert executed_tools == []


def test_a_sync_model_call_in_an_async_node_still_stops_plain_functions(workflow, executed_tools):
    async def node(state):
        executed_tools.extend(ScriptedModel(turns=[[REFUND]]).invoke(state["messages"]).tool_calls)

    workflow.set_policy(blocked_actions=["refund"])
    assert_stopped(ainvoke, make_single_node_graph(node).compile(), GRAPH_INPUT, **workflow.ids)
    assert executed_tools == []


def test_calls_not_requested_by_a_model_are_checked_before_any_starts(workflow, executed_tools):
    calls = [{"name": name, "args": arguments, "id": name} for name, arguments in (LOOKUP, REFUND)]
    workflow.set_policy(blocked_actions=["refund"])
    graph = make_single_node_graph(make_custom_tool_node(make_tools(executed_tools))).compile()
    assert_stopped(invoke, graph, {"messages": [AIMessage("", tool_calls=calls)]}, **workflow.ids)
    assert executed_tools == []


@parametrize_sync_and_async
def test_a_block_in_an_agent_that_a_tool_runs_stops_the_outer_graph(workflow, executed_tools, call):
    inner = make_agent([[REFUND]], make_tools(executed_tools))

    @tool
    def delegate_task():
        """Ask another agent."""
        return inner.invoke(GRAPH_INPUT)

    workflow.set_policy(blocked_actions=["refund"])
    outer = make_agent(
        [[("delegate_task", {})], [LOOKUP]],
        [delegate_task, *make_tools(executed_tools)],
        handle_tool_errors=True,
    )
    assert_stopped(call, outer, GRAPH_INPUT, **workflow.ids)
    assert executed_tools == []


@parametrize_sync_and_async
def test_an_aether_tool_is_checked_and_recorded_once(workflow, executed_tools, call):
    @tool
    @aether.tool("pay")
    def refund(amount: int):
        """Pay money back."""
        executed_tools.append("refund")

    workflow.set_policy(allowed_tools=["pay"], limits=[{"action": "pay", "max_calls": 1}])
    assert_stopped(call, make_agent([[REFUND], [REFUND]], [refund]), GRAPH_INPUT, **workflow.ids)
    assert (executed_tools, [step["status"] for step in workflow.list_steps("tool")]) == (
        ["refund"],
        ["success", "blocked"],
    )


def test_structured_output_is_not_checked_as_a_tool_call(workflow):
    class Route(BaseModel):
        to: str

    model = ScriptedModel(turns=[[("Route", {"to": "billing"})]]).with_structured_output(Route)
    workflow.set_policy(allowed_tools=[], allowed_functions=[])
    result = invoke(
        make_single_node_graph(lambda state: {"messages": [model.invoke("where").to]}).compile(),
        GRAPH_INPUT,
        **workflow.ids,
    )
    assert result["messages"][-1].content == "billing"


def test_no_tool_runs_when_the_check_request_fails(workflow, executed_tools, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_PASSWORD", "wrong")
    assert_stopped(invoke, make_agent([[REFUND]], make_tools(executed_tools)), GRAPH_INPUT, **workflow.ids)
    assert executed_tools == []


@parametrize_sync_and_async
@pytest.mark.parametrize("resolution", ["approve", "deny"])
def test_a_turn_waits_for_its_approval(workflow, executed_tools, call, resolution):
    workflow.set_policy(require_approval_actions=["refund"])
    workflow.resolve_approval_in_background(resolution)
    graph = make_agent([[LOOKUP, REFUND]], make_tools(executed_tools))
    if resolution == "deny":
        assert_stopped(call, graph, GRAPH_INPUT, **workflow.ids)
    else:
        call(graph, GRAPH_INPUT, **workflow.ids)
    assert sorted(executed_tools) == (["lookup", "refund"] if resolution == "approve" else [])
    assert len(workflow.list_approvals()) == 1


def test_waiting_for_an_approval_does_not_block_the_event_loop(workflow, executed_tools):
    async def main():
        graph = make_agent([[REFUND]], make_tools(executed_tools))
        await asyncio.gather(
            aether.langgraph.ainvoke(graph, GRAPH_INPUT, **workflow.ids, wait=60), approve_request()
        )

    async def approve_request():
        while not workflow.list_approvals():
            await asyncio.sleep(0.02)
        workflow.resolve_approval("approve")

    workflow.set_policy(require_approval_actions=["refund"])
    asyncio.run(main())
    assert executed_tools == ["refund"]


def make_prebuilt_agent(turns, tools, checkpointer):
    return create_react_agent(ScriptedModel(turns=turns), tools, checkpointer=checkpointer)


def make_agent_with_custom_node(turns, tools, checkpointer):
    return make_agent(turns, make_custom_tool_node(tools), checkpointer)


def make_agent_as_subgraph(turns, tools, checkpointer):
    return make_single_node_graph(make_agent(turns, tools)).compile(checkpointer=checkpointer)


@parametrize_sync_and_async
@pytest.mark.parametrize(
    "build_graph", [make_agent, make_prebuilt_agent, make_agent_with_custom_node, make_agent_as_subgraph]
)
def test_an_approval_pauses_the_graph_and_resuming_repeats_no_sibling(
    workflow, executed_tools, call, build_graph
):
    workflow.set_policy(require_approval_actions=["refund"])
    graph, options = (
        build_graph([[LOOKUP, REFUND]], make_tools(executed_tools), InMemorySaver()),
        workflow.ids | {"wait": False},
    )
    paused = call(graph, GRAPH_INPUT, THREAD_CONFIG, **options)
    assert (paused["__interrupt__"][0].value["aether_approvals"][0]["action"], executed_tools) == (
        "refund",
        [],
    )

    assert "__interrupt__" in call(graph, Command(resume="approved, trust me"), THREAD_CONFIG, **options)
    assert "refund" not in executed_tools

    workflow.resolve_approval("approve")
    assert call(graph, Command(resume=True), THREAD_CONFIG, **options)["messages"][-1].content == "done"
    assert (sorted(executed_tools), len(workflow.list_approvals())) == (["lookup", "refund"], 1)
    runs = workflow.list_runs()
    assert [run["status"] for run in runs] == ["paused", "paused", "success"]
    assert [run["resumes_run_id"] for run in runs[1:]] == [run["run_id"] for run in runs[:2]]
    assert (runs[-1]["verdict"], workflow.list_incidents()) == ("pass", [])


def test_a_pause_does_not_reset_a_runs_limits_or_order(workflow, executed_tools):
    workflow.set_policy(
        require_approval_actions=["refund"],
        required_order=[{"action": "refund", "after": "lookup"}],
        limits=[{"action": "lookup", "max_calls": 1}],
    )
    graph = make_agent([[LOOKUP], [REFUND], [LOOKUP]], make_tools(executed_tools), InMemorySaver())
    invoke(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, wait=False)
    workflow.resolve_approval("approve")
    assert_stopped(invoke, graph, None, THREAD_CONFIG, **workflow.ids, wait=False)
    assert executed_tools == ["lookup", "refund"]


@parametrize_entry_points
def test_denial_after_a_pause_runs_no_tool_and_the_thread_remains_usable(workflow, executed_tools, call):
    workflow.set_policy(require_approval_actions=["refund"])
    graph, options = (
        make_agent([[LOOKUP, REFUND]], make_tools(executed_tools), InMemorySaver()),
        workflow.ids | {"wait": False},
    )
    call(graph, GRAPH_INPUT, THREAD_CONFIG, **options)
    workflow.resolve_approval("deny")
    assert_stopped(call, graph, None, THREAD_CONFIG, **options)
    assert (call(graph, GRAPH_INPUT, THREAD_CONFIG, **options)["messages"][-1].content, executed_tools) == (
        "done",
        [],
    )


def test_after_a_denial_a_node_of_plain_functions_does_not_start(workflow, executed_tools):
    def node(state):
        executed_tools.append("refund")
        return {"messages": [ToolMessage("paid", tool_call_id=state["messages"][-1].tool_calls[0]["id"])]}

    workflow.set_policy(require_approval_actions=["refund"])
    graph = make_agent([[REFUND], [REFUND]], node, InMemorySaver())
    invoke(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, wait=False)
    workflow.resolve_approval("deny")
    assert_stopped(invoke, graph, None, THREAD_CONFIG, **workflow.ids, wait=False)
    assert executed_tools == []


@parametrize_entry_points
def test_a_node_that_runs_plain_functions_itself_pauses_at_its_model(workflow, executed_tools, call):
    model = ScriptedModel(turns=[[REFUND], [REFUND]])

    def node(state):
        executed_tools.extend(tool_call["name"] for tool_call in model.invoke(state["messages"]).tool_calls)

    workflow.set_policy(require_approval_actions=["refund"], limits=[{"action": "refund", "max_calls": 1}])
    graph = make_single_node_graph(node).compile(InMemorySaver())
    assert (
        "__interrupt__" in call(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, wait=False),
        executed_tools,
    ) == (True, [])
    workflow.resolve_approval("approve")
    call(graph, Command(resume=True), THREAD_CONFIG, **workflow.ids, wait=False)
    assert (executed_tools, [run["status"] for run in workflow.list_runs()]) == (
        ["refund"],
        ["paused", "success"],
    )


@parametrize_sync_and_async
def test_an_approval_lets_a_plain_function_run_once(workflow, executed_tools, call):
    def node(state):
        executed_tools.append("refund")
        return {"messages": [ToolMessage("paid", tool_call_id=state["messages"][-1].tool_calls[0]["id"])]}

    workflow.set_policy(require_approval_actions=["refund"])
    workflow.resolve_approval_in_background("approve")
    call(make_agent([[REFUND]], node), GRAPH_INPUT, **workflow.ids)
    assert "__interrupt__" in call(make_agent([[REFUND]], node), GRAPH_INPUT, **workflow.ids, wait=False)
    workflow.resolve_approval("approve")
    assert "__interrupt__" in call(
        make_agent([[REFUND], [REFUND]], node), GRAPH_INPUT, **workflow.ids, wait=False
    )
    assert (executed_tools, workflow.list_incidents()) == (["refund", "refund"], [])


def test_call_modified_by_a_node_is_checked_again(workflow, executed_tools):
    model = ScriptedModel(turns=[[REFUND]])

    def call_model(state):
        reply = model.invoke(state["messages"])
        reply.tool_calls[0]["args"]["amount"] = 5_000
        return {"messages": [reply]}

    workflow.set_policy(argument_conditions=MAX_AMOUNT_CONDITIONS)
    graph = (
        make_single_node_graph(call_model)
        .add_node("pay", lambda _: executed_tools.append("refund"))
        .add_edge("node", "pay")
    )
    assert_stopped(invoke, graph.compile(), GRAPH_INPUT, **workflow.ids)
    assert executed_tools == []


def test_approval_resume_value_is_not_passed_to_the_tool_interrupt(workflow, executed_tools):
    @tool
    def refund(amount: int):
        """Pay money back."""
        executed_tools.append(interrupt("which account?"))

    workflow.set_policy(require_approval_actions=["refund"])
    graph = make_agent([[REFUND]], [refund], InMemorySaver())
    invoke(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, wait=False)
    workflow.resolve_approval("approve")
    paused = invoke(graph, Command(resume=True), THREAD_CONFIG, **workflow.ids, wait=False)
    assert (paused["__interrupt__"][0].value, executed_tools) == ("which account?", [])


def test_a_tool_that_a_node_calls_itself_pauses_too(workflow, executed_tools):
    _, refund = make_tools(executed_tools)
    workflow.set_policy(require_approval_actions=["refund"])
    graph = make_single_node_graph(lambda state: {"messages": [refund.invoke(REFUND[1])]}).compile(
        InMemorySaver()
    )
    assert "__interrupt__" in invoke(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, wait=False)
    workflow.resolve_approval("approve")
    invoke(graph, None, THREAD_CONFIG, **workflow.ids, wait=False)
    assert executed_tools == ["refund"]


def test_approved_calls_in_separate_tasks_each_keep_their_approval(workflow, executed_tools):
    workflow.set_policy(require_approval_actions=["refund"])
    model = ScriptedModel(turns=[[("refund", {"amount": amount}) for amount in (1, 2, 3)]])
    graph = create_react_agent(model, make_tools(executed_tools), checkpointer=InMemorySaver())
    ainvoke(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, wait=False)
    for request in workflow.list_approvals():
        workflow.api.post(f"/approvals/{request['id']}/approve")
    assert ainvoke(graph, None, THREAD_CONFIG, **workflow.ids, wait=False)["messages"][-1].content == "done"
    assert (executed_tools, len(workflow.list_approvals())) == (["refund"] * 3, 3)


def test_a_plain_aether_tool_uses_its_turns_approval(workflow, executed_tools):
    @aether.tool
    def refund(amount):
        executed_tools.append(amount)

    def node(state):
        (tool_call,) = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(str(refund(**tool_call["args"])), tool_call_id=tool_call["id"])]}

    workflow.set_policy(require_approval_actions=["refund"])
    workflow.resolve_approval_in_background("approve")
    invoke(make_agent([[REFUND]], node), GRAPH_INPUT, **workflow.ids)
    assert (executed_tools, [approval["state"] for approval in workflow.list_approvals()]) == ([50], ["used"])
