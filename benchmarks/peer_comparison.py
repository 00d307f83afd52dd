"""Compares `serve` with MLflow on the same runs, Postgres server and cores: rate, disk and CPU time."""

import math
import time
from collections import defaultdict
from contextlib import contextmanager
from statistics import median

import psycopg
import servers
import throughput
import workloads
from otlp_bodies import encode_otlp_body
from report import report_metric, report_ratios, time_calls_ms

# MLflow is slower, and slows further as its tables grow, so a round sends it only this many of the batches.
MLFLOW_BATCH_COUNT = 16
OTLP_TARGET_RATIO = 5
OTLP_HEADERS = {"content-type": "application/x-protobuf", "x-mlflow-experiment-id": "0"}
# With keep-alive, all connections could stay on one of MLflow's worker processes, and so on one core.
MLFLOW_HEADERS = OTLP_HEADERS | {"connection": "close"}
ASSESSED_RUNS_QUERY = """
select count(*) from aether.assessments
where position is not null and workflow in (select id from aether.workflows where tenant_id = %s)
"""
# One snapshot: a trace leaves its table in the transaction that queues its run.
HAS_BACKLOG_QUERY = """
select exists (select from aether.traces where error is null) or exists (select from aether.assessment_queue)
"""
# Without the staged spans, whose free pages later spans reuse.
DATABASE_SIZE_QUERY = """
select sum(pg_total_relation_size(oid))::bigint from pg_class
where relkind = 'r' and relnamespace::regnamespace::text in ('aether', 'public')
    and relname not in ('traces', 'trace_parts', 'trace_values')
"""


def count_spans(batches):
    return sum(len(run["steps"]) + 1 for batch in batches for run in batch)


def encode_bodies(batches, tenant_id, encode_body, *arguments):
    return [encode_body([run | {"tenant_id": tenant_id} for run in batch], *arguments) for batch in batches]


def sample_evenly(batches, count):
    count = min(count, len(batches))
    return [batches[n * len(batches) // count] for n in range(count)]


def wait_until_assessed(stack):
    """Skips the traces' quiet period, which is a delay and not work."""
    with psycopg.connect(stack.database_url, autocommit=True) as connection:
        connection.execute("update aether.traces set due_at = now() where due_at > now()")
        while connection.execute(HAS_BACKLOG_QUERY).fetchone()[0]:
            time.sleep(0.02)


@contextmanager
def measure_costs(server, samples):
    """Append the block's duration, CPU times and disk growth to the lists in `samples`."""
    pids = {"server CPU": server.process.pid, "database CPU": servers.get_postmaster_pid(server.database_url)}

    def read_totals():
        servers.query_scalar(server.database_url, "checkpoint")
        totals = {name: servers.get_tree_cpu_seconds(pid) for name, pid in pids.items()}
        return totals | {"disk": servers.query_scalar(server.database_url, DATABASE_SIZE_QUERY)}

    totals_before, start_time = read_totals(), time.perf_counter()
    yield
    samples["seconds"].append(time.perf_counter() - start_time)
    for name, total in read_totals().items():
        samples[name].append(total - totals_before[name])


def send_to_mlflow(mlflow, workload, batches, tenant_id, samples):
    bodies = encode_bodies(batches, tenant_id, encode_otlp_body, workload.build_call_attributes)
    count_before = servers.query_scalar(mlflow.database_url, "select count(*) from spans")
    with measure_costs(mlflow, samples):
        throughput.send_bodies(mlflow, throughput.TRACES_PATH, bodies, MLFLOW_HEADERS)
    samples["spans"].append(
        servers.query_scalar(mlflow.database_url, "select count(*) from spans") - count_before
    )


def send_to_aether(stack, workload, batches, tenant_id, samples, is_otlp):
    if is_otlp:
        bodies = encode_bodies(batches, tenant_id, encode_otlp_body, workload.build_call_attributes)
        request = throughput.TRACES_PATH, bodies, OTLP_HEADERS
    else:
        bodies = encode_bodies(batches, tenant_id, throughput.encode_native_body)
        request = throughput.INGEST_PATH, bodies, throughput.NATIVE_HEADERS
    workloads.configure_workflows(stack, tenant_id, workload.runs)
    with measure_costs(stack, samples):
        start_time = time.perf_counter()
        throughput.send_bodies(stack, *request)
        samples["commit seconds"].append(time.perf_counter() - start_time)
        wait_until_assessed(stack)
    assessed_count = servers.query_scalar(stack.database_url, ASSESSED_RUNS_QUERY, tenant_id)
    if assessed_count != sum(map(len, batches)):
        raise SystemExit(f"error: {tenant_id} has {assessed_count} assessed runs of {sum(map(len, batches))}")
    samples["spans"].append(count_spans(batches))


def compute_rates(samples, duration_name="seconds"):
    return [spans / seconds for spans, seconds in zip(samples["spans"], samples[duration_name], strict=True)]


def report_results(workload, samples):
    mlflow_rates = compute_rates(samples["MLflow"])
    report_metric("MLflow, committed", median(mlflow_rates), "spans/s")
    for label, rates, target in (
        ("/api/ingest, stored and assessed", compute_rates(samples["/api/ingest"]), workload.target_ratio),
        ("/v1/traces, committed", compute_rates(samples["/v1/traces"], "commit seconds"), None),
        ("/v1/traces, assembled and assessed", compute_rates(samples["/v1/traces"]), OTLP_TARGET_RATIO),
    ):
        report_metric(label, median(rates), "spans/s")
        report_ratios("against MLflow", rates, mlflow_rates, at_least=target)
    unit = "conversation" if workload.conversation_count else "run"
    spans_per_unit = count_spans(workload.batches) / (workload.conversation_count or len(workload.runs))
    for name, costs in samples.items():
        unit_count = sum(costs["spans"]) / spans_per_unit
        report_metric(f"{name}, disk per {unit}", sum(costs["disk"]) / unit_count / 1000, "kB")
        for cost in ("database CPU", "server CPU"):
            report_metric(f"  {cost} per {unit}", 1000 * sum(costs[cost]) / unit_count, "ms")


def compare_workload(mlflow, stack, name, workload, round_count):
    """Each round sends the same runs under new tenants, to the servers in turn."""
    run_count, span_count = len(workload.runs), count_spans(workload.batches)
    print(f"\n{name}: {run_count:,} runs with {span_count:,} spans in {len(workload.batches)} batches")
    servers.query_scalar(mlflow.database_url, "truncate trace_info cascade")

    def run_round(label, samples, batch_count):
        batches = sample_evenly(workload.batches, batch_count)
        send_to_mlflow(mlflow, workload, sample_evenly(batches, MLFLOW_BATCH_COUNT), label, samples["MLflow"])
        send_to_aether(stack, workload, batches, f"{label}-native", samples["/api/ingest"], is_otlp=False)
        send_to_aether(stack, workload, batches, f"{label}-otlp", samples["/v1/traces"], is_otlp=True)

    warm_up_samples, samples = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    run_round(f"{name}-warm-up", warm_up_samples, throughput.SENDER_COUNT)
    for round_index in range(round_count):
        run_round(f"{name}-{round_index}", samples, math.inf)
    report_results(workload, samples)


def report_listing_latency(mlflow, stack, workflow_path):
    location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}
    search = {"locations": [location], "max_results": 50}
    mlflow_timings = time_calls_ms(
        lambda _: mlflow.send_request("POST", "/api/3.0/mlflow/traces/search", json=search), 15
    )
    timings = time_calls_ms(lambda _: stack.send_request("GET", f"{workflow_path}/history"), 15)
    report_metric("Newest 50 runs", median(timings), "ms")
    report_metric("  against MLflow", median(timings) / median(mlflow_timings), "times", at_most=0.5)


def warm_up_mlflow(mlflow):
    """Reach each of its worker processes, which import much on their first request."""
    batches = [[workloads.make_standard_run(n)] for n in range(64)]
    bodies = encode_bodies(batches, "warm-up", encode_otlp_body)
    throughput.send_bodies(mlflow, throughput.TRACES_PATH, bodies, MLFLOW_HEADERS)


def compare_with_mlflow(cluster_url, directory, names, args):
    with (
        servers.start_mlflow(servers.create_database(cluster_url), directory) as mlflow,
        servers.start_stack(servers.create_database(cluster_url)) as stack,
    ):
        throughput.start_workers(stack)
        warm_up_mlflow(mlflow)
        for name in names:
            if workload := workloads.load_workload(name, args):
                compare_workload(mlflow, stack, name, workload, args.rounds)
                workflow_path = f"/workflows/{name}-0-native/{workload.runs[0]['workflow_id']}"
                report_listing_latency(mlflow, stack, workflow_path)
        print()
        report_metric(
            "Peak memory of serve's main process", servers.get_peak_memory_mb(stack.process.pid), "MB"
        )
        worker_memory = max(map(servers.get_peak_memory_mb, stack.list_worker_pids()))
        report_metric("Peak memory of a worker", worker_memory, "MB")
