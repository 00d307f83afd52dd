"""Runs the same tools as an agent of each framework, on the real `openai` client and a loopback server."""

import asyncio

import agents
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL = "gpt-4.1"
PROMPT = "Refund me."


def create_langchain_model(url):
    return ChatOpenAI(model=MODEL, base_url=url, api_key="none", stream_usage=True, max_retries=0)


def create_pydantic_ai_model(url):
    return OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none"))


def create_openai_agents_model(url):
    return agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(base_url=url, api_key="none"))


def convert_to_langchain_tools(functions):
    return [tool(function, description="A tool.") for function in functions]


async def collect_items(iterator):
    return [item async for item in iterator]


def run_pydantic_ai(mode, url, functions, **options):
    agent = pydantic_ai.Agent(create_pydantic_ai_model(url), tools=functions, name="support", **options)

    async def stream():
        async with agent.run_stream(PROMPT) as result:
            return await result.get_output()

    if mode == "sync":
        return agent.run_sync(PROMPT).output
    return asyncio.run(agent.run(PROMPT)).output if mode == "async" else asyncio.run(stream())


def run_langchain(mode, url, functions, **options):
    agent = create_agent(
        create_langchain_model(url), convert_to_langchain_tools(functions), name="support", **options
    )
    state, stream_mode = {"messages": [PROMPT]}, ["messages", "values"]
    match mode:
        case "sync":
            state = agent.invoke(state)
        case "async":
            state = asyncio.run(agent.ainvoke(state))
        case "stream":
            state = list(agent.stream(state, stream_mode=stream_mode))[-1][1]
        case "astream":
            state = asyncio.run(collect_items(agent.astream(state, stream_mode=stream_mode)))[-1][1]
    return state.get("structured_response") or state["messages"][-1].content


def run_openai_agents(mode, url, functions, **options):
    tools = [agents.function_tool(function) for function in functions]
    agent = agents.Agent(name="support", model=create_openai_agents_model(url), tools=tools, **options)

    async def stream():
        result = agents.Runner.run_streamed(agent, PROMPT)
        await collect_items(result.stream_events())
        return result

    if mode == "sync":
        return agents.Runner.run_sync(agent, PROMPT).final_output
    return asyncio.run(agents.Runner.run(agent, PROMPT) if mode == "async" else stream()).final_output


RUNNERS = {"pydantic_ai": run_pydantic_ai, "langchain": run_langchain, "openai_agents": run_openai_agents}
