"""Cases whose agents call a model through the real clients and frameworks."""

import asyncio
import gc

import agents
import openai
import pytest
from langgraph.graph import START, MessagesState, StateGraph
from mcp import Client
from mcp.server import MCPServer
from pydantic_ai import ModelRetry

import aether
from support import framework_agents
from support.model_agents import AGENT_CLASSES, ChatAgent
from support.model_server import make_turn, serve_models
from support.replay_tools import executed, refund
from support.replayed_cases import list_step_summaries, record_case, replay_case

FRAMEWORK_MODES = [
    ("langchain", "sync"),
    ("langchain", "astream"),
    ("openai_agents", "async"),
    ("openai_agents", "stream"),
    ("pydantic_ai", "sync"),
    ("pydantic_ai", "stream"),
]


@pytest.fixture(scope="module")
def server():
    with serve_models() as model_server:
        yield model_server


@pytest.fixture
def models(server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents.set_tracing_disabled(True)
    executed.clear()
    server.replies.clear()
    server.requests.clear()
    return server


def script_refund(models, name="refund", amount=5):
    models.replies += [make_turn(None, (name, {"amount": amount})), make_turn("Refunded.", input_tokens=120)]


def create_loop_task(models, agent_class=ChatAgent, stream=False, tool=refund):
    def answer_user(text):
        agent = agent_class(models.url, lambda _, arguments: str(tool(**arguments)), stream)
        agent.respond(text)
        return len(agent.messages)

    return answer_user


def pay(amount: int, currency: str = "EUR") -> str:
    """Pays."""
    executed.append("pay")
    return f"paid {amount} {currency}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api_name", AGENT_CLASSES)
def test_client_loop_replays_offline_and_live(models, delivered_runs, api_name, stream):
    task = create_loop_task(models, AGENT_CLASSES[api_name], stream)
    script_refund(models)
    case, output = record_case(delivered_runs, task, "Refund me.")
    offline = replay_case(task, case, recorded_model=True)
    assert len(models.requests) == 2
    script_refund(models)
    live = replay_case(task, case)
    assert "r1" in str(models.requests[3])
    for outcome in (offline, live):
        assert (outcome.status, outcome.error, outcome.output, executed) == ("completed", None, output, [])
        assert list_step_summaries(outcome.run) == list_step_summaries(case.recording[0])
    assert len(delivered_runs()) == 1


@pytest.mark.parametrize("api_name", ["responses", "messages"])
def test_recording_of_one_api_answers_another(models, delivered_runs, api_name):
    script_refund(models)
    case, _ = record_case(delivered_runs, create_loop_task(models), "Refund me.")
    outcome = replay_case(create_loop_task(models, AGENT_CLASSES[api_name], True), case, recorded_model=True)
    assert (outcome.error, [step["kind"] for step in outcome.run["steps"]]) == (None, ["llm", "tool", "llm"])


def test_tool_is_contained_after_another_tool_with_its_name_is_collected(models, delivered_runs):
    aether.tool("refund")(pay)
    gc.collect()
    script_refund(models)
    case, output = record_case(delivered_runs, create_loop_task(models), "Refund me.")
    outcome = replay_case(create_loop_task(models), case, recorded_model=True)
    assert (outcome.status, outcome.error, outcome.output, executed) == ("completed", None, output, [])


def test_recorded_model_needs_no_key_and_answers_only_recorded_message(models, delivered_runs, monkeypatch):
    models.replies.append(make_turn("Hello."))
    case, _ = record_case(delivered_runs, create_loop_task(models), "Hi.")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def ask_model(text, call_count=1):
        client, messages = openai.OpenAI(base_url=models.url), [{"role": "user", "content": text}]
        answers = [client.chat.completions.create(model="m", messages=messages) for _ in range(call_count)]
        return answers[0].choices[0].message.content

    assert replay_case(ask_model, case, recorded_model=True).output == "Hello."
    changed = replay_case(lambda _: ask_model("Bye."), case, recorded_model=True)
    repeated = replay_case(lambda text: ask_model(text, 2), case, recorded_model=True)
    assert [(item.status, item.step_number) for item in (changed, repeated)] == [
        ("diverged", 1),
        ("diverged", 2),
    ]
    assert len(models.requests) == 1


@pytest.mark.parametrize(("framework", "mode"), FRAMEWORK_MODES)
def test_framework_tool_is_answered_from_recording(models, delivered_runs, framework, mode):
    def run_agent(_):
        return framework_agents.RUNNERS[framework](mode, models.url, [pay, aether.tool("wire")(pay_by_wire)])

    def pay_by_wire(amount: int) -> dict:
        """Pays."""
        executed.append("wire")
        return {"wired": amount}

    calls = ("pay", {"amount": 5}), ("pay_by_wire", {"amount": 6})
    models.replies += [make_turn(None, calls[0]), make_turn(None, calls[1]), make_turn("Paid.")]
    case, _ = record_case(delivered_runs, run_agent, framework_agents.PROMPT)
    outcome = replay_case(run_agent, case, recorded_model=True)
    assert (outcome.error, outcome.output, executed, len(models.requests)) == (None, "Paid.", [], 3)
    assert list_step_summaries(outcome.run) == list_step_summaries(case.recording[0])

    models.replies += [make_turn(None, calls[0]), make_turn(None, ("pay", {"amount": 7}))]
    outcome = replay_case(run_agent, case)
    assert (outcome.status, executed, "paid 5 EUR" in str(models.requests[-1])) == ("diverged", [], True)
    step = outcome.run["steps"][outcome.step_number - 1]
    assert (step["function_calls"][0]["arguments"]["amount"], step["status"]) == (7, "failed")


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai"])
def test_framework_gets_recorded_tool_failure(models, delivered_runs, framework):
    def pay(amount: int) -> str:
        """Pays."""
        executed.append("pay")
        raise ModelRetry("card expired")

    def run_agent(_):
        return framework_agents.RUNNERS[framework]("async", models.url, [pay])

    script_refund(models, "pay")
    case, _ = record_case(delivered_runs, run_agent, framework_agents.PROMPT)
    script_refund(models, "pay")
    outcome = replay_case(run_agent, case)
    results = [
        list((item.get("input") or item["messages"])[-1].values()) for item in list(models.requests)[1::2]
    ]
    assert (outcome.error, executed) == (None, [])
    assert max(results[0], key=len) == max(results[1], key=len)
    assert list_step_summaries(outcome.run) == list_step_summaries(case.recording[0])


def test_langchain_tool_called_by_application_is_contained(models, delivered_runs):
    [tool] = framework_agents.convert_to_langchain_tools([pay])

    def run_agent(text):
        message = framework_agents.create_langchain_model(models.url).bind_tools([tool]).invoke(text)
        return tool.invoke(message.tool_calls[0]).content

    models.replies.append(make_turn(None, ("pay", {"amount": 5})))
    case, _ = record_case(delivered_runs, run_agent, "Pay.")
    outcome = replay_case(run_agent, case, recorded_model=True)
    assert (outcome.error, outcome.output, executed) == (None, "paid 5 EUR", [])


def test_graph_node_that_executes_plain_function_stops_case(models):
    model = framework_agents.create_langchain_model(models.url)
    graph = StateGraph(MessagesState).add_sequence(
        [
            ("agent", lambda state: {"messages": model.invoke(state["messages"])}),
            ("tools", lambda state: {"messages": pay(**state["messages"][-1].tool_calls[0]["args"])}),
        ]
    )
    script_refund(models, "undeclared_payment")
    outcome = replay_case(lambda text: graph.add_edge(START, "agent").compile().invoke({"messages": text}))
    assert (outcome.status, "undeclared_payment" in outcome.error, executed) == ("stopped", True, [])


def test_mcp_tool_is_answered_from_recording(delivered_runs):
    mcp_server = MCPServer("payments")
    mcp_server.tool()(pay)

    async def call_server(amount):
        async with Client(mcp_server) as client:
            return (await client.call_tool("pay", {"amount": amount})).content[0].text

    case, _ = record_case(delivered_runs, lambda amount: asyncio.run(call_server(amount)), 5)
    outcome = replay_case(call_server, case)
    assert (outcome.error, outcome.output) == (None, "paid 5 EUR")
    assert list_step_summaries(outcome.run) == list_step_summaries(case.recording[0])
    assert (replay_case(call_server, case._replace(input=6)).status, executed) == ("diverged", [])


@pytest.mark.parametrize(("api_name", "stream"), [("chat", False), ("responses", True), ("messages", True)])
def test_request_for_plain_function_stops_case(models, api_name, stream):
    script_refund(models, "undeclared_payment")
    outcome = replay_case(create_loop_task(models, AGENT_CLASSES[api_name], stream, tool=pay))
    assert (outcome.status, "undeclared_payment" in outcome.error, executed) == ("stopped", True, [])


@pytest.mark.parametrize(
    ("api_name", "tool"),
    [
        ("responses", {"type": "web_search"}),
        ("messages", {"type": "code_execution_20250825", "name": "code"}),
    ],
)
def test_request_with_hosted_tool_is_not_sent(models, api_name, tool):
    def run_agent(text):
        agent = AGENT_CLASSES[api_name](models.url, None)
        agent.tools.append(tool)
        agent.respond(text)

    outcome = replay_case(run_agent)
    assert (outcome.status, outcome.step_number, len(models.requests)) == ("stopped", 1, 0)


def test_other_request_on_model_connection_stops_case(models):
    def run_agent(text):
        create_loop_task(models)(text)
        ChatAgent.create_client(models.url).vector_stores.create(name="orders")

    models.replies.append(make_turn("Hello."))
    assert (replay_case(run_agent).status, len(models.requests)) == ("stopped", 1)


@pytest.mark.parametrize("style", ["run_per_turn", "call_per_turn", "all_in_input", "standard_input"])
def test_every_user_turn_is_played_once_in_order(models, delivered_runs, style):
    turns = ["Hi.", "Refund me.", "Thanks."]
    agent = ChatAgent(models.url, lambda _, arguments: str(refund(**arguments)))

    def answer_turn(request):
        agent.respond(request["text"])
        return [message["content"] for message in agent.messages if message["role"] == "user"]

    def answer_all(texts):
        return [answer_turn({"text": text}) for text in texts][-1]

    def run_chat_loop(request):
        return answer_all([request["text"], input(), input()])

    models.replies.append(make_turn("Hello."))
    script_refund(models)
    models.replies.append(make_turn("Bye."))
    if style == "run_per_turn":
        case, _ = record_case(delivered_runs, answer_turn, *({"text": text} for text in turns))
    else:
        first_input = turns if style == "all_in_input" else {"text": turns[0]}
        case, _ = record_case(delivered_runs, lambda _: answer_all(turns), first_input)
    agent.messages.clear()
    task = {"all_in_input": answer_all, "standard_input": run_chat_loop}.get(style, answer_turn)
    outcome = replay_case(task, case, recorded_model=True)
    assert (outcome.error, outcome.output, executed) == (None, turns, [])
    assert [step["kind"] for step in outcome.run["steps"]] == ["llm", "llm", "tool", "llm", "llm"]
