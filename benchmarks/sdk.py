"""Compares the SDK's recording overhead with opentelemetry-sdk's, and checks that a burst of runs is stored.

    python benchmarks/sdk.py [DIRECTORY] [--runs 1000] [--conversations 200] [--processes 5] [--burst 10000]

Each figure is the median over fresh processes that send to a loopback sink, with masking and the spool
on. The burst goes to a real deployment. DIRECTORY has recorded conversations, as for
client_capture.py. With it, the comparison is repeated on those, also in the Anthropic form with long tool
results, and the bytes sent and stored are measured for ten times the turns. The exit status is 1 if a target
is missed.
"""

import argparse
import gzip
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from conversation_files import load_conversations
from conversation_steps import STEP_BUILDERS, join_conversations
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from standard_run import SPANS_PER_RUN

from aether.normalization.sharing.expansion import expand_run

BENCHMARKS_DIRECTORY = Path(__file__).parent
BYTECODE_DIRECTORY = TemporaryDirectory()
BASELINE_SUBJECT = "opentelemetry"
AETHER_SUBJECTS = ("aether_log_step", "aether_step")
PACKAGES = {
    BASELINE_SUBJECT: ["opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"],
    **{subject: ["aether-monitoring"] for subject in AETHER_SUBJECTS},
}
MAX_RATIO_TO_BASELINE = {
    "caller CPU, µs per step": 0.5,
    "total CPU, µs per step": 0.5,
    "import to first step, ms": 0.5,
    "installed packages": 0.99,
}
MAX_CONVERSATION_RATIO_TO_BASELINE = {"caller CPU, µs per step": 0.33, "total CPU, µs per step": 0.33}
TURN_COUNTS = (20, 200)
GROWTH_RUN_COUNT = 10
MAX_GROWTH = 12

received_counts = Counter()


class SinkHandler(BaseHTTPRequestHandler):
    """Counts the received spans, so that a subject cannot appear faster by dropping them."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        received_counts["bytes sent"] += len(body)
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        received_counts["bytes sent, uncompressed"] += len(body)
        if self.path == "/v1/traces":
            resources = ExportTraceServiceRequest.FromString(body).resource_spans
            spans, response_body = (
                sum(len(scope.spans) for resource in resources for scope in resource.scope_spans),
                b"",
            )
        else:
            runs = [expand_run(run) for run in json.loads(body).get("runs", [])]
            spans, response_body = sum(1 + len(run["steps"]) for run in runs), b'{"accepted":%d}' % len(runs)
        received_counts["spans"] += spans
        self.send_response(200)
        self.send_header("Content-Length", str(len(response_body)))
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *_):
        pass


def run_subject(subject, url, runs, password="unused"):
    """`runs` is a number of standard runs, or a list of each run's steps, of which the first is a warm-up."""
    inherited_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("AETHER", "OTEL"))
    }
    inherited_environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with TemporaryDirectory() as directory:
        variables = {
            "PYTHONPYCACHEPREFIX": BYTECODE_DIRECTORY.name,
            "AETHER_DATA_DIR": directory,
            "AETHER_MONITORING_DASHBOARD_URL": url,
            "AETHER_MONITORING_USERNAME": "admin",
            "AETHER_MONITORING_PASSWORD": password,
        }
        run_source = str(runs) if isinstance(runs, int) else Path(directory, "runs.pickle")
        if isinstance(run_source, Path):
            run_source.write_bytes(pickle.dumps(runs))
        command = [sys.executable, BENCHMARKS_DIRECTORY / "sdk_subject.py", subject, url, run_source]
        return json.loads(subprocess.check_output(command, env=inherited_environment | variables))


def collect_dependencies(names, packages):
    """Add to `packages` the transitive dependencies of `names`, without extras."""
    for name in set(map(canonicalize_name, names)) - packages:
        packages.add(name)
        requirements = map(Requirement, distribution(name).requires or [])
        collect_dependencies(
            [
                requirement.name
                for requirement in requirements
                if not requirement.marker or requirement.marker.evaluate({"extra": ""})
            ],
            packages,
        )
    return packages


@contextmanager
def serve_sink():
    with ThreadingHTTPServer(("127.0.0.1", 0), SinkHandler) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{sink.server_port}"
        sink.shutdown()


@contextmanager
def start_real_deployment():
    """Yield the deployment and its admin's password."""
    sys.path.insert(0, str(BENCHMARKS_DIRECTORY.parent / "tests"))
    from aether_stack.database.migrator import apply_migrations
    from aether_stack.database.postgres import run_embedded_postgres
    from support.deployment import ADMIN, start_deployment

    with TemporaryDirectory() as directory, run_embedded_postgres(Path(directory)) as url:
        apply_migrations(url)
        with start_deployment(url) as api:
            yield api, ADMIN[1]


def compare_subjects(title, runs, process_count, max_ratios):
    samples = {subject: [] for subject in (BASELINE_SUBJECT, *AETHER_SUBJECTS)}
    span_count = runs * SPANS_PER_RUN if isinstance(runs, int) else sum(len(steps) + 1 for steps in runs)
    with serve_sink() as url:
        for subject in samples:
            run_subject(subject, url, 1)  # compiles the bytecode, as an installation would have
        for _ in range(process_count):
            for subject, subject_samples in samples.items():
                received_counts.clear()
                subject_samples.append(run_subject(subject, url, runs))
                subject_samples[-1]["installed packages"] = len(
                    collect_dependencies(PACKAGES[subject], set())
                )
                if received_counts["spans"] != span_count + 2:
                    raise SystemExit(f"{subject}: received only {received_counts['spans']} spans")

    print(f"{title:28}{BASELINE_SUBJECT:>14}" + "".join(f"{subject:>20}" for subject in AETHER_SUBJECTS))
    all_targets_met = True
    for metric in samples[BASELINE_SUBJECT][0]:
        baseline, *aether_values = (
            median(sample[metric] for sample in subject_samples) for subject_samples in samples.values()
        )
        cells = "".join(f"{f'{value:.1f} ({value / baseline:.2f}×)':>20}" for value in aether_values)
        verdict = ""
        if metric in max_ratios:
            verdict = "met" if max(aether_values) <= baseline * max_ratios[metric] else "MISSED"
        all_targets_met &= verdict != "MISSED"
        print(f"{metric:28}{baseline:14.1f}{cells}  {verdict}")
    return all_targets_met


def check_burst_delivery(run_count):
    with start_real_deployment() as (api, password):
        start_time = time.perf_counter()
        run_subject(AETHER_SUBJECTS[0], api.url, run_count - 1, password)
        elapsed_seconds = time.perf_counter() - start_time
        stored_count = api.execute_sql("select count(*) from aether.runs")[0]["count"]
    print(f"A burst of {run_count:,} runs: {stored_count:,} stored, in {elapsed_seconds:.1f} s")
    return stored_count == run_count


def measure_stored_bytes(api):
    """Return the size of all rows, as Postgres has compressed them. Page sizes would hide a small total."""
    columns = api.execute_sql(
        "select attrelid::regclass::text as table_name, attname from pg_attribute"
        " join pg_class on pg_class.oid = attrelid"
        " where relnamespace = 'aether'::regnamespace and relkind = 'r' and attnum > 0 and not attisdropped"
    )
    sums = (
        f"""(select coalesce(sum(pg_column_size("{column["attname"]}")), 0) from {column["table_name"]})"""
        for column in columns
    )
    return api.execute_sql(f"select sum(size)::bigint from (values ({'), ('.join(sums)})) sizes (size)")[0][
        "sum"
    ]


def measure_bytes(runs):
    """Return the bytes that `runs` take in requests and in a database."""
    received_counts.clear()
    with serve_sink() as url, start_real_deployment() as (api, password):
        initial_bytes = measure_stored_bytes(api)
        run_subject(AETHER_SUBJECTS[0], url, runs)
        run_subject(AETHER_SUBJECTS[0], api.url, runs, password)
        if api.execute_sql("select count(*) from aether.runs")[0]["count"] != len(runs) + 1:
            raise SystemExit("error: the deployment did not store every conversation")
        stored_bytes = measure_stored_bytes(api) - initial_bytes
    sent_bytes = {name: count for name, count in received_counts.items() if name.startswith("bytes")}
    return sent_bytes | {"bytes stored": stored_bytes}


def check_growth(conversations, build_steps):
    """Compare conversations of `TURN_COUNTS` model calls, which are joined from the recorded ones."""
    short_sizes, long_sizes = (
        measure_bytes(list(map(build_steps, join_conversations(conversations, turn_count, GROWTH_RUN_COUNT))))
        for turn_count in TURN_COUNTS
    )
    print(f"{'Turns':28}" + "".join(f"{turn_count:14}" for turn_count in TURN_COUNTS))
    for name, short_size in short_sizes.items():
        growth = long_sizes[name] / short_size
        cells = "".join(f"{size // GROWTH_RUN_COUNT:14,}" for size in (short_size, long_sizes[name]))
        print(f"{name:28}{cells}{growth:8.1f}×  {'met' if growth <= MAX_GROWTH else 'MISSED'}")
    return all(long_sizes[name] <= size * MAX_GROWTH for name, size in short_sizes.items())


def check_conversations(conversations, process_count):
    results = []
    for title, build_steps in STEP_BUILDERS.items():
        print()
        runs = list(map(build_steps, [conversations[0], *conversations]))
        results.append(compare_subjects(title, runs, process_count, MAX_CONVERSATION_RATIO_TO_BASELINE))
        results.append(check_growth(conversations, build_steps))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--conversations", type=int, default=200, help="conversations in each process")
    parser.add_argument("--runs", type=int, default=1_000, help="runs in each process")
    parser.add_argument("--processes", type=int, default=5)
    parser.add_argument("--burst", type=int, default=10_000, help="runs in the burst; 0 skips the burst")
    args = parser.parse_args()
    results = [
        compare_subjects("Standard run", args.runs, args.processes, MAX_RATIO_TO_BASELINE),
        not args.burst or check_burst_delivery(args.burst),
    ]
    if args.directory:
        results += check_conversations(load_conversations(args.directory, args.conversations), args.processes)
    sys.exit(not all(results))
