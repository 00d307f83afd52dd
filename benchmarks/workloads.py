"""The inputs of the comparison with MLflow, and the policy and monitor that each of their workflows has.

    standard   One root and 10 steps of about 300 bytes in and out.
    real       Recorded runs: the first third of each file.
    long       20 sub-agents of 10 standard steps each.
    documents  40 kB of retrieved text in 7 spans.
    retail     Conversations in the OpenAI form. In spans, JSON in input.value.
    airline    The same of another domain. In spans, also OpenInference's flattened attributes.
    turns      The retail conversations as one run per user turn.
    joined     Retail ones concatenated to 530 kB, in the Anthropic form. In spans, OpenTelemetry GenAI.

In a conversation, each model call is recorded with the system prompt, the tools and the whole history.
"""

import gzip
import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter

import conversation_runs
import other_runs
import otlp_bodies
from conversation_files import load_conversations
from latency import POLICY
from standard_run import make_standard_run

CONVERSATION_FILE_STEM = "gpt-4.1-2025-04-14"
# OpenInference doubles the size, and a request body is at most 4 MB.
MAX_BATCH_BYTES = 1_500_000
JOINED_HISTORY_BYTES = 430_000
MONITOR = {"name": "errors", "metric": "error_rate", "operator": ">", "threshold": 0.5, "window_seconds": 900}
GENERATED_WORKLOADS = {  # the generator, the number of runs, the batch size and the target
    "standard": (make_standard_run, 3_000, 50, 10),
    "long": (other_runs.make_long_run, 150, 3, 8),
    "documents": (other_runs.make_documents_run, 1_200, 25, 8),
}
CONVERSATION_WORKLOADS = ("retail", "airline", "turns", "joined")
WORKLOAD_NAMES = (*GENERATED_WORKLOADS, "real", *CONVERSATION_WORKLOADS)


@dataclass
class Workload:
    batches: list
    """Lists of runs, each of one workflow."""
    target_ratio: float | None = 8
    build_call_attributes: Callable = otlp_bodies.build_payload_attributes
    conversation_count: int | None = None

    @property
    def runs(self):
        return [run for batch in self.batches for run in batch]


def split_runs(runs, max_run_count=50):
    batches = []
    for _, workflow_runs in groupby(runs, itemgetter("workflow_id")):
        batch_bytes = MAX_BATCH_BYTES
        for run in workflow_runs:
            run_bytes = len(json.dumps(run))
            if batch_bytes + run_bytes > MAX_BATCH_BYTES or len(batches[-1]) == max_run_count:
                batches.append([])
                batch_bytes = 0
            batches[-1].append(run)
            batch_bytes += run_bytes
    return batches


def move_to_present(runs):
    """Shift all times so that the last run started an hour ago. Monitors ignore runs older than 16 days."""
    offset = (
        datetime.now(UTC) - timedelta(hours=1) - max(datetime.fromisoformat(r["started_at"]) for r in runs)
    )
    for record in (record for run in runs for record in (run, *run["steps"])):
        for name in record.keys() & {"started_at", "finished_at"}:
            record[name] = (datetime.fromisoformat(record[name]) + offset).isoformat()
    return runs


def load_real_runs(directory, share):
    runs = []
    for path in sorted(directory.rglob("*.jsonl.gz")):
        lines = gzip.decompress(path.read_bytes()).splitlines()
        runs += map(json.loads, lines[: math.ceil(share * len(lines))])
    by_workflow = groupby(runs, itemgetter("workflow_id"))
    return [run for _, workflow_runs in by_workflow for run in move_to_present(list(workflow_runs))]


def load_conversation_workload(name, directory, count):
    build_call, build_attributes = conversation_runs.build_openai_call, otlp_bodies.build_payload_attributes
    domain = "airline" if name == "airline" else "retail"
    conversations = load_conversations(directory / domain, count, CONVERSATION_FILE_STEM)
    if name == "airline":
        build_attributes = otlp_bodies.build_openinference_attributes
    elif name == "joined":
        conversations = list(conversation_runs.concatenate_conversations(conversations, JOINED_HISTORY_BYTES))
        build_call, build_attributes = (
            conversation_runs.build_anthropic_call,
            otlp_bodies.build_genai_attributes,
        )
    tools = conversation_runs.infer_tool_definitions(conversations)
    arguments = [(number, messages, tools, build_call) for number, messages in enumerate(conversations)]
    if name == "turns":  # By turn number: a session's turns arrive in order, and rarely together.
        sessions = [conversation_runs.build_turn_runs(*each) for each in arguments]
        runs = [turns[n] for n in range(max(map(len, sessions))) for turns in sessions if n < len(turns)]
    else:
        runs = [conversation_runs.build_run(*each) for each in arguments]
    target_ratio = 8 if name in ("retail", "airline") else None
    return Workload(split_runs(runs), target_ratio, build_attributes, len(conversations))


def load_workload(name, args):
    """Return None if `args` lacks the directory of its data."""
    if name in GENERATED_WORKLOADS:
        make_run, run_count, batch_size, target_ratio = GENERATED_WORKLOADS[name]
        runs = [make_run(n) for n in range(math.ceil(run_count * args.size))]
        return Workload(split_runs(move_to_present(runs), batch_size), target_ratio)
    if name == "real":
        return args.data and Workload(split_runs(load_real_runs(args.data, args.size / 3)))
    count = math.ceil(args.size * (200 if name == "turns" else 400))
    return args.conversations and load_conversation_workload(name, args.conversations, count)


def build_policy(runs):
    """Add a rule to POLICY: the commonest text argument of the last calls must come from a user or a tool."""
    run_calls = [[call for step in run["steps"] for call in step.get("function_calls") or ()] for run in runs]
    argument_counts = Counter(
        (calls[-1]["function_name"], name)
        for calls in run_calls
        for name, value in (calls[-1]["arguments"] if calls else {}).items()
        if isinstance(value, str)
    )
    tools = sorted({f"tool:{call['function_name']}" for calls in run_calls for call in calls})
    rules = [
        {"action": action, "argument": argument, "allowed_sources": ["input", *tools]}
        for (action, argument), _ in argument_counts.most_common(1)
    ]
    return POLICY | {"argument_sources": rules}


def configure_workflows(server, tenant_id, runs):
    for workflow_id, workflow_runs in groupby(runs, itemgetter("workflow_id")):
        path = f"/workflows/{tenant_id}/{workflow_id}"
        server.send_request("PUT", f"{path}/guardrails/policy", json=build_policy(list(workflow_runs)))
        server.send_request("POST", f"{path}/monitors", json=MONITOR)
