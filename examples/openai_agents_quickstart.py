"""An OpenAI Agents support agent whose second refund exceeds the policy's limit and is blocked.

    python examples/openai_agents_quickstart.py

Needs the `openai-agents` extra, and the `server` extra or the AETHER_MONITORING_* variables. The model is
scripted, so it needs no API key.
"""

import asyncio

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

import aether
from aether.openai_agents import run

set_tracing_disabled(True)  # OpenAI's own tracing would need a key

# A stored policy has the same format, and the agent cannot modify it.
POLICY = {"mode": "block", "argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}]}


@function_tool
def refund(amount: int) -> str:
    """Pay an amount back to the customer."""
    print(f"  paying {amount}")
    return "paid"


def make_refund_call(amount):
    return [function_call("refund", {"amount": amount}, call_id=f"call-{amount}")]


model = ScriptedModel(
    [make_refund_call(40), [assistant_message("Your refund is paid.")], make_refund_call(900)]
)
agent = Agent(name="Support", instructions="Be concise.", model=model, tools=[refund])


async def main():
    for question in ("Please refund 40.", "Please refund 900."):
        print(question)
        try:
            result = await run(
                agent,
                question,
                workflow_id="openai-agents-quickstart",
                tenant_id="acme",
                guardrail_policy=POLICY,
            )
            print(f"  {result.final_output}")
        except aether.WorkflowGuardrailStop as stop:
            print(f"  stopped: {stop}")


asyncio.run(main())
