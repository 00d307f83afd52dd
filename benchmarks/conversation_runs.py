"""Converts chat logs to runs as a client integration records them: each model call has the whole history."""

import json
from datetime import UTC, datetime, timedelta
from itertools import pairwise

MODEL = "gpt-4.1"
_START_TIME = datetime.now(UTC) - timedelta(days=2)


def infer_tool_definitions(conversations):
    """Chat logs have no tool definitions, so derive each tool's parameters from its calls."""
    parameters_by_tool = {}
    for call in (call for messages in conversations for m in messages for call in m.get("tool_calls") or ()):
        parameters_by_tool.setdefault(call["function"]["name"], {}).update(
            (name, {"type": "array" if isinstance(value, list) else "string"})
            for name, value in json.loads(call["function"]["arguments"]).items()
        )
    return [
        {"name": name, "parameters": {"type": "object", "properties": properties}}
        for name, properties in sorted(parameters_by_tool.items())
    ]


def build_openai_call(history, answer, tools):
    """Return the input and output payloads of one model call."""
    definitions = [{"type": "function", "function": tool} for tool in tools]
    return {"model": MODEL, "messages": history, "tools": definitions}, answer


def _convert_to_anthropic(message):
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": blocks}


def build_anthropic_call(history, answer, tools):
    request = {
        "model": MODEL,
        "system": history[0]["content"],
        "messages": [_convert_to_anthropic(message) for message in history[1:]],
        "tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools],
    }
    return request, _convert_to_anthropic(answer)


def _build_steps(messages, indexes, tools, build_call):
    history = [{key: value for key, value in m.items() if key != "usage"} for m in messages]
    functions = {call["id"]: call["function"] for m in messages for call in m.get("tool_calls") or ()}
    for index in indexes:
        message = messages[index]
        if message["role"] == "assistant":
            request, response = build_call(history[:index], history[index], tools)
            usage = message.get("usage") or {}
            yield {
                "name": "chat",
                "kind": "llm",
                "model": MODEL,
                "input_tokens": usage.get("prompt_tokens"),
                "output_tokens": usage.get("completion_tokens"),
                "input_payload": request,
                "output_payload": response,
            }
        elif message["role"] == "tool":
            function = functions[message["tool_call_id"]]
            name, arguments = function["name"], json.loads(function["arguments"])
            yield {
                "name": name,
                "kind": "tool",
                "tool_name": name,
                "function_calls": [{"function_name": name, "arguments": arguments}],
                "input_payload": arguments,
                "output_payload": message["content"],
            }


def _format_interval(start_seconds, duration_seconds):
    start_time = _START_TIME + timedelta(seconds=start_seconds)
    end_time = start_time + timedelta(seconds=duration_seconds)
    return {"started_at": start_time.isoformat(), "finished_at": end_time.isoformat()}


def build_run(number, messages, tools, build_call, indexes=None):
    """Return the run of conversation `number` that records the messages at `indexes`, by default all."""
    indexes = indexes or range(len(messages))
    start_seconds = number * 120 + indexes[0]
    steps = list(_build_steps(messages, indexes, tools, build_call))
    texts = {
        role: [messages[index]["content"] for index in indexes if messages[index]["role"] == role] or [None]
        for role in ("user", "assistant")
    }
    return {
        "tenant_id": "benchmark",
        "workflow_id": "support",
        "run_id": f"conversation-{number}-{indexes[0]}",
        "session_id": f"session-{number}",
        "input_payload": texts["user"][0],
        "output_payload": texts["assistant"][-1],
        "steps": [step | _format_interval(start_seconds + n, 0.9) for n, step in enumerate(steps)],
    } | _format_interval(start_seconds, len(steps))


def build_turn_runs(number, messages, tools, build_call):
    """Return one run for each user message that was answered, all in one session."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    turns = [range(start, end) for start, end in pairwise([*starts, len(messages)]) if end - start > 1]
    return [build_run(number, messages, tools, build_call, indexes) for indexes in turns]


def concatenate_conversations(conversations, recorded_bytes):
    """Yield disjoint concatenations, each cut where its model calls repeat `recorded_bytes` of history."""
    messages, history_bytes, total_bytes = [], 0, 0
    for conversation in conversations:
        for message in conversation[bool(messages) :]:
            messages.append(message)
            total_bytes += history_bytes if message["role"] == "assistant" else 0
            history_bytes += len(json.dumps(message))
            if total_bytes >= recorded_bytes and message["role"] == "assistant":
                yield messages
                messages, history_bytes, total_bytes = [], 0, 0
                break
