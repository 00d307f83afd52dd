"""Plays recorded conversations through a plain agent loop, and compares the stored runs with them.

A conversation is a list of messages in the OpenAI chat format, whose assistant messages have `usage`.
"""

import json
from collections import Counter

import aether
from support.model_agents import play_conversation


def list_turns(messages):
    return [message for message in messages if message["role"] == "assistant"]


def list_tool_names(messages):
    return [
        call["function"]["name"] for turn in list_turns(messages) for call in turn.get("tool_calls") or ()
    ]


def play_in_runs(models, agent_class, stream, conversations, workflow_id, tenant_id):
    """Play each conversation as one run. Returns the runs, the executions by tool, and the stop count."""
    runs, executions, stop_count = [], Counter(), 0
    for messages in conversations:
        models.replies.clear()
        models.replies += list_turns(messages)
        try:
            with aether.run(workflow_id, tenant_id) as run:
                runs.append(run)
                play_conversation(
                    agent_class, models.url, messages, stream, lambda name: executions.update([name])
                )
        except aether.WorkflowGuardrailStop:
            stop_count += 1
    return runs, executions, stop_count


def list_expected_steps(messages):
    """A tool's result is visible only if a later model call carries it."""
    steps, tool_steps, calls = [], [], {}
    for message in messages:
        if message["role"] == "assistant":
            usage = message["usage"]
            steps += [*tool_steps, ("llm", usage["prompt_tokens"], usage["completion_tokens"])]
            tool_steps, calls = [], {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        elif message["role"] == "tool":
            function = calls[message["tool_call_id"]]
            status = "failed" if message["content"].startswith("Error") else "success"
            tool_steps.append((function["name"], json.loads(function["arguments"]), status))
    return steps


def list_stored_steps(api, run):
    """Return the steps of `run` on the deployment `api`, in the form of `list_expected_steps`."""
    steps = api.get(f"/workflows/{run.tenant_id}/{run.workflow_id}/runs/{run.run_id}")["run"]["steps"]
    return [
        ("llm", step["input_tokens"], step["output_tokens"])
        if step["kind"] == "llm"
        else (
            step["tool_name"],
            step["function_calls"][0].get("arguments", {}),
            step.get("status", "success"),
        )
        for step in steps
    ]
