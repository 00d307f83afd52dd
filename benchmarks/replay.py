"""Times the replay of real conversations with recorded model answers.

    python benchmarks/replay.py DIRECTORY [--conversations 200]

DIRECTORY holds .jsonl.gz files whose lines have `messages` in the OpenAI chat format. An agent on the real
`openai` client, whose tools are `@aether.tool` functions, is recorded against a scripted loopback server.
The server is then stopped, and the same function is replayed. The exit status is 1 unless every case
completes with its recorded output and no tool executes.
"""

import argparse
import os
import sys
import time
from collections import Counter, deque
from pathlib import Path
from tempfile import TemporaryDirectory

from conversation_files import load_conversations

import aether
from aether._experiments.engine import execute_cases  # noqa: PLC2701
from aether._experiments.outcome import ReplayCase  # noqa: PLC2701
from aether.normalization.sharing.expansion import expand_run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import played_conversations as played
from support.model_agents import ChatAgent
from support.model_server import serve_models
from support.replay_tools import executed
from support.sdk import serve_mock_endpoint

QUERY_PREFIXES = ("get_", "find_", "list_", "search_", "calculate", "think")
tool_results = deque()


def create_tool(name):
    @aether.tool(name, query=name.startswith(QUERY_PREFIXES))
    def execute_tool(**arguments):
        executed.append(name)
        return tool_results.popleft()

    return execute_tool


def create_task(url, conversations):
    tools = {
        name: create_tool(name) for messages in conversations for name in played.list_tool_names(messages)
    }
    system_prompt = conversations[0][0]["content"]

    def answer_customer(turns):
        agent = ChatAgent(url, lambda name, arguments: tools[name](**arguments), False, system_prompt, tools)
        with aether.run("retail", input_payload=turns) as run:
            for turn in turns:
                agent.respond(turn)
            run.set(output_payload=agent.messages[-1]["content"])
        return agent.messages[-1]["content"]

    return answer_customer


def drop_unanswered_messages(messages):
    """A conversation ends with the user's farewell, or with a transfer to a person."""
    while messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        messages = messages[:-1]
    return messages


def record_cases(conversations):
    with serve_mock_endpoint() as endpoint, serve_models() as models:
        os.environ["AETHER_MONITORING_DASHBOARD_URL"] = endpoint.url
        aether.instrument()
        task = create_task(models.url, conversations)
        for messages in conversations:
            models.replies += played.list_turns(messages)
            tool_results.extend(message["content"] for message in messages if message["role"] == "tool")
            task([message["content"] for message in messages if message["role"] == "user"])
        aether.flush(600)
        runs = map(expand_run, endpoint.list_records())
        return task, [ReplayCase(run["run_id"], run["input_payload"], [run]) for run in runs]


def measure_replay(conversations):
    task, cases = record_cases(conversations)
    recorded_count = len(executed.list_names())
    executed.clear()
    started_at = time.perf_counter()
    outcomes = list(execute_cases(task, cases, recorded_model=True))
    elapsed_seconds = time.perf_counter() - started_at
    equal_count = sum(item.output == cases[item.index].recording[0]["output_payload"] for item in outcomes)
    step_count = sum(len(item.run["steps"]) for item in outcomes)
    print(f"{len(outcomes)} cases with {step_count:,} steps in {elapsed_seconds:.1f} s")
    print(f"statuses: {dict(Counter(item.status for item in outcomes))}; {equal_count} equal outputs")
    print(f"tool executions: {recorded_count:,} when recorded, {len(executed.list_names())} when replayed")
    for error, count in Counter(item.error for item in outcomes if item.error).most_common(5):
        print(f"  {count} x {error}")
    return equal_count == len(conversations) and executed == []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--conversations", type=int, default=200)
    args = parser.parse_args()
    sample = load_conversations(args.directory, args.conversations)
    with TemporaryDirectory() as data_directory:
        os.environ |= {"AETHER_DATA_DIR": data_directory, "AETHER_GUARDRAILS_ON_NO_ANSWER": "run"}
        os.environ |= {"AETHER_MONITORING_USERNAME": "agent", "AETHER_MONITORING_PASSWORD": "none"}
        sys.exit(not measure_replay([drop_unanswered_messages(messages) for messages in sample]))
