"""`aether.instrument()` checks a model's tool calls before a hand-written dispatcher receives them."""

import asyncio
import threading
from contextlib import suppress
from contextvars import Context

import anthropic
import httpx2
import openai
import pytest
from openai.lib import responses_tool_runner

import aether
from aether._transport.worker import DeliveryWorker
from support.model_agents import AGENT_CLASSES, ChatAgent
from support.model_server import (
    build_chat_body,
    build_chat_frames,
    build_messages_frames,
    build_responses_body,
    build_responses_frames,
    encode_event,
    make_json_reply,
    make_stream_reply,
    make_turn,
)
from support.supabase import find_free_port

REQUEST = {"model": "any", "messages": []}
ONE_REFUND = [{"action": "refund", "max_calls": 1}]


@pytest.fixture(autouse=True)
def _instrument(workflow):
    aether.instrument(**workflow.ids)


@pytest.fixture
def dispatch(executed_tools):
    def execute_tool(name, arguments):
        executed_tools.append(name)
        return arguments.get("result", "done")

    return execute_tool


@pytest.fixture
def respond(models, dispatch):
    """Plays a turn for each call, and then an answer."""

    def play_calls(*calls, execute_tool=dispatch):
        models.replies.clear()
        models.replies += [*(make_turn(None, call) for call in calls), make_turn("Done.")]
        ChatAgent(models.url, execute_tool).respond()

    return play_calls


def expect_stop(kind):
    return pytest.raises(aether.WorkflowGuardrailStop, check=lambda stop: stop.violations[0].kind == kind)


def test_no_call_of_a_refused_turn_runs(workflow, models, create_agent, dispatch, executed_tools):
    workflow.set_policy(argument_conditions=[{"action": "refund", "argument": "amount", "max": 100}])
    models.replies += [
        make_turn(None, ("refund", {"amount": 40})),
        make_turn("More.", ("verify", {}), ("refund", {"amount": 900})),
    ]
    with expect_stop("argument_condition_violation"), aether.run(**workflow.ids):
        create_agent(dispatch).respond()
    assert executed_tools == ["refund"]
    (run,) = workflow.list_runs()
    assert [step["status"] for step in run["steps"]] == ["success"] * 3 + ["blocked"] * 2
    assert (run["status"], run["steps"][2]["input_tokens"]) == ("blocked", 100)


@pytest.mark.parametrize("mode", ["block", "warn"])
@pytest.mark.parametrize("api_name", AGENT_CLASSES)
def test_text_flows_while_tool_calls_are_withheld(workflow, models, api_name, mode):
    """The server pauses before the end of the stream, until the application has received what it may."""
    workflow.set_policy(mode, blocked_actions=["refund"])
    client, has_received, wait_results = (
        AGENT_CLASSES[api_name].create_client(models.url),
        threading.Event(),
        [],
    )
    build_frames, create = {
        "chat": (build_chat_frames, lambda: client.chat.completions.create(**REQUEST, stream=True)),
        "responses": (build_responses_frames, lambda: client.responses.create(model="any", stream=True)),
        "messages": (
            build_messages_frames,
            lambda: client.messages.create(**REQUEST, max_tokens=9, stream=True),
        ),
    }[api_name]
    *frames, last_frame = build_frames(make_turn("Wait.", ("refund", {})), "any")
    models.replies.append(
        make_stream_reply([b"".join(frames), lambda: wait_results.append(has_received.wait(60)), last_frame])
    )
    received = ""
    with aether.run(**workflow.ids) as run:
        try:
            for event in create():
                received += event.to_json()
                if ("Wait." if mode == "block" else "refund") in received:
                    has_received.set()
        except aether.WorkflowGuardrailStop:
            received += "stopped"
    assert wait_results == [True]
    assert ("refund" in received, "stopped" in received) == (mode == "warn", mode == "block")
    assert workflow.list_runs()[0]["run_id"] == run.run_id


def test_async_raw_and_interrupted_streams_deliver_no_refused_call(workflow, models):
    async def read_stream():
        client = anthropic.AsyncAnthropic(base_url=models.url, api_key="none")
        async with client, client.messages.stream(**REQUEST, max_tokens=9) as stream:
            async for event in stream:
                received.append(str(event))

    workflow.set_policy(blocked_actions=["refund"])
    turn, received = make_turn("Wait.", ("refund", {})), []
    chat = openai.OpenAI(base_url=models.url, api_key="none").chat.completions
    frames = build_chat_frames(turn, "any")[:-2]
    models.replies += [turn] * 3 + [make_stream_reply(frames)]
    models.replies.append(make_stream_reply([*frames, encode_event({"error": {"message": "Busy"}})]))
    with expect_stop("blocked_action"):
        asyncio.run(read_stream())
    with expect_stop("blocked_action"):
        chat.with_raw_response.create(**REQUEST)
    with (
        expect_stop("blocked_action"),
        chat.with_streaming_response.create(**REQUEST, stream=True) as response,
    ):
        received.extend(response.iter_lines())
    with expect_stop("blocked_action"):
        received.extend(map(str, chat.create(**REQUEST, stream=True)))
    with pytest.raises(openai.APIError, match="Busy"):
        received.extend(map(str, chat.create(**REQUEST, stream=True)))
    assert "Wait." in str(received)
    assert "refund" not in str(received)


def test_required_order_needs_a_successful_result(workflow, respond, executed_tools):
    workflow.set_policy(required_order=[{"action": "refund", "after": "verify"}])
    with expect_stop("required_order_violation"), aether.run(**workflow.ids):
        respond(("verify", {"result": "Error: mismatch"}), ("refund", {}))
    with aether.run(**workflow.ids):
        respond(("verify", {}), ("refund", {}))
    assert executed_tools == ["verify", "verify", "refund"]
    assert [run["verdict"] for run in workflow.list_runs()] == ["block", "pass"]


def test_error_text_from_a_decorated_tool_is_a_failure(workflow, respond):
    workflow.set_policy(required_order=[{"action": "refund", "after": "verify"}])
    verify = aether.tool("verify")(lambda: "Error: mismatch")
    with expect_stop("required_order_violation"), aether.run(**workflow.ids):
        respond(("verify", {}), ("refund", {}), execute_tool=lambda *_: verify())
    assert [step["status"] for step in workflow.list_steps("tool")] == ["failed", "blocked"]


@pytest.fixture(params=["plain", "decorated", "decorated with an added argument"])
def execute_refund(request, executed_tools):
    def refund(amount, currency="usd"):
        executed_tools.append(amount)
        return "paid"

    tool = refund if request.param == "plain" else aether.tool(wait=5)(refund)
    if request.param.endswith("argument"):
        tool = aether.tool("refund", wait=5)(lambda amount, account: refund(amount))
        return lambda _, arguments: tool(**arguments, account="main")
    return lambda _, arguments: tool(**arguments)


def test_limits_count_each_call_once(workflow, respond, execute_refund, executed_tools):
    daily_sum = {"per": "user", "period_seconds": 86400, "argument": "amount", "max_sum": 30}
    workflow.set_policy(limits=[{"action": "refund", "max_calls": 2}, {"action": "refund", **daily_sum}])
    refund = ("refund", {"amount": 10})
    with expect_stop("call_limit_violation"), aether.run(**workflow.ids, user_id="ann"):
        respond(refund, refund, refund, execute_tool=execute_refund)
    assert [step["status"] for step in workflow.list_steps("tool")] == ["success", "success", "blocked"]
    with expect_stop("sum_limit_violation"), aether.run(**workflow.ids, user_id="ann"):
        respond(refund, refund, execute_tool=execute_refund)
    assert executed_tools == [10] * 3


@pytest.mark.parametrize("is_in_run", [True, False])
def test_one_approval_covers_one_call(workflow, respond, execute_refund, executed_tools, is_in_run):
    workflow.set_policy(require_approval_actions=["refund"])
    if is_in_run:
        aether.init(**workflow.ids)
    workflow.resolve_approval_in_background("approve")
    respond(("refund", {"amount": 10}), execute_tool=execute_refund)
    assert [approval["state"] for approval in workflow.list_approvals()] == ["used"]
    if is_in_run:
        aether.finish()
    assert {run["verdict"] for run in workflow.list_runs()} == {"pass"}
    workflow.resolve_approval_in_background("deny")
    with expect_stop("approval_required_action"):
        respond(("refund", {"amount": 10}), execute_tool=execute_refund)
    assert executed_tools == [10]


def test_decorated_tool_is_checked_with_what_the_model_did_not_supply(workflow, respond, executed_tools):
    @aether.tool
    def refund(amount, currency="usd", account=None):
        executed_tools.append(amount)

    conditions = [
        {"action": "refund", "argument": "currency", "one_of": ["usd"]},
        {"action": "refund", "argument": "account", "one_of": ["main"], "optional": True},
    ]
    workflow.set_policy(argument_conditions=conditions, limits=ONE_REFUND)
    with expect_stop("call_limit_violation"), aether.run(**workflow.ids):
        respond(("refund", {"amount": 1}), execute_tool=lambda *_: (refund(1), refund(1)))
    with expect_stop("argument_condition_violation"), aether.run(**workflow.ids):
        respond(("refund", {"amount": 2}), execute_tool=lambda *_: refund(2, account="other"))
    assert executed_tools == [1]


def test_forced_only_tool_is_structured_output_unless_a_rule_names_it(workflow, models):
    def force_tool(name):
        models.replies.append(make_turn(None, (name, {})))
        tools, choice = [{"name": name, "input_schema": {}}], {"type": "tool", "name": name}
        return client.messages.create(**REQUEST, max_tokens=9, tools=tools, tool_choice=choice)

    client = anthropic.Anthropic(base_url=models.url, api_key="none")
    workflow.set_policy(allowed_functions=["verify"], blocked_actions=["refund"])
    with aether.run(**workflow.ids):
        assert force_tool("Summary").content[0].name == "Summary"
    assert [(run["verdict"], len(run["steps"])) for run in workflow.list_runs()] == [("pass", 1)]
    with aether.run(**workflow.ids):
        with pytest.raises(aether.WorkflowGuardrailStop):
            force_tool("refund")
        force_tool("export")
        with expect_stop("function_guardrail_violation"):
            aether.tool("export")(pytest.fail)()


def test_call_of_another_tool_than_the_forced_one_is_checked(workflow, models):
    workflow.set_policy(allowed_functions=["verify"])
    models.replies.append(make_turn(None, ("export", {})))
    tool = {"type": "function", "function": {"name": "verify"}}
    with expect_stop("function_guardrail_violation"), aether.run(**workflow.ids):
        ChatAgent.create_client(models.url).chat.completions.create(**REQUEST, tools=[tool], tool_choice=tool)


@pytest.mark.parametrize("mode", ["block", "warn"])
def test_call_that_several_choices_repeat_counts_once(workflow, models, mode):
    def request_choices(*turns):
        choices = [build_chat_body(turn, "any")["choices"][0] for turn in turns]
        models.replies.append(make_json_reply({"choices": choices}))
        return chat.create(**REQUEST, n=len(turns)).choices

    workflow.set_policy(mode, limits=ONE_REFUND)
    chat, refund = ChatAgent.create_client(models.url).chat.completions, ("refund", {"amount": 1})
    with aether.run(**workflow.ids):
        (call,) = request_choices(make_turn(None, refund), make_turn(None, refund))[1].message.tool_calls
        models.replies.append(make_turn("Done."))
        chat.create(model="any", messages=[{"role": "tool", "tool_call_id": call.id, "content": "paid"}])
    with suppress(aether.WorkflowGuardrailStop), aether.run(**workflow.ids):
        request_choices(make_turn(None, refund), make_turn(None, refund, refund))
    assert [run["verdict"] for run in workflow.list_runs()] == ["pass", mode]
    assert [step["status"] for step in workflow.list_steps("tool", 0)] == ["success"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_openai_tool_runner_raises_the_stop(workflow, models, executed_tools, is_async, stream):
    def refund(arguments):
        executed_tools.append(arguments["amount"])
        return "paid"

    async def arefund(arguments):
        return refund(arguments)

    async def run_async():
        functions = [responses_tool_runner.AsyncRegisteredFunction(tool, arefund)]
        async with openai.AsyncOpenAI(base_url=models.url, api_key="none") as client:
            runner = responses_tool_runner.AsyncResponsesToolRunner(functions=functions)
            await runner.run(client, request, stream=stream)

    def run_sync():
        functions = [responses_tool_runner.RegisteredFunction(tool, refund)]
        runner = responses_tool_runner.ResponsesToolRunner(functions=functions)
        runner.run(ChatAgent.create_client(models.url), request, stream=stream)

    tool = {"type": "function", "name": "refund", "parameters": {"type": "object"}, "strict": False}
    request = {"model": "any", "input": "Refund my order."}
    workflow.set_policy(limits=ONE_REFUND)
    models.replies += [make_turn(None, ("refund", {"amount": amount})) for amount in (1, 2)]
    with expect_stop("call_limit_violation"), aether.run(**workflow.ids):
        asyncio.run(run_async()) if is_async else run_sync()
    assert executed_tools == [1]
    assert [step["status"] for step in workflow.list_steps("tool")] == ["success", "blocked"]


@pytest.fixture
def start_background_response():
    """Returns a client and the id of a response that is in progress at the first retrieval."""

    def start_response(turn):
        def send_reply(request):
            if request.url.params.get("stream"):
                content = b"".join(build_responses_frames(turn, "any"))
                return httpx2.Response(200, content=content, headers={"content-type": "text/event-stream"})
            return httpx2.Response(200, json=next(pending_bodies, body))

        body = build_responses_body(turn, "any") | {"background": True}
        pending_bodies = (
            body | {"status": status, "output": [], "usage": None} for status in ("queued", "in_progress")
        )
        client = openai.OpenAI(
            api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(send_reply))
        )
        response_id = client.responses.create(model="any", input="Hello", background=True).id
        assert client.responses.retrieve(response_id).status == "in_progress"
        return client, response_id

    return start_response


def test_background_response_is_one_step_and_counts_once(workflow, start_background_response):
    workflow.set_policy(limits=ONE_REFUND)
    with aether.run(**workflow.ids):
        client, response_id = start_background_response(make_turn(None, ("refund", {})))
        for _ in range(2):
            assert client.responses.retrieve(response_id).output[0].name == "refund"
    (run,) = workflow.list_runs()
    (step,) = run["steps"]
    assert (run["verdict"], step["input_tokens"], step["finish_reason"]) == ("pass", 100, "completed")
    assert step["input_payload"]["input"] == "Hello"


def test_refused_background_response_is_never_delivered(workflow, start_background_response):
    workflow.set_policy(blocked_actions=["refund"])
    with aether.run(**workflow.ids):
        client, response_id = start_background_response(make_turn(None, ("refund", {})))
        with expect_stop("blocked_action"):
            client.responses.retrieve(response_id)
    with expect_stop("blocked_action"):
        client.responses.with_raw_response.retrieve(response_id)
    received = []
    with expect_stop("blocked_action"):
        received.extend(map(str, client.responses.retrieve(response_id, stream=True)))
    assert "refund" not in str(received)


def test_outside_a_run_only_rules_that_need_history_refuse(workflow, respond, executed_tools):
    workflow.set_policy(limits=ONE_REFUND, required_order=[{"action": "close", "after": "verify"}])
    respond(("verify", {}))
    with expect_stop("call_limit_violation"):
        respond(("refund", {}))
    with expect_stop("required_order_violation"):
        respond(("verify", {}), ("close", {}))
    workflow.set_policy(max_tokens=1_000_000)
    with expect_stop("token_budget_violation"):
        respond(("verify", {}))
    assert executed_tools == ["verify", "verify"]


def test_stream_that_is_read_after_its_run_keeps_the_policy(workflow, models):
    models.replies.append(make_turn(None, ("refund", {})))
    with aether.run(**workflow.ids, guardrail_policy={"mode": "block", "blocked_actions": ["refund"]}):
        stream = ChatAgent.create_client(models.url).chat.completions.create(**REQUEST, stream=True)
    with expect_stop("blocked_action"):
        list(stream)


def test_call_in_a_bare_thread_keeps_the_policy(workflow, respond, executed_tools):
    def respond_without_context():
        with suppress(aether.WorkflowGuardrailStop):
            respond(("verify", {}), ("refund", {}))

    aether.uninstrument()
    aether.instrument(tenant_id=workflow.ids["tenant_id"])
    workflow.set_policy(blocked_actions=["refund"])
    with aether.run(**workflow.ids):
        thread = threading.Thread(target=respond_without_context, context=Context())
        thread.start()
        thread.join()
    assert executed_tools == ["verify"]


def test_outage_refuses_if_the_mode_was_block(workflow, respond, executed_tools, monkeypatch):
    workflow.set_policy()
    with aether.run(**workflow.ids):
        respond(("refund", {}))
        unreachable_client = aether.Client(f"http://127.0.0.1:{find_free_port()}", "agent", "none")
        monkeypatch.setattr(DeliveryWorker, "get_client", lambda _: unreachable_client)
        with pytest.raises(aether.WorkflowGuardrailStop, match="could not be checked"):
            respond(("refund", {}))
    assert executed_tools == ["refund"]


def test_outage_passes_calls_unchecked_if_the_mode_was_never_learned(workflow, respond, monkeypatch):
    monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", f"http://127.0.0.1:{find_free_port()}")
    with aether.run(**workflow.ids) as run:
        respond(("refund", {}))
        assert [step.get("unchecked") for step in run.get_steps()] == [True, True, None]


def test_calls_pass_without_a_deployment(respond, executed_tools, monkeypatch):
    monkeypatch.delenv("AETHER_MONITORING_DASHBOARD_URL")
    monkeypatch.setenv("VERCEL", "1")
    respond(("refund", {}))
    assert executed_tools == ["refund"]
