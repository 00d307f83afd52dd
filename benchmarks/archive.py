"""Measures archiving to a local S3 server, and checks that every run reads the same afterwards.

python benchmarks/archive.py CONVERSATIONS_DIRECTORY [--conversations 500] [--turn-runs]
"""

import argparse
import os
import sys
import tempfile
import time
from hashlib import sha256
from itertools import batched
from pathlib import Path
from statistics import median

import psycopg
import servers
from conversation_files import load_conversations
from conversation_runs import build_openai_call, build_run, build_turn_runs, infer_tool_definitions
from report import report_metric, time_calls_ms

from aether_stack.database import postgres

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.s3_server import start_s3_server

WORKFLOW_PATH, ARCHIVE_PATH = "/workflows/benchmark/support", "/tenants/benchmark/archive"


def measure_tables(database_url):
    """Return the bytes of each table with its indexes, without dead rows."""
    with psycopg.connect(database_url, autocommit=True) as db:
        db.execute("vacuum full")
        query = """select relname, pg_total_relation_size(oid) from pg_class
            where relnamespace = 'aether'::regnamespace and relkind = 'r'"""
        return dict(db.execute(query).fetchall())


def compute_response_digests(server, paths):
    return {path: sha256(server.send_request("GET", path).content).digest() for path in paths}


def report_opening(server, label, run_paths):
    timings = time_calls_ms(lambda n: server.send_request("GET", run_paths[n % len(run_paths)]), 50)
    report_metric(f"Opening a run {label}, median", median(timings), "ms")


def archive_runs(server):
    """Return the final status."""
    status = server.send_request("PUT", ARCHIVE_PATH, json={"days": 1}).json()
    while status["backlog_run_count"]:
        if status["last_error"]:
            raise SystemExit(f"error: {status['last_error']}")
        time.sleep(0.1)
        status = server.send_request("GET", ARCHIVE_PATH).json()
    return status


def measure_archive(server, runs, conversation_count):
    empty_sizes = measure_tables(server.database_url)
    for batch in batched(runs, 10, strict=False):
        server.send_request("POST", "/api/ingest", json={"runs": batch})
    server.wait_until_assessed()
    run_paths = [f"{WORKFLOW_PATH}/runs/{run['run_id']}" for run in runs]
    session_paths = {f"{WORKFLOW_PATH}/sessions/{run['session_id']}/transcript" for run in runs}
    expected = compute_response_digests(server, [*run_paths, *session_paths])
    sizes_before = measure_tables(server.database_url)
    report_opening(server, "in Postgres", run_paths)

    start_time = time.perf_counter()
    status = archive_runs(server)
    report_metric("Archiving", status["run_count"] / (time.perf_counter() - start_time), "runs/s")
    report_opening(server, "in the archive", run_paths)
    digests = compute_response_digests(server, expected)
    if changed := [path for path in expected if digests[path] != expected[path]]:
        raise SystemExit(f"error: {len(changed)} responses changed, such as {changed[0]}")
    print(f"{len(runs)} runs and {len(session_paths)} session transcripts are unchanged")

    sizes_after = measure_tables(server.database_url)
    for label, sizes in (("before", sizes_before), ("after", sizes_after)):
        byte_count = sum(sizes.values()) - sum(empty_sizes.values())
        report_metric(
            f"Postgres {label} archiving, per conversation", byte_count / conversation_count, "bytes"
        )
    for table in sorted(sizes_after, key=lambda name: empty_sizes[name] - sizes_after[name])[:5]:
        report_metric(f"  {table}", (sizes_after[table] - empty_sizes[table]) / conversation_count, "bytes")
    report_metric("Archive, per conversation", status["byte_count"] / conversation_count, "bytes")


def build_runs(conversations, has_turn_runs):
    tools = infer_tool_definitions(conversations)
    for number, messages in enumerate(conversations):
        arguments = number, messages, tools, build_openai_call
        yield from build_turn_runs(*arguments) if has_turn_runs else [build_run(*arguments)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="a directory of .jsonl.gz files of conversations")
    parser.add_argument("--conversations", type=int, default=500)
    parser.add_argument("--turn-runs", action="store_true", help="record each turn as a run of its own")
    args = parser.parse_args()
    conversations = load_conversations(args.directory, args.conversations)
    with (
        tempfile.TemporaryDirectory() as directory,
        postgres.run_embedded_postgres(Path(directory)) as url,
        start_s3_server(Path(directory, "s3")) as s3_server,
    ):
        os.environ["AETHER_DATA_DIR"] = directory
        variables = {f"AETHER_{name.upper()}": value for name, value in s3_server.get_settings().items()}
        with servers.start_stack(servers.create_database(url), **variables) as server:
            measure_archive(server, list(build_runs(conversations, args.turn_runs)), len(conversations))
