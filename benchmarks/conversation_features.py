"""Times search, transcripts, sessions, provenance, monitors, datasets, experiments and evaluators.

Each is timed through the API and the CLI, on a small and a large workflow of real conversations.
"""

import math
import os
from collections import Counter
from pathlib import Path
from statistics import median

import conversation_runs
import servers
import throughput
import workloads
from conversation_files import join_user_turns, load_conversations
from features import run_cli, time_call_seconds
from report import report_metric, time_calls_ms

from support.judge_server import API_KEY, make_completion, serve_judge

# The number of conversations, of user turns in the longest, and of cases.
SIZES = {"small": (10, 5, 10), "large": (1_000, 50, 200)}
TASK_SOURCE = "def answer(question):\n    return question\n"
JUDGE = {"name": "solved", "prompt": "Did the agent solve the request?"}


def build_runs(conversations, turn_count):
    """Return a run for each conversation, then a long one as the run `whole` and as the session `chat`."""
    tools, build_call = (
        conversation_runs.infer_tool_definitions(conversations),
        conversation_runs.build_openai_call,
    )
    runs = [
        conversation_runs.build_run(n, messages, tools, build_call)
        for n, messages in enumerate(conversations)
    ]
    messages = join_user_turns(conversations, turn_count)
    long_run = conversation_runs.build_run(-1, messages, tools, build_call) | {"run_id": "whole"}
    turns = conversation_runs.build_turn_runs(-2, messages, tools, build_call)
    return [*runs, long_run, *(run | {"session_id": "chat"} for run in turns)]


def list_operations(runs, case_count, directory):
    """Return, by name, the API request and the CLI command, in which `...` is the tenant and the workflow."""
    words = Counter(word for run in runs for word in str(run["input_payload"]).split() if word.isalpha())
    [(word, _)] = words.most_common(1)
    task_path = directory / "task.py"
    task_path.write_text(TASK_SOURCE)
    experiment_options = ["--dataset", "cases", "--task", f"{task_path}:answer", "--scorer", "valid_json"]
    monitor_options = ["--metric", "error_rate", "--above", "0.5", "--window", "15m"]
    limit = ["--limit", case_count]
    return {
        "Search, a common word": (("GET", f"/history?text={word}"), ["history", ..., "--text", word]),
        "Search, a phrase": (("GET", '/history?text="gift card"'), ["history", ..., "--text", '"gift card"']),
        "The longest run's transcript": (("GET", "/runs/whole/transcript"), ["transcript", ..., "whole"]),
        "The longest session's transcript": (
            ("GET", "/sessions/chat/transcript"),
            ["transcript", ..., "--session", "chat"],
        ),
        "Listing sessions": (("GET", "/sessions"), None),
        "The longest run with its provenance": (("GET", "/runs/whole"), None),
        "Backtest with argument_sources": (
            ("POST", "/guardrails/backtest", workloads.build_policy(runs)),
            None,
        ),
        "Listing monitors": (("GET", "/monitors"), ["monitors", "list", ...]),
        "Previewing a monitor": (
            ("POST", "/monitors/preview", workloads.MONITOR),
            ["monitors", "preview", ..., *monitor_options],
        ),
        "Adding runs to a dataset": (None, ["dataset", "add", ..., "cases", *limit]),
        "Reading a dataset": (("GET", "/datasets/cases/cases"), ["dataset", "export", ..., "cases"]),
        "Running an experiment": (
            None,
            ["experiment", "run", ..., "trial", *experiment_options, "--min-score", "valid_json=0"],
        ),
        "Reading an experiment": (
            ("GET", "/experiments/trial/comparison"),
            ["experiment", "show", ..., "trial"],
        ),
        "Applying a scorer": (None, ["evaluators", "apply", ..., "--scorer", "valid_json", *limit]),
        "Trying a judge that answers at once": (
            ("POST", "/evaluator-trials", JUDGE),
            ["evaluators", "try", ..., JUDGE["name"], "--prompt", JUDGE["prompt"]],
        ),
    }


def measure_workflow(server, tenant_id, runs, case_count, directory):
    workloads.configure_workflows(server, tenant_id, runs)
    batches = workloads.split_runs([run | {"tenant_id": tenant_id} for run in runs])
    bodies = map(throughput.encode_native_body, batches)
    throughput.send_bodies(server, throughput.INGEST_PATH, bodies, throughput.NATIVE_HEADERS)
    server.wait_until_assessed()
    workflow = tenant_id, runs[0]["workflow_id"]

    def send_request(method, path, body=None):
        server.send_request(method, "/workflows/{}/{}".format(*workflow) + path, json=body)

    for name, (request, command) in list_operations(runs, case_count, directory).items():
        if request:
            timings = time_calls_ms(lambda _, request=request: send_request(*request), 3)
            report_metric(f"{name}, API", median(timings), "ms")
        if command:  # Once, because a command that writes has less to do the second time.
            index = command.index(...)
            seconds = time_call_seconds(run_cli, *command[:index], *workflow, *command[index + 1 :])
            report_metric(f"{name}, CLI", 1000 * seconds, "ms")


def measure_conversation_features(cluster_url, directory, args):
    os.environ["AETHER_DATA_DIR"] = directory
    with serve_judge() as judge:
        judge.respond = lambda _: make_completion({"reason": "It did.", "value": True})
        variables = {"AETHER_LLM_BASE_URL": f"{judge.url}/v1", "AETHER_LLM_API_KEY": API_KEY}
        database_url = servers.create_database(cluster_url)
        with servers.start_stack(database_url, AETHER_LLM_MODEL="gpt-4o-mini", **variables) as server:
            os.environ.update(server.sdk_environment)
            for label, sizes in SIZES.items():
                count, turn_count, case_count = (
                    max(minimum, math.ceil(size * min(args.size, 1)))
                    for minimum, size in zip(SIZES["small"], sizes, strict=True)
                )
                conversations = load_conversations(args.conversations / "retail", count)
                print(
                    f"\n{len(conversations):,} conversations, one of {turn_count} turns, {case_count} cases"
                )
                runs = build_runs(conversations, turn_count)
                measure_workflow(server, label, runs, case_count, Path(directory))
