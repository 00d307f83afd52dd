"""A model call that both a framework and a client integration see is one step."""

import asyncio

import openai
import pytest
from agents import Agent, OpenAIResponsesModel, function_tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph

import aether
import aether.langgraph
import aether.openai_agents
from aether._integrations.layers import claim_model_call
from support.model_agents import ChatAgent
from support.model_server import MODEL_SUFFIX, make_turn


@pytest.fixture(autouse=True)
def _instrument(workflow):
    aether.instrument()


def test_openai_agents_call_is_one_step_and_is_counted_once(workflow, models, executed_tools):
    @function_tool
    def refund(amount: int) -> str:
        executed_tools.append(amount)
        return "paid"

    workflow.set_policy(limits=[{"action": "refund", "max_calls": 1}], allowed_tools=["refund"])
    models.replies += [
        make_turn(None, ("transfer_to_billing", {})),
        make_turn(None, ("refund", {"amount": 5})),
        make_turn("Paid."),
    ]
    model = OpenAIResponsesModel("gpt-4.1", openai.AsyncOpenAI(base_url=models.url, api_key="none"))
    agent = Agent(name="triage", model=model, handoffs=[Agent(name="billing", model=model, tools=[refund])])
    asyncio.run(aether.openai_agents.run(agent, "Refund me.", **workflow.ids))
    assert executed_tools == [5]
    assert [step["model"] for step in workflow.list_steps("llm")] == ["gpt-4.1" + MODEL_SUFFIX] * 3
    assert [step["name"] for step in workflow.list_steps("tool")] == ["refund"]


@pytest.mark.parametrize("is_async", [False, True])
def test_langchain_call_is_one_step_and_a_direct_call_is_another(workflow, models, is_async):
    client = openai.OpenAI(base_url=models.url, api_key="none")

    class ClientModel(BaseChatModel):
        _llm_type = "client"

        def _generate(self, *_, **__):
            text = client.chat.completions.create(model="inner", messages=[]).choices[0].message.content
            return ChatResult(generations=[ChatGeneration(message=AIMessage(text))])

    def answer(state):
        message = ClientModel().invoke(state["messages"])
        client.chat.completions.create(model="direct", messages=[])
        return {"messages": [message]}

    graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()
    models.replies += [make_turn("Hi."), make_turn("Hi.")]
    if is_async:
        asyncio.run(aether.langgraph.ainvoke(graph, {"messages": ["Hello"]}, **workflow.ids))
    else:
        aether.langgraph.invoke(graph, {"messages": ["Hello"]}, **workflow.ids)
    steps = [(step["name"], step["model"]) for step in workflow.list_steps("llm")]
    assert steps == [("ClientModel", "inner" + MODEL_SUFFIX), ("chat", "direct" + MODEL_SUFFIX)]


def test_layer_that_does_not_handle_tools_leaves_their_check_to_the_client(workflow, models):
    workflow.set_policy(blocked_actions=["refund"])
    models.replies.append(make_turn(None, ("refund", {})))
    with aether.run(**workflow.ids), aether.step("span", "llm") as step:
        claim_model_call(step, handles_tools=False)
        with pytest.raises(aether.WorkflowGuardrailStop):
            ChatAgent(models.url, pytest.fail).respond()
    assert [(step["name"], step["input_tokens"]) for step in workflow.list_steps("llm")] == [("span", 100)]
