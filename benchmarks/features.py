"""Measures decisions, replay, CLI commands and embedded mode."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from uuid import UUID

import scale_data
import servers
import throughput
from latency import POLICY
from report import get_p95, report_metric, time_calls_ms
from standard_run import make_standard_run, make_standard_steps

import aether
from aether_stack.cli.main import COMMANDS
from aether_stack.database import postgres

RUN_COUNT = 5000
EMBEDDED_MODE_SCRIPT = (
    "import aether; aether.init('local', 'bench'); assert aether.guardrail().assessed; print(flush=True)"
)


def time_call_seconds(action, *arguments):
    start_time = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start_time


def run_cli(*arguments):
    command = [sys.executable, "-m", "aether_stack", *map(str, arguments)]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"error: {arguments} exited with status {result.returncode}: {result.stderr[-500:]}")


def time_command(name, *arguments):
    report_metric(f"aether-observer {name}", median(time_calls_ms(lambda _: run_cli(*arguments), 3)), "ms")


def measure_decisions_and_scores(server):
    server.send_request("PUT", f"{scale_data.WORKFLOW_PATH}/guardrails/policy", json=POLICY)
    throughput.send_bodies(server, "/api/ingest", scale_data.encode_run_batches(0, RUN_COUNT), {})
    server.wait_until_assessed()
    for name, make_record in (("decisions", scale_data.make_decision), ("scores", scale_data.make_score)):
        bodies = list(scale_data.encode_record_batches(name, [make_record(n) for n in range(RUN_COUNT)]))
        elapsed_seconds = time_call_seconds(throughput.send_bodies, server, "/api/ingest", bodies, {})
        report_metric(f"/api/ingest, {name}", RUN_COUNT / elapsed_seconds, "records/s")
    timings = time_calls_ms(
        lambda n: server.send_request("POST", "/decisions", json=scale_data.make_decision(RUN_COUNT + n)), 100
    )
    report_metric("POST /decisions, p95", get_p95(timings), "ms")
    timings = time_calls_ms(lambda n: scale_data.exercise_approval(server, 2000 + n), 100)
    report_metric("Requesting, granting and consuming an approval, p95", get_p95(timings), "ms")


@aether.tool(query=True)
def get_order(order):
    return make_standard_steps(0)[0]["output_payload"]


def measure_replay():
    for call_count in (10, 100, 1000):

        def call_tools(alternative, call_count=call_count):
            for order in range(call_count):
                get_order(order)

        with aether.run("replayed", "bench"):
            decision = aether.record_decision(chosen="refund", alternatives=["escalate"])
            call_tools(None)
        aether.flush()

        def replay_decision(_, decision=decision, call_tools=call_tools):
            if error := aether.replay(decision.decision_id, "escalate", call_tools).error:
                raise SystemExit(f"error: {error}")

        report_metric(
            f"aether.replay by id, {call_count:,} tool calls", median(time_calls_ms(replay_decision, 5)), "ms"
        )


def encode_evidence(event_count):
    """Encode evidence with a chain of events on which both sides agree."""
    shared_fields = dict.fromkeys(("trace_id", "execution_id"), str(UUID(int=0)))
    shared_fields |= {"layer": "agent", "signal": "refund", "outcome": "success"}
    shared_fields |= {"clock_offset_ms": 0, "uncertainty_ms": 1}
    chain = [
        shared_fields
        | {"event_id": str(UUID(int=n + 1)), "parent_event_id": str(UUID(int=n)) if n else None}
        | {"timestamp": scale_data.get_start_time(n).isoformat()}
        for n in range(event_count)
    ]
    sides = {side: [event | {"source_id": side} for event in chain] for side in ("observations", "witnesses")}
    return json.dumps({"tenant_id": "bench", "run_id": str(UUID(int=0)), **sides})


def measure_cli_commands(directory):
    for name in COMMANDS:
        time_command(f"{name} --help", name, "--help")
    path = directory / "input.json"
    for run_count in (1, RUN_COUNT // 10, RUN_COUNT):
        name = f"file-{run_count}"
        path.write_text(
            "\n".join(json.dumps(make_standard_run(n, workflow_id=name)) for n in range(run_count))
        )
        report_metric(
            f"aether-observer observe, {run_count:,} runs", time_call_seconds(run_cli, "observe", path), "s"
        )
        report_metric(
            f"aether-observer export, {run_count:,} runs",
            time_call_seconds(run_cli, "export", "bench", name),
            "s",
        )
    midpoint_time = scale_data.get_start_time(RUN_COUNT).isoformat()
    time_command(
        "compare", "compare", "bench", name, "--by", "period", f"/{midpoint_time}", f"{midpoint_time}/"
    )
    for event_count in (50, 500):
        path.write_text(encode_evidence(event_count))
        time_command(f"observability analyze, {event_count} events", "observability", "analyze", path)


def measure_embedded_startup(directory):
    """Measure the time from process start to the first verdict."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AETHER_")}
    environment["AETHER_DATA_DIR"] = str(directory / "local")

    def time_first_verdict(name):
        start_time = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [sys.executable, "-c", EMBEDDED_MODE_SCRIPT], env=environment, **pipes
        ) as process:
            if not process.stdout.readline():
                raise SystemExit("error: there was no verdict without a server")
            report_metric(f"No server, to the first verdict: {name}", time.perf_counter() - start_time, "s")

    for name in ("a new data directory", "Postgres is stopped"):
        time_first_verdict(name)
        while (directory / "local" / "postgres" / "postmaster.pid").exists():
            time.sleep(0.05)
    with postgres.run_embedded_postgres(directory / "local"):
        time_first_verdict("Postgres is running")


def measure_features(cluster_url, directory):
    os.environ["AETHER_DATA_DIR"] = directory
    with servers.start_stack(servers.create_database(cluster_url)) as server:
        os.environ.update(server.sdk_environment)
        measure_decisions_and_scores(server)
        measure_replay()
        measure_cli_commands(Path(directory))
    measure_embedded_startup(Path(directory))
