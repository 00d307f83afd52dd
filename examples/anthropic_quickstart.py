"""A plain loop on the `anthropic` client, whose second refund exceeds the policy's limit and is blocked.

    python examples/anthropic_quickstart.py

Needs `anthropic`, and the `server` extra or the AETHER_MONITORING_* variables. The model is scripted, so it
needs no API key.
"""

import json

import anthropic
import httpx2

import aether

aether.instrument()

# A stored policy has the same format, and the agent cannot modify it.
POLICY = {"mode": "block", "argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}]}
TOOLS = [
    {"name": "refund", "input_schema": {"type": "object", "properties": {"amount": {"type": "integer"}}}}
]


def play_model(request):
    """Request a refund of the amount in the question, and then confirm it."""
    content = json.loads(request.content)["messages"][-1]["content"]
    block = {"type": "text", "text": "Your refund is paid."}
    if isinstance(content, str):
        amount = int(content.split()[-1].rstrip("."))
        block = {"type": "tool_use", "id": "1", "name": "refund", "input": {"amount": amount}}
    return httpx2.Response(
        200, json={"content": [block], "usage": {"input_tokens": 640, "output_tokens": 25}}
    )


# With an API key, this is `anthropic.Anthropic()`.
client = anthropic.Anthropic(
    api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(play_model))
)


def refund(amount):
    print(f"  paying {amount}")
    return "paid"


def answer_question(question):
    messages = [{"role": "user", "content": question}]
    while True:
        message = client.messages.create(
            model="claude-sonnet-4-6", max_tokens=500, messages=messages, tools=TOOLS
        )
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": refund(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        if not results:
            return message.content[0].text
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


for question in ("Please refund 40.", "Please refund 900."):
    print(question)
    try:
        with aether.run("anthropic-quickstart", "acme", input_payload=question, guardrail_policy=POLICY):
            print(f"  {answer_question(question)}")
    except aether.WorkflowGuardrailStop as stop:
        print(f"  stopped: {stop}")
