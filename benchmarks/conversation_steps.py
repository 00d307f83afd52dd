"""Converts recorded conversations to the steps that an agent loop logs. Each model call has the history."""

import json
from itertools import cycle

_MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id")
_LONG_RESULT_ROWS = 6


def build_openai_steps(messages):
    """Return keyword arguments for `aether.log_step`, in the OpenAI chat form."""
    history = [{name: message[name] for name in _MESSAGE_FIELDS if name in message} for message in messages]
    steps, calls = [], {}
    for index, message in enumerate(history):
        if message["role"] == "assistant":
            steps.append(_build_model_step({"messages": history[:index]}, message))
            calls = {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        elif message["role"] == "tool":
            steps.append(_build_tool_step(calls[message["tool_call_id"]], message["content"]))
    return steps


def build_anthropic_steps(messages):
    """The same in the Anthropic form, with tool definitions, long results and a moving cache breakpoint."""
    system = "\n".join(message["content"] for message in messages if message["role"] == "system")
    functions = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    tools = list({function["name"]: _build_tool_definition(function) for function in functions}.values())
    steps, history, calls = [], [], {}
    for message in messages:
        blocks = [{"type": "text", "text": message["content"]}] if message.get("content") else []
        if message["role"] == "assistant":
            calls = {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
            blocks += [
                {
                    "type": "tool_use",
                    "id": call_id,
                    "name": call["name"],
                    "input": json.loads(call["arguments"]),
                }
                for call_id, call in calls.items()
            ]
            request = {"system": system, "tools": tools, "messages": _add_cache_breakpoint(history)}
            history.append({"role": "assistant", "content": blocks})
            steps.append(_build_model_step(request, history[-1]))
        elif message["role"] == "tool":
            result = "\n".join(f"{row}: {message['content']}" for row in range(_LONG_RESULT_ROWS))
            block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": result}
            history.append({"role": "user", "content": [block]})
            steps.append(_build_tool_step(calls[message["tool_call_id"]], result))
        elif message["role"] == "user":
            history.append({"role": "user", "content": blocks})
    return steps


def join_conversations(conversations, turn_count, count):
    """Return `count` conversations of `turn_count` model calls, each made of consecutive `conversations`."""
    source = (message for messages in cycle(conversations) for message in messages[1:])
    joined = []
    for _ in range(count):
        messages = [conversations[0][0], next(message for message in source if message["role"] == "user")]
        for _ in range(turn_count):
            while (message := next(source))["role"] != "assistant":
                messages.append(message)
            messages.append(message)
        joined.append(messages)
    return joined


def _add_cache_breakpoint(history):
    if not history or not history[-1]["content"]:
        return history.copy()
    *blocks, last_block = history[-1]["content"]
    content = [*blocks, last_block | {"cache_control": {"type": "ephemeral"}}]
    return [*history[:-1], history[-1] | {"content": content}]


def _build_tool_definition(function):
    properties = {
        name: {"type": "string", "description": f"The {name.replace('_', ' ')}."}
        for name in json.loads(function["arguments"])
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "name": function["name"],
        "description": function["name"].replace("_", " "),
        "input_schema": schema,
    }


def _build_model_step(request, reply):
    fields = {"name": "chat", "kind": "llm", "model": "gpt-4.1", "input_tokens": 4_000, "output_tokens": 80}
    return fields | {"input_payload": request, "output_payload": reply}


def _build_tool_step(function, result):
    fields = {"name": function["name"], "kind": "tool", "tool_name": function["name"]}
    return fields | {"input_payload": json.loads(function["arguments"]), "output_payload": result}


STEP_BUILDERS = {"OpenAI conversations": build_openai_steps, "Anthropic conversations": build_anthropic_steps}
