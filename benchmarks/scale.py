"""Measures writes, reads and deletion with millions of assessed runs. A missed target gives exit status 1.

    python benchmarks/scale.py [--runs 3000000] [--keep DIRECTORY] [--only PART ...] [--cache-gb 2]

One day of runs is sent through the API, and scale_copies.py multiplies it. A million runs need 9 GB of disk.
The page cache of the data files is evicted at the start, and whenever it has grown by --cache-gb.
Each measurement of `deletion` removes the oldest two or three days from a database that is kept.
"""

import argparse
import gzip
import math
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import scale_copies
import scale_reads
import servers
import throughput
from latency import POLICY, measure_guardrail_p95
from report import get_p95, missed_targets, report_metric, time_calls_ms
from scale_data import RUNS_PER_DAY, WORKFLOW_PATH, encode_run_batches, send_runs

from aether_stack.database import postgres

SMALL_RUN_COUNT = 10_000
PARTS = ("writes", "reads", "sql", "dashboard", "deletion")
LOAD_SETTINGS = ("wal_level = minimal", "max_wal_senders = 0", "autovacuum = off")
WORKFLOW_RUNS = "aether.runs where workflow = (select id from aether.workflows where workflow_id = 'w0')"


@contextmanager
def start_loaded_stack(database_url, run_count):
    with servers.start_stack(database_url) as server:
        scale_copies.reserve_ids(database_url)
        server.send_request("PUT", f"{WORKFLOW_PATH}/guardrails/policy", json=POLICY)
        send_runs(server, run_count)
        while servers.query_scalar(database_url, "select exists (select from aether.stale_scores)"):
            time.sleep(0.5)
        servers.query_scalar(database_url, "vacuum analyze")  # autovacuum would keep up at a realistic rate
        yield server


def build_database(data_directory, run_count):
    with postgres.run_embedded_postgres(data_directory) as cluster_url:
        for role in ("anon", "authenticated", "service_role"):  # these roles enable row-level security
            servers.query_scalar(cluster_url, f"create role {role}")
        database_url = servers.create_database(cluster_url, "scale")
        with start_loaded_stack(database_url, RUNS_PER_DAY):
            for setting in LOAD_SETTINGS:
                servers.query_scalar(cluster_url, f"alter system set {setting}")
    with postgres.run_embedded_postgres(data_directory) as cluster_url:
        servers.query_scalar(cluster_url, "alter system reset all")  # takes effect at the next start
        scale_copies.multiply_runs(database_url, max(math.ceil(run_count / RUNS_PER_DAY), 5))


def read_page_cache_bytes():
    return int(Path("/proc/meminfo").read_text().partition("\nCached:")[2].split()[0]) * 1024


def evict_data_files(data_directory):
    for path in data_directory.glob("*/base/*/*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def limit_page_cache(data_directory, max_bytes):
    """Runs forever. Unlike a cgroup, this needs no privileges."""
    while True:
        evict_data_files(data_directory)
        initial_bytes = read_page_cache_bytes()
        while read_page_cache_bytes() - initial_bytes < max_bytes:
            time.sleep(0.5)


def measure_write_speed(server, label, start_index):
    run_batches = encode_run_batches(start_index, start_index + 4400, f"timed-{time.time_ns()}")
    rate = throughput.measure_ingest_rate(
        server,
        "/api/ingest",
        [gzip.compress(body, 1) for body in run_batches],
        throughput.NATIVE_HEADERS,
        "select sum(assessed_runs)::bigint from aether.baselines",
        server.wait_until_assessed,
    )
    report_metric(f"At {label} runs: stored and assessed", rate, "runs/s")
    return rate, report_metric(f"At {label} runs: guardrail() p95", measure_guardrail_p95(server, "w0"), "ms")


def compare_write_speeds(server, cluster_url):
    with start_loaded_stack(servers.create_database(cluster_url), SMALL_RUN_COUNT) as small_server:
        small_rate, small_p95 = measure_write_speed(small_server, f"{SMALL_RUN_COUNT:,}", SMALL_RUN_COUNT)
    rate, p95 = measure_write_speed(server, "all", RUNS_PER_DAY)
    report_metric("Ingest, slower by", small_rate / rate, "times", at_most=1.5)
    report_metric("guardrail(), slower by", p95 / small_p95, "times", at_most=1.5)
    return max(small_rate, rate)


def measure_deletion(server, first_start, peak_ingest_rate):
    query = f"select array(select array[run_id, user_id] from {WORKFLOW_RUNS} order by started_at limit 22)"
    *runs, (_, user_id) = servers.query_scalar(server.database_url, query)
    timings = time_calls_ms(lambda n: server.send_request("DELETE", f"{WORKFLOW_PATH}/runs/{runs[n][0]}"), 20)
    report_metric("Deleting a run", get_p95(timings), "ms p95", at_most=200)
    days = (datetime.now(UTC) - first_start).days - 2
    expired_runs = (
        "aether.runs where workflow = any(array(select id from aether.workflows))"
        f" and started_at < aether.compute_retention_cutoff({days})"
    )
    expired_count = servers.query_scalar(server.database_url, f"select count(*) from {expired_runs}")
    server.send_request("PUT", "/tenants/bench/retention", json={"days": days})
    with psycopg.connect(server.database_url, autocommit=True) as connection:
        start_time = time.perf_counter()
        connection.execute("update aether.jobs set remaining = 1 where name = 'apply_retention'")
        while connection.execute(f"select from {expired_runs} limit 1").rowcount:
            time.sleep(0.2)
    rate = expired_count / (time.perf_counter() - start_time)
    report_metric(f"Retention of {expired_count:,} runs", rate, "runs/s")
    if peak_ingest_rate:
        report_metric("  against the peak rate of ingest", rate / peak_ingest_rate, "times", at_least=3)
    server.send_request("PUT", "/tenants/bench/retention", json={"days": None})
    start_time = time.perf_counter()
    deleted_count = server.send_request("DELETE", f"/tenants/bench/users/{user_id}").json()["deleted"]
    report_metric(f"Deleting a user with {deleted_count} runs", time.perf_counter() - start_time, "s")


def measure_at_scale(server, cluster_url, parts):
    first_start, last_day_start, run_count, size_bytes = (
        servers.query_scalar(server.database_url, query)
        for query in (
            f"select min(started_at) from {WORKFLOW_RUNS}",
            f"select started_at from {WORKFLOW_RUNS} and run_id = 'run-0'",
            "select sum(runs)::bigint from aether.rollups where grain = 'day'",
            "select pg_database_size(current_database())",
        )
    )
    report_metric(f"Database of {run_count:,} runs", size_bytes / 1e9, "GB")
    end_time = last_day_start + timedelta(days=1)
    scale_reads.add_monitor_and_evaluations(server)
    results = {}
    measurements = {
        "writes": lambda: compare_write_speeds(server, cluster_url),
        "reads": lambda: scale_reads.measure_api_reads(server, end_time, (end_time - first_start).days),
        "sql": lambda: scale_reads.measure_sql_views(server, end_time),
        "dashboard": lambda: scale_reads.measure_dashboard_pages(server),
        "deletion": lambda: measure_deletion(server, first_start, results.get("writes")),
    }
    for name in parts:
        results[name] = measurements[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3_000_000, help="rounded up to whole days, at least five")
    parser.add_argument("--keep", type=Path, help="build the database here, or use the one that is here")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cache-gb", type=float, default=2, help="the limit of the page cache")
    args = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        os.environ["AETHER_DATA_DIR"] = temporary_directory
        data_directory = args.keep or Path(temporary_directory, "database")
        if not any(data_directory.glob("*/PG_VERSION")):
            build_database(data_directory, args.runs)
        with (
            postgres.run_embedded_postgres(data_directory) as cluster_url,
            servers.start_stack(servers.create_database(cluster_url, "scale")) as server,
        ):
            threading.Thread(
                target=limit_page_cache, args=(data_directory, args.cache_gb * 1e9), daemon=True
            ).start()
            measure_at_scale(server, cluster_url, args.only)
    return bool(missed_targets)


if __name__ == "__main__":
    sys.exit(main())
