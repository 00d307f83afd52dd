"""Count the gate's false alarms and detections on recorded conversations, with `task_id` as the case.

    python benchmarks/gate.py DIRECTORY

DIRECTORY has DOMAIN/MODEL.jsonl.gz files of tau2-bench, with four trials of each task. Trials 0 and 1 of a
model are compared with its trials 2 and 3, which should pass, and then each model with each other one.
"""

import argparse
import gzip
import json
import sys
from itertools import permutations
from pathlib import Path
from tempfile import TemporaryDirectory

import servers
from report import missed_targets, report_metric

from aether_stack.database import postgres

KNOWN_REGRESSION = ("retail", "claude-3-7-sonnet-20250219", "gpt-4.1-mini-2025-04-14")


def convert_conversation(domain, model, line):
    """Return a run with only the conversation's outcomes, since behaviour does not gate."""
    conversation = json.loads(line)
    steps = [
        {"name": "chat", "kind": "llm", "model": conversation["model"]}
        | {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
        for message in conversation["messages"]
        if (usage := message.get("usage"))
    ]
    return {
        "tenant_id": "bench",
        "workflow_id": domain,
        "run_id": f"{model}-{conversation['task_id']}-{conversation['trial']}",
        "started_at": "2026-01-01T00:00:00Z",
        "latency_ms": 1000 * conversation["duration_seconds"],
        "workflow_version": model,
        "tags": [f"{model}-half-{conversation['trial'] // 2}"],
        "metadata": {"case_id": conversation["task_id"]},
        "scores": {"reward": conversation["reward"]},
        "steps": steps,
    }


def has_regression(server, domain, by, a, b):
    parameters = {"by": by, "a": a, "b": b}
    result = server.send_request("GET", f"/workflows/bench/{domain}/compare", params=parameters).json()
    reward = next(row for row in result["metrics"] if row["metric"] == "score: reward")
    failures = ", ".join(row["metric"] for row in result["metrics"] if row["gate"] == "regressed")
    print(
        f"  {domain} {a} to {b}: reward {reward['value_a']:.2f} to {reward['value_b']:.2f}, "
        f"p {reward['p_value']:.3f}, detectable {reward['detectable_difference']:.2f}; "
        + (f"fails on {failures}" if failures else "passes")
    )
    return result["regression"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    paths = sorted(parser.parse_args().directory.glob("*/*.jsonl.gz"))
    if not paths:
        parser.error("DIRECTORY has no DOMAIN/MODEL.jsonl.gz files")
    files = {(path.parent.name, path.name.removesuffix(".jsonl.gz")): path for path in paths}
    with (
        TemporaryDirectory() as directory,
        postgres.run_embedded_postgres(Path(directory)) as cluster_url,
        servers.start_function(servers.create_database(cluster_url)) as server,
    ):
        for (domain, model), path in files.items():
            lines = gzip.decompress(path.read_bytes()).splitlines()
            runs = [convert_conversation(domain, model, line) for line in lines]
            server.send_request("POST", "/api/ingest", json={"runs": runs})
        false_alarm_count = sum(
            has_regression(server, domain, "tag", f"{model}-half-0", f"{model}-half-1")
            for domain, model in files
        )
        report_metric(f"Unchanged models that fail the gate, of {len(files)}", false_alarm_count, at_most=1)
        failed_changes = [
            (domain, a, b)
            for (domain, a), (other_domain, b) in permutations(files, 2)
            if domain == other_domain and has_regression(server, domain, "version", a, b)
        ]
        label = "{}: {} to {} fails the gate".format(*KNOWN_REGRESSION)
        report_metric(label, int(KNOWN_REGRESSION in failed_changes), at_least=1)
    return 1 if missed_targets else 0


if __name__ == "__main__":
    sys.exit(main())
