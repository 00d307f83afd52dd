import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

import aether
import aether.langgraph
from aether._integrations import registry
from aether.langgraph import invoke
from support.graphs import ENTRY_POINTS, GRAPH_INPUT, THREAD_CONFIG, ainvoke, make_agent, make_tools

parametrize_entry_points = pytest.mark.parametrize("call", ENTRY_POINTS)


class VisitState(TypedDict):
    visited: Annotated[list, operator.add]


def make_sequential_graph(*nodes, **options):
    return StateGraph(VisitState).add_sequence(nodes).add_edge(START, nodes[0][0]).compile(**options)


def make_logging_node(name):
    def node(state):
        aether.log(name=f"in {name}")
        return {"visited": [name]}

    return node


def list_step_paths(run):
    """Return each step's path from the root of the run."""
    paths = {}
    for step in run["steps"]:
        paths[step["step_id"]] = f"{paths.get(step.get('parent_step_id'), '')}/{step['name']}"
    return list(paths.values())


@parametrize_entry_points
def test_nodes_routes_model_calls_and_tools_are_recorded(workflow, executed_tools, call):
    graph = make_agent([[("refund", {"amount": "50"})]], make_tools(executed_tools))
    result = call(graph, GRAPH_INPUT, THREAD_CONFIG, **workflow.ids, environment="prod")
    assert (result["messages"][-1].content, executed_tools) == ("done", ["refund"])
    (run,) = workflow.list_runs()
    turn = ["/agent", "/agent/ScriptedModel", "/agent/route"]
    assert list_step_paths(run) == [*turn, "/tools", "/tools/refund", *turn]
    assert (run["environment"], run["session_id"], run["status"]) == ("prod", "thread-1", "success")
    assert run["output_payload"]["messages"][-1] == {"role": "ai", "content": "done"}
    _, model, route, _, refund, *_, last = run["steps"]
    assert (model["model"], model["input_tokens"], model["cached_input_tokens"]) == ("gpt-4o", 100, 90)
    assert (route["decision_name"], route["decision_value"], last["decision_value"]) == (
        "agent",
        "tools",
        END,
    )
    assert refund["function_calls"][0]["arguments"] == {"amount": 50, "currency": "EUR"}
    assert refund["output_payload"] == "refunded 50"
    assert aether.current_run() is None


@pytest.mark.parametrize("call", [invoke, ainvoke])
def test_parallel_branches_and_subgraphs_keep_their_own_steps(workflow, call):
    graph = StateGraph(VisitState).add_node("left", make_logging_node("left"))
    graph.add_node("right", make_sequential_graph(("inner", make_logging_node("inner"))))
    graph.add_conditional_edges(START, lambda state: [Send("left", state), Send("left", state), "right"])
    call(graph.compile(), {"visited": []}, **workflow.ids)
    (run,) = workflow.list_runs()
    left = ["/left", "/left", "/left/in left", "/left/in left"]
    assert sorted(list_step_paths(run)) == [
        *left,
        "/right",
        "/right/inner",
        "/right/inner/in inner",
        "/route",
    ]
    assert run["steps"][0]["decision_value"] == "left,right"
    assert len({step["parent_step_id"] for step in run["steps"] if step["name"] == "in left"}) == 2


def test_route_is_recorded_as_its_target_node(workflow):
    graph = StateGraph(VisitState).add_node("check", make_logging_node("check")).add_edge(START, "check")
    graph.add_node("review", lambda state: Command(goto="pay")).add_node("pay", make_logging_node("pay"))
    graph.add_conditional_edges("check", lambda state: True, {True: "review", False: END})
    invoke(graph.compile(), {"visited": []}, **workflow.ids)
    by_edge, by_command = workflow.list_steps("system")
    assert (by_edge["decision_value"], by_edge["candidate_actions"]) == ("review", [END, "review"])
    assert (by_command["decision_name"], by_command["decision_value"]) == ("review", "pay")


def test_command_to_the_parent_graph_is_not_recorded_as_a_failure(workflow):
    inner = make_sequential_graph(("leave", lambda state: Command(goto="pay", graph=Command.PARENT)))
    graph = StateGraph(VisitState).add_node("inner", inner).add_node("pay", make_logging_node("pay"))
    invoke(graph.add_edge(START, "inner").compile(), {"visited": []}, **workflow.ids)
    assert {step["status"] for step in workflow.list_runs()[0]["steps"]} == {"success"}
    assert [step["decision_value"] for step in workflow.list_steps("system")] == ["pay"]


def test_tasks_and_retrievers_of_the_functional_api_are_recorded(workflow):
    class EmptyRetriever(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return []

    @task
    def find_documents(query):
        return EmptyRetriever().invoke(query)

    @entrypoint()
    def answer_query(query):
        return find_documents(query).result()

    assert invoke(answer_query, "why", **workflow.ids) == []
    assert list_step_paths(workflow.list_runs()[0]) == [
        "/answer_query",
        "/answer_query/find_documents",
        "/answer_query/find_documents/EmptyRetriever",
    ]


def test_log_in_an_unwrapped_graph_is_recorded_in_the_open_run(workflow):
    async def main():
        aether.init(**workflow.ids)
        await make_sequential_graph(("plan", make_logging_node("plan"))).ainvoke({"visited": []})
        return await aether.aguardrail(open_browser=False)

    assert asyncio.run(main()).assessed
    assert list_step_paths(workflow.list_runs()[0]) == ["/in plan"]


def test_without_a_workflow_the_graph_joins_the_open_run(workflow):
    graph = make_sequential_graph(("plan", make_logging_node("plan")))
    with aether.run(**workflow.ids), aether.step("request"):
        invoke(graph, {"visited": []})
        aether.log(name="after")
    assert list_step_paths(workflow.list_runs()[0]) == [
        "/request",
        "/request/plan",
        "/request/plan/in plan",
        "/request/after",
    ]
    with pytest.raises(TypeError, match="workflow_id"):
        invoke(graph, {"visited": []})


def test_nested_invoke_with_a_workflow_id_opens_a_separate_run(workflow):
    inner = make_sequential_graph(("inner", make_logging_node("inner")))
    invoke(
        make_sequential_graph(("outer", lambda state: invoke(inner, state, **workflow.ids))),
        {"visited": []},
        **workflow.ids,
    )
    assert [list_step_paths(run) for run in workflow.list_runs()] == [
        ["/outer"],
        ["/inner", "/inner/in inner"],
    ]


def test_concurrent_invocations_are_isolated(workflow):
    async def node(state):
        await asyncio.sleep(0)
        aether.log(name=state["visited"][0])
        return {}

    async def main():
        graph = make_sequential_graph(("node", node))
        await asyncio.gather(
            *(
                aether.langgraph.ainvoke(graph, {"visited": [run_id]}, **workflow.ids, run_id=run_id)
                for run_id in "ab"
            )
        )

    asyncio.run(main())
    assert {run["run_id"]: list_step_paths(run)[1] for run in workflow.list_runs()} == {
        "a": "/node/a",
        "b": "/node/b",
    }


@parametrize_entry_points
def test_an_interrupt_is_a_pause_linked_to_its_resumption(workflow, call):
    ask = make_sequential_graph(("ask", lambda state: {"visited": [interrupt("sure?")]}))
    graph = make_sequential_graph(("review", ask), checkpointer=InMemorySaver())
    call(graph, {"visited": []}, THREAD_CONFIG, **workflow.ids)
    assert call(graph, Command(resume="yes"), THREAD_CONFIG, **workflow.ids) == {"visited": ["yes"]}
    paused, resumed = workflow.list_runs()
    assert [activity["status"] for activity in (paused, *paused["steps"])] == ["paused"] * 3
    assert (paused.get("error"), resumed["status"], resumed["resumes_run_id"]) == (
        None,
        "success",
        paused["run_id"],
    )


def test_a_breakpoint_is_a_pause_unless_it_is_resumed_in_the_same_run(workflow):
    graph = make_sequential_graph(
        ("pay", make_logging_node("pay")), checkpointer=InMemorySaver(), interrupt_before=["pay"]
    )
    invoke(graph, {"visited": []}, THREAD_CONFIG, **workflow.ids)
    with aether.run(**workflow.ids):
        invoke(graph, {"visited": []}, THREAD_CONFIG)
        invoke(graph, None, THREAD_CONFIG)
    assert [(run["status"], run.get("resumes_run_id")) for run in workflow.list_runs()] == [
        ("paused", None),
        ("success", None),
    ]


@parametrize_entry_points
def test_an_error_reaches_the_caller_and_fails_the_run(workflow, call):
    @tool
    def lookup():
        """Fail."""
        raise KeyError("no such order")

    with pytest.raises(KeyError, match="no such order"):
        call(make_agent([[("lookup", {})]], [lookup]), GRAPH_INPUT, **workflow.ids)
    (run,) = workflow.list_runs()
    assert [activity["status"] for activity in (run, *run["steps"][-2:])] == ["failed"] * 3


def test_cancellation_is_recorded_and_raised_again(workflow):
    async def main():
        started = asyncio.Event()

        async def wait_forever(state):
            started.set()
            await asyncio.Event().wait()

        graph_task = asyncio.create_task(
            aether.langgraph.ainvoke(
                make_sequential_graph(("hang", wait_forever)), {"visited": []}, **workflow.ids
            )
        )
        await started.wait()
        graph_task.cancel()
        await graph_task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert [run["status"] for run in workflow.list_runs()] == ["cancelled"]


def test_stream_run_is_not_current_in_the_consumer_and_is_stored_when_closed_early(workflow):
    graph = make_sequential_graph(("one", make_logging_node("one")), ("two", make_logging_node("two")))
    chunks = aether.langgraph.stream(graph, {"visited": []}, **workflow.ids)
    assert (next(chunks), aether.current_run()) == ({"one": {"visited": ["one"]}}, None)
    chunks.close()
    assert [(run["status"], list_step_paths(run)) for run in workflow.list_runs()] == [
        ("cancelled", ["/one", "/one/in one"])
    ]


def test_caller_config_is_used_and_not_mutated(workflow, executed_tools):
    class CountingHandler(UsageMetadataCallbackHandler):
        def on_llm_end(self, response, **_):
            executed_tools.append("counted")

    config = {"callbacks": [CountingHandler()], "metadata": {"team": "a"}}
    invoke(make_agent([], make_tools(executed_tools)), GRAPH_INPUT, config, **workflow.ids)
    assert (executed_tools, len(config["callbacks"]), config["metadata"]) == (["counted"], 1, {"team": "a"})


@parametrize_entry_points
def test_graph_runs_unchecked_with_monitoring_disabled(workflow, executed_tools, call, monkeypatch):
    workflow.set_policy(blocked_actions=["refund"])
    monkeypatch.setenv("AETHER_MONITORING_ENABLED", "false")
    registry.uninstall_integrations()
    call(make_agent([[("refund", {"amount": 5})]], make_tools(executed_tools)), GRAPH_INPUT, **workflow.ids)
    assert (executed_tools, workflow.list_runs()) == (["refund"], [])


def test_error_after_a_pause_marks_the_run_failed(workflow):
    graph = StateGraph(dict).add_node("ask", lambda _: interrupt("sure?")).add_edge(START, "ask")
    with pytest.raises(KeyError), aether.run(**workflow.ids):
        aether.langgraph.invoke(graph.compile(InMemorySaver()), GRAPH_INPUT, THREAD_CONFIG)["answer"]
    assert workflow.list_runs()[0]["status"] == "failed"


def test_closing_the_stream_at_an_interrupt_marks_the_run_paused(workflow):
    graph = StateGraph(dict).add_node("ask", lambda _: interrupt("sure?")).add_edge(START, "ask")
    chunks = aether.langgraph.stream(
        graph.compile(InMemorySaver()), GRAPH_INPUT, THREAD_CONFIG, **workflow.ids
    )
    assert "__interrupt__" in next(chunks)
    chunks.close()
    assert workflow.list_runs()[0]["status"] == "paused"
