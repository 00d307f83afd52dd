"""Measures the latency of a verdict, a cold start and CLI commands, and the cost of a tenfold larger run."""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from statistics import median

import servers
import throughput
from report import get_p95, report_metric, time_calls_ms
from standard_run import make_standard_run, make_standard_steps

import aether
from aether_ingest.ingestion.pipeline import encode_rows
from aether_ingest.ingestion.rows import reduce_run
from aether_stack.database.migrator import apply_migrations

POLICY = {
    "mode": "warn",
    "blocked_actions": ["wire_money"],
    "dynamic_baseline": {"functions_from_history": True},
}


def measure_guardrail_p95(server, workflow_id, repetitions=400):
    """Return the p95 latency in milliseconds of `guardrail()` on the standard run, through the SDK."""
    os.environ.update(server.sdk_environment)
    timings = []
    for n in range(repetitions + 20):
        aether.init(workflow_id=workflow_id, tenant_id="bench")
        for step in make_standard_steps(n):
            aether.log_step(**step)
        start_time = time.perf_counter()
        assessed = aether.guardrail().assessed
        timings.append((time.perf_counter() - start_time) * 1000)
        if not assessed:
            raise SystemExit("error: a run was not assessed")
    return get_p95(sorted(timings[20:]))


def measure_verdict_latency(cluster_url, directory):
    os.environ["AETHER_DATA_DIR"] = directory
    with servers.start_stack(servers.create_database(cluster_url)) as server:
        server.send_request("PUT", "/workflows/bench/standard/guardrails/policy", json=POLICY)
        bodies = map(
            throughput.encode_native_body,
            throughput.split_into_batches([make_standard_run(n) for n in range(2000)]),
        )
        throughput.send_bodies(server, "/api/ingest", bodies, throughput.NATIVE_HEADERS)
        server.wait_until_assessed()
        report_metric(
            "guardrail(), full baseline and a policy, p95",
            measure_guardrail_p95(server, "standard"),
            "ms",
            at_most=25,
        )
        for arguments in (["--help"], ["history", "bench", "standard"], ["alerts"]):
            command = [sys.executable, "-m", "aether_stack", *arguments]
            timings = time_calls_ms(
                lambda _, command=command: subprocess.run(command, check=True, capture_output=True), 5
            )
            report_metric(f"aether-observer {arguments[0]}", median(timings), "ms")


def measure_cold_start(directory):
    from support.lambda_runtime import build_and_extract_zip, build_url_event, start_lambda_function
    from support.supabase import start_data_api, start_postgres

    package = build_and_extract_zip(Path(directory))
    with start_postgres(17) as database:
        apply_migrations(database.get_url())
        with start_data_api(database.get_url(user="supabase_admin"), Path(directory)) as (url, key):
            transports = {
                "psycopg": {"AETHER_DATABASE_URL": database.get_url()},
                "supabase": {"SUPABASE_URL": url, "SUPABASE_SECRET_KEY": key},
            }
            for name, settings in transports.items():
                settings["AETHER_ADMIN_PASSWORD"], durations = servers.ADMIN_CREDENTIALS[1], []
                for n in range(5):
                    body = json.dumps(make_standard_run(n, workflow_id=name)).encode()
                    start_time = time.perf_counter()
                    with start_lambda_function(*package, settings) as invoke:
                        response = invoke(
                            build_url_event("POST", "/observe", body, servers.ADMIN_CREDENTIALS)
                        )
                        durations.append(time.perf_counter() - start_time)
                    if response["statusCode"] != 200:
                        raise SystemExit(f"error: {response}")
                report_metric(
                    f"Lambda zip, cold start to a verdict, {name}", median(durations), "s", at_most=1.5
                )


def _make_sized_run(n, workflow_id, step_count, distinct_tool_count):
    run = make_standard_run(n, workflow_id=workflow_id)
    run["steps"] = [step for part in range(step_count // 10) for step in make_standard_steps(n * 1000 + part)]
    for index, step in enumerate(run["steps"][1::2]):
        name = f"tool_{index % distinct_tool_count}"
        call = {"function_name": name, "arguments": {"account": f"a{n}-{index % distinct_tool_count}"}}
        step |= {"name": name, "tool_name": name, "function_calls": [call]}
    return run


def measure_complexity(cluster_url):
    with servers.start_function(servers.create_database(cluster_url)) as server:

        def measure_time_and_memory(step_count, distinct_tool_count):
            runs = [
                _make_sized_run(n, f"{step_count}-{distinct_tool_count}", step_count, distinct_tool_count)
                for n in range(21)
            ]
            bodies = [json.dumps(run) for run in runs]
            timings = time_calls_ms(lambda n: server.send_request("POST", "/observe", content=bodies[n]), 20)
            encode_rows([reduce_run(runs[1])])
            tracemalloc.start()
            encode_rows([reduce_run(json.loads(bodies[0]))])
            memory = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return median(timings), memory

        for name, small_size, large_size in (
            ("steps", (400, 20), (4000, 20)),
            ("tools and values", (1000, 50), (1000, 500)),
        ):
            small_cost, large_cost = (
                measure_time_and_memory(*small_size),
                measure_time_and_memory(*large_size),
            )
            report_metric(
                f"Ten times the {name}: time ({large_cost[0]:.0f} ms)",
                large_cost[0] / small_cost[0],
                "times",
                at_most=12,
            )
            report_metric(f"Ten times the {name}: memory", large_cost[1] / small_cost[1], "times", at_most=12)

        fact_counts = []
        for start_index, end_index in ((0, 1000), (1000, 10_000)):
            for start in range(start_index, end_index, 100):
                runs = [_make_sized_run(n, "unique-values", 10, 5) for n in range(start, start + 100)]
                server.send_request("POST", "/api/ingest?assess=true", json={"runs": runs})
            query = (
                "select count(*) from aether.facts where workflow = (select max(id) from aether.workflows)"
            )
            fact_counts.append(servers.query_scalar(server.database_url, query))
        report_metric(
            f"Ten times the runs, all values new: facts ({fact_counts[1]:,})",
            fact_counts[1] / fact_counts[0],
            "times",
            at_most=1.5,
        )
