"""Messages in the OpenAI chat format, and model steps that have them."""

import json


def make_message(role, content):
    return {"role": role, "content": content}


def make_call(call_id, name, **arguments):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def make_result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def make_model_step(history, output, **fields):
    payloads = {"input_payload": {"messages": history}, "output_payload": output}
    return {"name": "chat", "kind": "llm", **payloads, **fields}
