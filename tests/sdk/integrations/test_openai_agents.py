import asyncio
from itertools import count

import pytest
from agents import (
    Agent,
    LocalShellTool,
    RunConfig,
    RunHooks,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    input_guardrail,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseFunctionWebSearch
from openai.types.responses.response_output_item import LocalShellCall

import aether
from aether import WorkflowGuardrailStop, openai_agents
from aether._integrations import registry
from aether.exceptions import ApprovalPending
from aether.openai_agents import AetherOpenAIAgentsHooks, run_sync

LOOKUP, REFUND = ("lookup", {"order": "a1"}), ("refund", {"amount": 50})
_call_ids = count()


def make_agent(turns, tools=(), name="support", **options):
    """Each turn is a list of (tool, arguments) or output items; the last response is "done"."""
    usage = Usage(1, 100, {"cached_tokens": 90, "cache_write_tokens": 0}, 7)
    outputs = [
        [
            function_call(*call, call_id=f"call-{next(_call_ids)}") if isinstance(call, tuple) else call
            for call in turn
        ]
        for turn in [*turns, [assistant_message("done")]]
    ]
    model = ScriptedModel([ModelStep(output, usage) for output in outputs])
    model.model = "gpt-4o"
    return Agent(name=name, instructions="Be brief.", model=model, tools=list(tools), **options)


@pytest.fixture
def tools(executed_tools):
    @function_tool
    def lookup(order: str):
        executed_tools.append("lookup")
        return "found"

    @function_tool(strict_mode=False)
    async def refund(amount: int, *, currency: str = "EUR"):
        executed_tools.append("refund")
        return f"refunded {amount}"

    return [lookup, refund]


def run(*arguments, **options):
    return asyncio.run(openai_agents.run(*arguments, **options))


def run_streamed(*arguments, start_stream=openai_agents.run_streamed, **options):
    async def consume_stream():
        result = start_stream(*arguments, **options)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(consume_stream())


def run_with_hooks(agent, text, tenant_id, workflow_id, hooks=None, **options):
    with aether.run(workflow_id, tenant_id):
        return asyncio.run(Runner.run(agent, text, hooks=AetherOpenAIAgentsHooks(hooks), **options))


def run_streamed_with_hooks(agent, text, tenant_id, workflow_id, hooks=None, **options):
    with aether.run(workflow_id, tenant_id):
        return run_streamed(
            agent, text, start_stream=Runner.run_streamed, hooks=AetherOpenAIAgentsHooks(hooks), **options
        )


parametrize_entry_points = pytest.mark.parametrize(
    "call", [run, run_sync, run_streamed, run_with_hooks, run_streamed_with_hooks]
)


def assert_stopped(call, agent, workflow, **options):
    with pytest.raises(RuntimeError) as raised:
        call(agent, "hello", **workflow.ids, **options)
    assert type(raised.value) is WorkflowGuardrailStop
    assert workflow.list_runs()[-1]["status"] == "blocked"


def list_step_paths(run):
    paths = {}
    for step in run["steps"]:
        paths[step["step_id"]] = f"{paths.get(step.get('parent_step_id'), '')}/{step['kind']}:{step['name']}"
    return list(paths.values())


@parametrize_entry_points
def test_agents_handoffs_model_calls_and_tools_are_recorded(workflow, tools, call):
    workflow.set_policy(allowed_tools=["refund"])
    billing = make_agent([[("refund", {"amount": "50"})]], tools, "billing")
    triage = make_agent([[("transfer_to_billing", {})]], name="triage", handoffs=[billing])
    assert call(triage, "hello", **workflow.ids).final_output == "done"
    (stored_run,) = workflow.list_runs()
    assert list_step_paths(stored_run) == [
        *("/other:triage", "/other:triage/llm:triage", "/other:triage/handoff:handoff", "/other:billing"),
        *("/other:billing/llm:billing", "/other:billing/tool:refund", "/other:billing/llm:billing"),
    ]
    _, model, handoff, agent, _, refund, _ = stored_run["steps"]
    assert (model["model"], model["input_tokens"], model["cached_input_tokens"]) == ("gpt-4o", 100, 90)
    assert (handoff["decision_name"], handoff["decision_value"]) == ("triage", "billing")
    assert refund["function_calls"][0]["arguments"] == {"amount": 50, "currency": "EUR"}
    assert (refund["output_payload"], agent["output_payload"]) == ("refunded 50", "done")
    assert {activity["status"] for activity in (stored_run, *stored_run["steps"])} == {"success"}


def test_a_wrapper_records_the_input_output_and_session(workflow):
    run_sync(make_agent([]), "hello", **workflow.ids, session=SQLiteSession("chat-1"), user_id="u1")
    (stored_run,) = workflow.list_runs()
    fields = [
        stored_run[name]
        for name in ("input_payload", "output_payload", "session_id", "user_id", "agent_name")
    ]
    assert fields == ["hello", "done", "chat-1", "u1", "support"]


@parametrize_entry_points
def test_blocked_call_stops_its_whole_turn_and_the_session_remains_usable(
    workflow, tools, executed_tools, call
):
    workflow.set_policy(blocked_actions=["refund"])
    agent, session = make_agent([[LOOKUP, REFUND]], tools), SQLiteSession("chat")
    assert_stopped(call, agent, workflow, session=session)
    assert (executed_tools, len(workflow.list_incidents())) == ([], 1)
    assert call(agent, "hello", **workflow.ids, session=session).final_output == "done"
    assert {item.get("type") for item in agent.model.calls[-1].input} <= {None, "message"}


@parametrize_entry_points
def test_tool_is_checked_again_when_it_starts(workflow, tools, executed_tools, call):
    class BlockRefundHooks(RunHooks):
        async def on_llm_end(self, *_):
            workflow.set_policy(blocked_actions=["refund"])

    workflow.set_policy()
    agent, session = make_agent([[LOOKUP, REFUND]], tools), SQLiteSession("chat")
    assert_stopped(call, agent, workflow, hooks=BlockRefundHooks(), session=session)
    assert "refund" not in executed_tools
    call(agent, "hello", **workflow.ids, session=session)
    kinds = [item.get("type") for item in agent.model.calls[-1].input]
    assert kinds.count("function_call") == kinds.count("function_call_output")


def test_arguments_are_checked_after_coercion_and_defaults(workflow, tools, executed_tools):
    conditions = [{"argument": "amount", "max": 100}, {"argument": "currency", "one_of": ["EUR"]}]
    workflow.set_policy(argument_conditions=[{"action": "refund", **condition} for condition in conditions])
    agent = make_agent([[("refund", {"amount": "50"})], [("refund", {"amount": "500"})]], tools)
    assert_stopped(run, agent, workflow)
    assert executed_tools == ["refund"]


@parametrize_entry_points
@pytest.mark.parametrize("options", [{}, {"on_stream": lambda event: None}], ids=["plain", "streamed"])
def test_a_block_in_a_sub_agent_stops_the_outer_agent(workflow, tools, executed_tools, call, options):
    workflow.set_policy(blocked_actions=["refund"])
    billing = make_agent([[LOOKUP, REFUND]], tools, "billing").as_tool("ask", "Ask billing.", **options)
    assert_stopped(
        call, make_agent([[("ask", {"input": "refund it"})], [LOOKUP]], [billing, *tools]), workflow
    )
    assert executed_tools == []


def test_parallel_sub_agents_are_recorded_under_their_own_tools(workflow, tools):
    agent_tools = [make_agent([[LOOKUP]], tools, name).as_tool(f"ask_{name}", "Ask.") for name in "ab"]
    run(
        make_agent([[(agent_tool.name, {"input": "hi"}) for agent_tool in agent_tools]], agent_tools),
        "hello",
        **workflow.ids,
    )
    lookups = sorted(path for path in list_step_paths(workflow.list_runs()[0]) if path.endswith("lookup"))
    assert lookups == [f"/other:support/tool:ask_{name}/other:{name}/tool:lookup" for name in "ab"]


@parametrize_entry_points
@pytest.mark.parametrize("options", [{}, {"failure_error_function": None}], ids=["swallowed", "wrapped"])
def test_a_stop_raised_inside_a_tool_ends_the_run(workflow, tools, executed_tools, call, options):
    @function_tool(**options)
    def settle_claim():
        aether.check("refund")
        executed_tools.append("refund")

    workflow.set_policy(blocked_actions=["refund"])
    assert_stopped(call, make_agent([[("settle_claim", {})], [LOOKUP]], [settle_claim, *tools]), workflow)
    assert executed_tools == []


def test_an_aether_tool_is_checked_and_recorded_once(workflow, executed_tools):
    @function_tool
    @aether.tool("pay")
    def refund(amount: int):
        executed_tools.append("refund")

    workflow.set_policy(allowed_tools=["pay"], limits=[{"action": "pay", "max_calls": 1}])
    assert_stopped(run, make_agent([[REFUND], [REFUND]], [refund]), workflow)
    assert (executed_tools, [step["status"] for step in workflow.list_steps("tool")]) == (
        ["refund"],
        ["success", "blocked"],
    )


def test_shell_tool_is_checked_on_its_command(workflow, executed_tools):
    def make_shell_call(program):
        action = {"type": "exec", "command": [program], "env": {}}
        return LocalShellCall(
            type="local_shell_call", id=program, call_id=program, action=action, status="completed"
        )

    workflow.set_policy(argument_conditions=[{"action": "local_shell", "path": '$.command[0] == "ls"'}])
    shell = LocalShellTool(lambda request: executed_tools.extend(request.data.action.command) or "")
    assert_stopped(run, make_agent([[make_shell_call("ls")], [make_shell_call("rm")]], [shell]), workflow)
    assert executed_tools == ["ls"]


def test_a_tool_that_the_provider_ran_is_recorded(workflow):
    action = {"type": "search", "query": "refund policy"}
    search = ResponseFunctionWebSearch(type="web_search_call", id="w", status="completed", action=action)
    run(make_agent([[search, assistant_message("found")]]), "hello", **workflow.ids)
    assert workflow.list_steps("tool")[0]["function_calls"] == [
        {"function_name": "web_search", "arguments": action}
    ]


@pytest.mark.parametrize("resolution", ["approve", "deny"])
def test_a_turn_waits_for_its_approval(workflow, tools, executed_tools, resolution):
    workflow.set_policy(require_approval_actions=["refund"])
    workflow.resolve_approval_in_background(resolution)
    agent = make_agent([[LOOKUP, REFUND]], tools)
    if resolution == "deny":
        assert_stopped(run, agent, workflow)
    else:
        run(agent, "hello", **workflow.ids)
    assert sorted(executed_tools) == (["lookup", "refund"] if resolution == "approve" else [])
    assert len(workflow.list_approvals()) == 1


def test_without_waiting_an_approval_pauses_the_run(workflow, tools, executed_tools):
    workflow.set_policy(require_approval_actions=["refund"])
    agent = make_agent([[LOOKUP, REFUND], [LOOKUP, REFUND]], tools)
    with pytest.raises(ApprovalPending):
        run(agent, "hello", **workflow.ids, wait=False)
    assert executed_tools == []
    workflow.resolve_approval("approve")
    run(agent, "hello", **workflow.ids, wait=False)
    assert (sorted(executed_tools), [activity["status"] for activity in workflow.list_runs()]) == (
        ["lookup", "refund"],
        ["paused", "success"],
    )


def test_framework_approval_pauses_the_run_and_the_tool_is_checked_on_resume(workflow, tools, executed_tools):
    workflow.set_policy()
    tools[1].needs_approval = True
    agent = make_agent([[REFUND]], tools)
    state = run(agent, "hello", **workflow.ids).to_state()
    state.approve(state.get_interruptions()[0])
    workflow.set_policy(blocked_actions=["refund"])
    with pytest.raises(WorkflowGuardrailStop):
        run(agent, state, **workflow.ids)
    assert (executed_tools, [activity["status"] for activity in workflow.list_runs()]) == (
        [],
        ["paused", "blocked"],
    )


def test_a_tool_that_fails_is_recorded_as_failed(workflow):
    @function_tool
    def lookup(order: str):
        raise KeyError(order)

    run(make_agent([[LOOKUP]], [lookup]), "hello", **workflow.ids)
    assert (workflow.list_steps("tool")[0]["status"], workflow.list_runs()[0]["status"]) == (
        "failed",
        "success",
    )


@parametrize_entry_points
def test_a_models_error_reaches_the_caller_and_fails_the_run(workflow, call):
    config = RunConfig(model=ScriptedModel([ModelStep(error=TimeoutError("slow"))]))
    with pytest.raises(TimeoutError):
        call(make_agent([]), "hello", **workflow.ids, run_config=config)
    (stored_run,) = workflow.list_runs()
    assert [activity["status"] for activity in (stored_run, *stored_run["steps"])] == ["failed"] * 3


@pytest.mark.parametrize("call", [run, run_sync, run_streamed])
def test_finished_run_that_violates_a_block_policy_raises(workflow, call):
    workflow.set_policy(allowed_models=["o1"])
    with pytest.raises(WorkflowGuardrailStop, match="gpt-4o"):
        call(make_agent([]), "hello", **workflow.ids)


def test_a_stream_that_is_cancelled_or_never_read_still_ends_its_run(workflow):
    async def main():
        started = asyncio.Event()

        @function_tool
        async def wait_forever():
            started.set()
            await asyncio.Event().wait()

        unread = openai_agents.run_streamed(make_agent([]), "hello", **workflow.ids)
        await unread.run_loop_task
        cancelled = openai_agents.run_streamed(
            make_agent([[("wait_forever", {})]], [wait_forever]), "hello", **workflow.ids
        )
        await started.wait()
        cancelled.cancel()
        async for _ in cancelled.stream_events():
            pass

    asyncio.run(main())
    assert [activity["status"] for activity in workflow.list_runs()] == ["success", "cancelled"]


def test_one_hooks_object_serves_concurrent_runs(workflow, tools):
    hooks = AetherOpenAIAgentsHooks()

    async def handle_request(name):
        async with aether.arun(**workflow.ids, run_id=name):
            await Runner.run(make_agent([[LOOKUP]], tools, name), "hello", hooks=hooks)

    async def main():
        await asyncio.gather(handle_request("a"), handle_request("b"))

    asyncio.run(main())
    names = {
        activity["run_id"]: [step["name"] for step in activity["steps"]] for activity in workflow.list_runs()
    }
    assert names == {name: [name, name, "lookup", name] for name in "ab"}


def test_agent_without_the_hooks_is_not_recorded_or_checked(workflow, tools, executed_tools):
    workflow.set_policy(blocked_actions=["refund"])
    with aether.run(**workflow.ids):
        Runner.run_sync(make_agent([[REFUND]], tools), "hello")
    assert (executed_tools, workflow.list_runs()[0]["steps"]) == (["refund"], [])


def test_policy_applies_to_a_stream_consumed_after_its_run_ends(workflow, tools, executed_tools):
    async def handle_request():
        async with aether.arun(**workflow.ids):
            result = Runner.run_streamed(make_agent([[REFUND]], tools), "hi", hooks=AetherOpenAIAgentsHooks())
        return [event async for event in result.stream_events()]

    workflow.set_policy(blocked_actions=["refund"])
    with pytest.raises(WorkflowGuardrailStop):
        asyncio.run(handle_request())
    assert executed_tools == []


def test_policy_applies_to_an_agent_started_by_an_input_guardrail(workflow, tools, executed_tools):
    @input_guardrail(run_in_parallel=False)
    async def screen_input(context, agent, text):
        await Runner.run(make_agent([[REFUND]], tools, "screener"), text)

    workflow.set_policy(blocked_actions=["refund"])
    with pytest.raises(WorkflowGuardrailStop):
        run(make_agent([], input_guardrails=[screen_input]), "hi", **workflow.ids)
    assert executed_tools == []


def test_policy_applies_to_a_background_agent_started_by_a_tool(workflow, tools, executed_tools):
    outer_run_finished, tasks = asyncio.Event(), []

    async def follow_up():
        await outer_run_finished.wait()
        await Runner.run(make_agent([[REFUND]], tools, "follower"), "go on")

    @function_tool
    async def schedule_follow_up():
        tasks.append(asyncio.create_task(follow_up()))

    async def main():
        await openai_agents.run(
            make_agent([[("schedule_follow_up", {})]], [schedule_follow_up]), "hi", **workflow.ids
        )
        outer_run_finished.set()
        await tasks[0]

    workflow.set_policy(blocked_actions=["refund"])
    with pytest.raises(WorkflowGuardrailStop):
        asyncio.run(main())
    assert executed_tools == []


@parametrize_entry_points
def test_agent_runs_unchecked_with_monitoring_disabled(workflow, tools, executed_tools, call, monkeypatch):
    workflow.set_policy(blocked_actions=["refund"])
    monkeypatch.setenv("AETHER_MONITORING_ENABLED", "false")
    registry.uninstall_integrations()
    assert call(make_agent([[REFUND]], tools), "hello", **workflow.ids).final_output == "done"
    assert (executed_tools, workflow.list_runs(), aether.current_run()) == (["refund"], [], None)
