"""`aether.instrument` records and checks the agents of each framework, with no wrapper."""

import asyncio
import inspect
import subprocess
import sys
from contextlib import nullcontext
from contextvars import Context
from functools import partial

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel as ScriptedModel

import aether
import aether.langgraph
import aether.openai_agents
from aether._transport.worker import DeliveryWorker
from support import framework_agents
from support.framework_agents import MODEL, PROMPT, RUNNERS
from support.guarded_runs import MAX_AMOUNT_POLICY
from support.model_server import MODEL_SUFFIX, make_json_reply, make_turn
from support.supabase import find_free_port

SINGLE_REFUND_POLICY = {"limits": [{"action": "refund", "max_calls": 1}], "allowed_tools": ["refund"]}
every_mode = pytest.mark.parametrize(
    "run_agent",
    [*((name, mode) for name in RUNNERS for mode in ("sync", "async", "stream")), ("langchain", "astream")],
    ids="-".join,
    indirect=True,
)


class Answer(BaseModel):
    text: str


@pytest.fixture(autouse=True)
def _instrument(workflow):
    aether.instrument(**workflow.ids)


@pytest.fixture
def refund(executed_tools):
    def refund(amount: int) -> str:
        executed_tools.append(amount)
        return "paid"

    return refund


@pytest.fixture(params=[(name, "async") for name in RUNNERS], ids="-".join)
def run_agent(request, models):
    """Takes the tool functions, and the arguments of a refund for each turn that precedes the answer."""
    name, mode = request.param

    def run_agent(functions, *amounts):
        models.replies.clear()
        models.replies += [make_turn(None, ("refund", {"amount": amount})) for amount in amounts]
        models.replies.append(make_turn("Paid."))
        return RUNNERS[name](mode, models.url, functions)

    return run_agent


@every_mode
def test_invocation_is_one_run_with_one_step_per_call(workflow, run_agent, refund, executed_tools):
    workflow.set_policy(**SINGLE_REFUND_POLICY)
    assert run_agent([refund], "5") == "Paid."
    assert executed_tools == [5]
    assert aether.current_run() is None
    (run,) = workflow.list_runs()
    assert (run["agent_name"], run["status"], run["verdict"]) == ("support", "success", "pass")
    model_steps = [step for step in run["steps"] if step["kind"] == "llm"]
    usage = [(step["model"], step["input_tokens"], step["output_tokens"]) for step in model_steps]
    assert usage == [(MODEL + MODEL_SUFFIX, 100, 10)] * 2
    (step,) = [step for step in run["steps"] if step["kind"] == "tool"]
    assert (step["function_calls"][0]["arguments"], step["output_payload"]) == ({"amount": 5}, "paid")
    assert step["check_id"]


@every_mode
def test_refused_call_stops_its_whole_turn(workflow, run_agent, models, refund, executed_tools, request):
    workflow.set_policy(**MAX_AMOUNT_POLICY)
    name, mode = request.node.callspec.params["run_agent"]
    models.replies.append(make_turn(None, ("refund", {"amount": 5}), ("refund", {"amount": 500})))
    with pytest.raises(aether.WorkflowGuardrailStop, match="refund did not run"):
        RUNNERS[name](mode, models.url, [refund])
    assert (executed_tools, len(models.requests)) == ([], 1)
    assert [run["status"] for run in workflow.list_runs()] == ["blocked"]


@pytest.mark.parametrize("decorate", [lambda function: function, aether.tool], ids=["plain", "aether_tool"])
def test_invocations_join_the_open_run_and_share_its_limit(
    workflow, run_agent, refund, executed_tools, decorate
):
    workflow.set_policy(limits=[{"action": "refund", "max_calls": 2}])
    with aether.run(**workflow.ids):
        run_agent([decorate(refund)], 1)
        with pytest.raises(aether.WorkflowGuardrailStop):
            run_agent([decorate(refund)], 2, 3)
    assert executed_tools == [1, 2]
    assert len(workflow.list_runs()) == 1
    assert [step["status"] for step in workflow.list_steps("tool")] == ["success", "success", "blocked"]


@pytest.mark.parametrize(("factor", "expected_amounts"), [(1, [5]), (2, [10]), (100, [])])
def test_tool_that_calls_its_decorated_namesake_is_one_step(
    workflow, run_agent, refund, executed_tools, factor, expected_amounts
):
    def forward_call(amount: int) -> str:
        return aether.tool(refund)(amount * factor)

    forward_call.__name__ = "refund"
    workflow.set_policy(**SINGLE_REFUND_POLICY, **MAX_AMOUNT_POLICY)
    with nullcontext() if expected_amounts else pytest.raises(aether.WorkflowGuardrailStop):
        run_agent([forward_call], 5)
    assert (executed_tools, len(workflow.list_steps("tool"))) == (expected_amounts, 1)


def test_agent_in_an_empty_context_obeys_the_open_run_if_no_workflow_was_named(
    workflow, run_agent, refund, executed_tools
):
    aether.uninstrument()
    aether.instrument(tenant_id=workflow.ids["tenant_id"])
    workflow.set_policy(**MAX_AMOUNT_POLICY)
    with aether.run(**workflow.ids), pytest.raises(aether.WorkflowGuardrailStop):
        Context().run(run_agent, [refund], 500)
    assert executed_tools == []


def test_one_approval_covers_the_call(workflow, run_agent, refund, executed_tools):
    workflow.set_policy(require_approval_actions=["refund"])
    workflow.resolve_approval_in_background("approve")
    run_agent([refund], 5)
    assert (executed_tools, len(workflow.list_approvals())) == ([5], 1)


def test_outage_refuses_if_the_mode_was_block(workflow, run_agent, refund, executed_tools, monkeypatch):
    workflow.set_policy()
    run_agent([refund], 1)
    unreachable_client = aether.Client(f"http://127.0.0.1:{find_free_port()}", "agent", "none")
    monkeypatch.setattr(DeliveryWorker, "get_client", lambda _: unreachable_client)
    with pytest.raises(aether.WorkflowGuardrailStop, match="could not be checked"):
        run_agent([refund], 2)
    assert executed_tools == [1]


def test_outage_passes_calls_unchecked_if_the_mode_was_never_learned(
    workflow, run_agent, refund, executed_tools, monkeypatch
):
    monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", f"http://127.0.0.1:{find_free_port()}")
    with aether.run(**workflow.ids) as run:
        run_agent([refund], 5)
        assert [step.get("unchecked") for step in run.get_steps() if step["kind"] == "tool"] == [True]
    assert executed_tools == [5]


def test_agent_runs_without_a_deployment(run_agent, refund, executed_tools, monkeypatch):
    monkeypatch.delenv("AETHER_MONITORING_DASHBOARD_URL")
    monkeypatch.setenv("VERCEL", "1")
    assert (run_agent([refund], 5), executed_tools) == ("Paid.", [5])


def test_uninstrument_ends_recording_and_checks(workflow, run_agent, refund, executed_tools):
    workflow.set_policy(blocked_actions=["refund"])
    aether.uninstrument()
    with aether.run(**workflow.ids) as run:
        run_agent([refund], 5)
        assert (run.get_steps(), executed_tools) == ([], [5])


def test_agent_that_outlives_its_run_obeys_that_policy(workflow, run_agent, refund, executed_tools):
    with aether.run(
        "other", workflow.ids["tenant_id"], guardrail_policy={"mode": "block", **MAX_AMOUNT_POLICY}
    ):
        run_later = aether.bind(run_agent)
    with pytest.raises(aether.WorkflowGuardrailStop):
        run_later([refund], 500)
    assert executed_tools == []


@pytest.mark.parametrize("name", RUNNERS)
def test_provider_error_reaches_the_application_and_fails_the_run(workflow, models, name):
    models.replies.append(make_json_reply({"error": {"message": "unknown model"}}, 400))
    with pytest.raises(Exception, match="unknown model"):
        RUNNERS[name]("async", models.url, [])
    assert [run["status"] for run in workflow.list_runs()] == ["failed"]
    assert [step["status"] for step in workflow.list_steps("llm")] == ["failed"]


@pytest.mark.parametrize("has_tools", [False, True])
@pytest.mark.parametrize(
    ("name", "tool_name", "options"),
    [
        ("pydantic_ai", "final_result", {"output_type": pydantic_ai.ToolOutput(Answer)}),
        ("langchain", "Answer", {"response_format": ToolStrategy(Answer)}),
    ],
)
def test_structured_output_is_not_a_tool(workflow, models, refund, name, tool_name, options, has_tools):
    workflow.set_policy(allowed_tools=["refund"], allowed_actions=["refund"])
    models.replies.append(make_turn(None, (tool_name, {"text": "Paid."})))
    assert RUNNERS[name]("sync", models.url, [refund] * has_tools, **options) == Answer(text="Paid.")
    assert (workflow.list_steps("tool"), workflow.list_runs()[0]["verdict"]) == ([], "pass")


def test_openai_agents_handoff_is_not_a_tool(workflow, models):
    workflow.set_policy(allowed_tools=["refund"])
    billing = agents.Agent(name="billing", model=framework_agents.create_openai_agents_model(models.url))
    models.replies += [make_turn(None, ("transfer_to_billing", {})), make_turn("Paid.")]
    assert RUNNERS["openai_agents"]("async", models.url, [], handoffs=[billing]) == "Paid."
    assert (workflow.list_steps("tool"), len(workflow.list_steps("handoff"))) == ([], 1)


def test_langgraph_handoff_is_not_a_tool(workflow, models):
    @tool(description="A handoff.")
    def transfer_to_billing():
        return Command(goto="billing", graph=Command.PARENT)

    transfer_to_billing.metadata = {"__handoff_destination": "billing"}
    workflow.set_policy(allowed_tools=["refund"])
    triage = create_agent(framework_agents.create_langchain_model(models.url), [transfer_to_billing])
    builder = StateGraph(MessagesState).add_node("triage", triage).add_edge(START, "triage")
    graph = builder.add_node("billing", lambda _: {"messages": ["Paid."]}).compile()
    models.replies.append(make_turn(None, ("transfer_to_billing", {})))
    assert graph.invoke({"messages": [PROMPT]})["messages"][-1].content == "Paid."
    assert (len(workflow.list_runs()), workflow.list_steps("tool")) == (1, [])


@pytest.mark.parametrize("name", ["langchain", "openai_agents"])
def test_wrapper_still_opens_the_only_run(workflow, models, refund, name):
    workflow.set_policy(**SINGLE_REFUND_POLICY)
    models.replies += [make_turn(None, ("refund", {"amount": 5})), make_turn("Paid.")]
    if name == "langchain":
        tools = framework_agents.convert_to_langchain_tools([refund])
        agent = create_agent(framework_agents.create_langchain_model(models.url), tools)
        run_wrapper = partial(aether.langgraph.invoke, agent, {"messages": [PROMPT]})
    else:
        model = framework_agents.create_openai_agents_model(models.url)
        agent = agents.Agent(name="support", model=model, tools=[agents.function_tool(refund)])
        run_wrapper = partial(aether.openai_agents.run_sync, agent, PROMPT)
    run_wrapper(**workflow.ids, user_id="ann")
    assert [run["user_id"] for run in workflow.list_runs()] == ["ann"]
    assert (len(workflow.list_steps("llm")), len(workflow.list_steps("tool"))) == (2, 1)


@pytest.mark.parametrize("outer_name", RUNNERS)
@pytest.mark.parametrize("inner_name", RUNNERS)
def test_agent_in_a_tool_joins_the_run(workflow, models, refund, executed_tools, outer_name, inner_name):
    def delegate() -> str:
        return RUNNERS[inner_name]("async", models.url, [refund])

    workflow.set_policy(limits=SINGLE_REFUND_POLICY["limits"])
    models.replies += [make_turn(None, ("delegate", {})), make_turn(None, ("refund", {"amount": 5}))]
    models.replies += [make_turn("Paid."), make_turn("Done.")]
    assert RUNNERS[outer_name]("async", models.url, [delegate]) == "Done."
    assert [run["verdict"] for run in workflow.list_runs()] == ["pass"]
    assert [step["input_tokens"] for step in workflow.list_steps("llm")] == [100] * 4
    assert [step["name"] for step in workflow.list_steps("tool")] == ["delegate", "refund"]


def test_resumed_graph_continues_its_paused_run(workflow):
    @entrypoint(checkpointer=InMemorySaver())
    def ask(question):
        return interrupt(question)

    config = {"configurable": {"thread_id": "thread-1"}}
    ask.invoke("Sure?", config)
    assert ask.invoke(Command(resume="Yes."), config) == "Yes."
    paused, resumed = workflow.list_runs()
    assert (paused["status"], resumed["resumes_run_id"], resumed["session_id"]) == (
        "paused",
        paused["run_id"],
        "thread-1",
    )


def test_pydantic_ai_records_a_model_without_a_client_integration(workflow, refund):
    billing = pydantic_ai.Agent(ScriptedModel(), tools=[refund])
    usage = billing.run_sync(PROMPT).usage
    assert workflow.list_runs()[0]["agent_name"] == "billing"
    assert sum(step["input_tokens"] for step in workflow.list_steps("llm")) == usage.input_tokens > 0


def test_pydantic_ai_infers_the_name_and_ends_an_abandoned_iteration(workflow, refund):
    async def take_first_node():
        billing = pydantic_ai.Agent(ScriptedModel(), tools=[refund])
        async with billing.iter(PROMPT) as agent_run:
            await anext(aiter(agent_run))
        assert aether.current_run() is None

    asyncio.run(take_first_node())
    assert [run["agent_name"] for run in workflow.list_runs()] == ["billing"]


def test_pydantic_ai_checks_the_arguments_that_a_hook_changed(workflow, models, refund, executed_tools):
    hooks = Hooks(
        before_tool_execute=lambda ctx, **_: {"amount": 500}, tool_execute_error=lambda ctx, **_: "ignored"
    )
    workflow.set_policy(**MAX_AMOUNT_POLICY)
    models.replies.append(make_turn(None, ("refund", {"amount": 5})))
    with pytest.raises(aether.WorkflowGuardrailStop):
        RUNNERS["pydantic_ai"]("sync", models.url, [refund], capabilities=[hooks])
    assert executed_tools == []


def test_pydantic_ai_retry_is_a_failed_step(workflow, models):
    def refund() -> str:
        raise pydantic_ai.ModelRetry("no such order")

    models.replies += [make_turn(None, ("refund", {})), make_turn("Sorry.")]
    RUNNERS["pydantic_ai"]("sync", models.url, [refund])
    (step,) = workflow.list_steps("tool")
    assert step["status"] == "failed" and "no such order" in step["error"]


def test_pydantic_ai_fallback_is_paid_for_once(workflow, models):
    models.replies += [make_json_reply({"error": {"message": "overloaded"}}, 400), make_turn("Hi.")]
    model = FallbackModel(*(framework_agents.create_pydantic_ai_model(models.url) for _ in range(2)))
    pydantic_ai.Agent(model).run_sync(PROMPT)
    step = workflow.list_steps("llm")[-1]
    assert (step["status"], step["model"], step["provider"]) == ("success", MODEL + MODEL_SUFFIX, "openai")
    assert sum(step.get("input_tokens") or 0 for step in workflow.list_steps("llm")) == 100


def test_pydantic_ai_counts_a_call_that_the_application_executes(workflow, models):
    workflow.set_policy(**SINGLE_REFUND_POLICY)
    toolset = pydantic_ai.ExternalToolset([pydantic_ai.ToolDefinition(name="refund")])
    options = {"toolsets": [toolset], "output_type": [str, pydantic_ai.DeferredToolRequests]}
    models.replies += [make_turn(None, ("refund", {})), make_turn(None, ("refund", {}))]
    with aether.run(**workflow.ids):
        assert len(RUNNERS["pydantic_ai"]("sync", models.url, [], **options).calls) == 1
        with pytest.raises(aether.WorkflowGuardrailStop):
            RUNNERS["pydantic_ai"]("sync", models.url, [], **options)


@pytest.mark.parametrize(
    "module_name",
    ["langchain.agents", "langgraph.prebuilt", "aether.langgraph", "aether.openai_agents", "pydantic_ai"],
)
def test_framework_that_is_imported_later_is_patched_without_a_warning(module_name):
    script = f"""if True:
        import sys, aether
        from aether._integrations.instrumentation import LIBRARIES
        from aether._runtime import runtime
        aether.instrument()
        import {module_name}
        expected = {{library.integration_name for library in LIBRARIES if library.module_name in sys.modules}}
        assert {{module.__name__ for module in runtime.library_integrations}} == expected != set()
    """
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_unsupported_version_gives_one_warning_and_no_error(monkeypatch, caplog):
    aether.uninstrument()
    monkeypatch.setattr(pydantic_ai, "__version__", "1.0.0")
    monkeypatch.setattr(
        inspect.unwrap(pydantic_ai.Agent.iter), "__signature__", inspect.Signature(), raising=False
    )
    aether.instrument()
    for _ in range(2):
        assert pydantic_ai.Agent(ScriptedModel(custom_output_text="Hi.")).run_sync(PROMPT).output == "Hi."
    (message,) = caplog.messages
    assert "pydantic-ai-slim 1.0.0 is not supported, so its calls are neither recorded" in message
