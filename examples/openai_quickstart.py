"""A plain loop on the `openai` client, whose second refund exceeds the policy's limit and is blocked.

    python examples/openai_quickstart.py

Needs `openai`, and the `server` extra or the AETHER_MONITORING_* variables. The model is scripted, so it
needs no API key.
"""

import json

import httpx2
import openai

import aether

aether.instrument()

# A stored policy has the same format, and the agent cannot modify it.
POLICY = {"mode": "block", "argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}]}
PARAMETERS = {"type": "object", "properties": {"amount": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": PARAMETERS}}]


def play_model(request):
    """Request a refund of the amount in the question, and then confirm it."""
    last_message = json.loads(request.content)["messages"][-1]
    message = {"role": "assistant", "content": "Your refund is paid."}
    if last_message["role"] == "user":
        amount = int(last_message["content"].split()[-1].rstrip("."))
        function = {"name": "refund", "arguments": json.dumps({"amount": amount})}
        message = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    usage = {"prompt_tokens": 640, "completion_tokens": 25}
    return httpx2.Response(200, json={"choices": [{"message": message}], "usage": usage})


# With an API key, this is `openai.OpenAI()`.
client = openai.OpenAI(api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(play_model)))


def refund(amount):
    print(f"  paying {amount}")
    return "paid"


def answer_question(question):
    messages = [{"role": "user", "content": question}]
    while True:
        response = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = refund(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


for question in ("Please refund 40.", "Please refund 900."):
    print(question)
    try:
        with aether.run("openai-quickstart", "acme", input_payload=question, guardrail_policy=POLICY):
            print(f"  {answer_question(question)}")
    except aether.WorkflowGuardrailStop as stop:
        print(f"  stopped: {stop}")
