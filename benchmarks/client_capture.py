"""Checks that `aether.instrument()` records real conversations exactly, and that a blocked tool never runs.

    python benchmarks/client_capture.py DIRECTORY [--conversations 200]

DIRECTORY holds .jsonl.gz files whose lines have `messages` in the OpenAI chat format, with `usage` on each
assistant message. A scripted loopback server plays them to a plain loop on each API's real client, streamed
and not, and the runs go to a real deployment. The exit status is 1 if anything differs.
"""

import argparse
import os
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from conversation_files import load_conversations

import aether
from aether_stack.database.migrator import apply_migrations
from aether_stack.database.postgres import run_embedded_postgres

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import played_conversations as played
from support.deployment import start_deployment
from support.model_agents import AGENT_CLASSES
from support.model_server import serve_models

TENANT_ID = "benchmark"
BLOCKED_PREFIXES = ("cancel_", "return_", "exchange_", "book_")


def check_recording(api, models, agent_class, stream, conversations):
    runs, _, _ = played.play_in_runs(models, agent_class, stream, conversations, "recorded", TENANT_ID)
    aether.flush(600)
    equal_count = step_count = token_count = 0
    for run, messages in zip(runs, conversations, strict=True):
        steps = played.list_stored_steps(api, run)
        equal_count += steps == played.list_expected_steps(messages)
        step_count += len(steps)
        token_count += sum(step[1] + step[2] for step in steps if step[0] == "llm")
    print(f"  {equal_count} of {len(runs)} runs equal the file: {step_count:,} steps, {token_count:,} tokens")
    return equal_count == len(runs)


def check_blocking(api, models, agent_class, stream, conversations):
    names_by_conversation = [set(played.list_tool_names(messages)) for messages in conversations]
    blocked = {name for names in names_by_conversation for name in names if name.startswith(BLOCKED_PREFIXES)}
    policy = {"mode": "block", "blocked_actions": sorted(blocked)}
    api.put(f"/workflows/{TENANT_ID}/guarded/guardrails/policy", policy)
    _, executions, stop_count = played.play_in_runs(
        models, agent_class, stream, conversations, "guarded", TENANT_ID
    )
    expected_stop_count = sum(bool(names & blocked) for names in names_by_conversation)
    blocked_count = sum(executions[name] for name in blocked)
    print(
        f"  {stop_count} runs stopped, of {expected_stop_count} that request a blocked tool; "
        f"{blocked_count} blocked and {executions.total() - blocked_count:,} allowed calls ran"
    )
    return (stop_count, blocked_count) == (expected_stop_count, 0)


def check_each_api(conversations):
    results = []
    with TemporaryDirectory() as directory, run_embedded_postgres(Path(directory)) as database_url:
        apply_migrations(database_url)
        with start_deployment(database_url) as api, serve_models() as models:
            os.environ.update(api.get_environment(api.create_key("agent", TENANT_ID)))
            os.environ["AETHER_DATA_DIR"] = str(Path(directory, "agent"))
            aether.instrument()
            for (name, agent_class), stream in product(AGENT_CLASSES.items(), (False, True)):
                print(f"{name}{', streamed' if stream else ''}", flush=True)
                results.append(check_recording(api, models, agent_class, stream, conversations))
                results.append(check_blocking(api, models, agent_class, stream, conversations))
            aether.flush(600)
    return all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--conversations", type=int, default=200)
    args = parser.parse_args()
    sys.exit(not check_each_api(load_conversations(args.directory, args.conversations)))
