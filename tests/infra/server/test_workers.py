"""The worker processes of `serve`. The tests share one server, whose start threshold is lowered."""

import gzip
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection

import httpx
import psycopg
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess

from aether_stack.database import postgres
from aether_stack.server.child_process import BACKGROUND_NICE_VALUE
from support.deployment import wait_until
from support.otlp_client import PROTOBUF_HEADERS
from support.runs import make_run
from support.spans import format_trace_id, make_chat_span, make_export_request, make_span
from support.stack import is_alive, list_child_pids, start_stack

LAUNCH_SCRIPT = """
import runpy
from aether_stack.server import worker_pool
worker_pool.START_BUSY_SECONDS = 0
runpy.run_module("aether_stack", run_name="__main__")
"""
BLOCKED_BACKENDS_QUERY = (
    "select pid from pg_stat_activity where pg_backend_pid() = any(pg_blocking_pids(pid))"
)
BACKENDS_QUERY = "select pid from pg_stat_activity where backend_type = 'client backend'"


def list_worker_pids(stack):
    return [
        pid
        for pid in list_child_pids(stack.process.pid)
        if b"worker_process" in subprocess.run(["ps", "-wwo", "args=", str(pid)], capture_output=True).stdout
    ]


def has_low_priority(pid):
    with suppress(ProcessLookupError):
        return os.getpriority(os.PRIO_PROCESS, pid) == BACKGROUND_NICE_VALUE


def list_backend_pids(database, query=BACKENDS_QUERY):
    database.execute("select pg_stat_clear_snapshot()")
    return [pid for (pid,) in database.execute(query)]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("workers") / "data"


@pytest.fixture(scope="module")
def stack(data_directory):
    program = (sys.executable, "-c", LAUNCH_SCRIPT)
    with start_stack(data_directory, "serve", "--workers", "1", program=program) as stack:
        yield stack
        [worker_pid] = list_worker_pids(stack)
        stack.process.kill()
        wait_until(lambda: not is_alive(worker_pid))


@pytest.fixture
def database(stack, data_directory):
    """A connection to the server's database, once the worker runs jobs on a backend of low priority."""
    with postgres.run_embedded_postgres(data_directory) as url, psycopg.connect(url, autocommit=True) as db:
        wait_until(lambda: any(map(has_low_priority, list_backend_pids(db))), 180)
        yield db


def test_a_worker_stores_and_assesses_a_batch(stack, database, tenant, workflow_url):
    body = gzip.compress(json.dumps({"runs": [make_run(tenant), {"run_id": "invalid"}]}).encode())
    result = stack.admin.post("/api/ingest", content=body, headers={"content-encoding": "gzip"}).json()
    assert (result["accepted"], [rejection["index"] for rejection in result["rejected"]]) == (1, [1])
    wait_until(lambda: stack.admin.get(f"{workflow_url}/runs/run-0").json()["assessment"]["assessed"])
    assert list(map(has_low_priority, list_worker_pids(stack))) == [True]


def test_a_worker_assembles_a_trace(stack, database, tenant):
    key = stack.admin.post("/keys", json={"name": "otlp", "role": "agent", "tenant_id": tenant}).json()
    body = make_export_request(make_span(1), make_chat_span(2, 1)).SerializeToString()
    options = {"content": body, "headers": PROTOBUF_HEADERS, "auth": (key["username"], key["password"])}
    stack.admin.post("/v1/traces", **options).raise_for_status()
    database.execute("update aether.traces set due_at = now()")
    path = f"/workflows/{tenant}/support/runs/{format_trace_id(1)}"
    wait_until(lambda: stack.admin.get(path).json().get("assessment", {}).get("assessed"))

    stack.admin.delete(f"/keys/{key['username']}").raise_for_status()
    response = stack.admin.post("/v1/traces", **options)
    assert response.status_code == 401
    assert ExportTracePartialSuccess.FromString(response.content).error_message.startswith("wrong username")


@pytest.mark.parametrize(
    ("role", "body", "expected_error"),
    [
        ("viewer", b"{}", (403, "permission_denied")),
        ("agent", b"[", (422, "invalid_request")),
        ("agent", b" " * 5_000_000, (413, "payload_too_large")),
    ],
    ids=["role", "syntax", "size"],
)
def test_a_forwarded_request_has_the_usual_errors(stack, database, role, body, expected_error):
    key = stack.admin.post("/keys", json={"name": role, "role": role}).json()
    response = stack.admin.post("/api/ingest", content=body, auth=(key["username"], key["password"]))
    assert (response.status_code, response.json()["code"]) == expected_error


@contextmanager
def block_ingest(database, tenant):
    """Make the insertion of the tenant's workflow wait. Yields a function that lists the waiting backends."""
    with database.transaction(force_rollback=True):
        database.execute("select aether.ensure_workflow(%s, %s)", [tenant, make_run(tenant)["workflow_id"]])
        yield partial(list_backend_pids, database, BLOCKED_BACKENDS_QUERY)


def test_a_disconnect_cancels_the_workers_statement(stack, database, tenant):
    body = json.dumps({"runs": [make_run(tenant)]}).encode()
    headers = next(stack.admin.auth.auth_flow(httpx.Request("POST", stack.url))).headers
    with block_ingest(database, tenant) as list_blocked_backends:
        with closing(HTTPConnection(stack.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/api/ingest", body, {"authorization": headers["authorization"]})
            wait_until(list_blocked_backends)
            assert all(map(has_low_priority, list_blocked_backends()))
        # Without the cancellation, the statement would wait for its timeout of 25 seconds.
        wait_until(lambda: not list_blocked_backends(), 20)


def test_a_killed_worker_gives_503_and_is_replaced(stack, database, tenant):
    [worker_pid], batch = list_worker_pids(stack), {"runs": [make_run(tenant)]}
    with ThreadPoolExecutor(1) as pool, block_ingest(database, tenant) as list_blocked_backends:
        upload = pool.submit(stack.admin.post, "/api/ingest", json=batch)
        wait_until(list_blocked_backends)
        os.kill(worker_pid, signal.SIGKILL)
        assert (upload.result().status_code, upload.result().headers["retry-after"]) == (503, "5")
    result = stack.admin.post("/api/ingest", json=batch).json()
    assert result["accepted"] + result["duplicates"] == 1
    wait_until(lambda: list_worker_pids(stack) not in ([], [worker_pid]))
