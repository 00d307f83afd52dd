"""Resets the SDK between tests, and serves a loopback ingest endpoint with fault injection."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aether
from aether._integrations.registry import uninstall_integrations
from aether._runtime import runtime
from aether._tracing import context
from aether._tracing.run import list_open_runs
from aether._transport.spool import get_spool_directory
from aether.normalization.sharing.expansion import expand_run
from aether.settings import load_settings


@contextmanager
def strict_sdk():
    """Raise the SDK's internal errors, including those of its worker threads, and reset it afterwards."""
    thread_errors, original_hook = [], threading.excepthook
    runtime.raise_internal_errors = True
    threading.excepthook = lambda arguments: thread_errors.append(arguments.exc_value)
    try:
        yield
    finally:
        reset_sdk()
        threading.excepthook = original_hook
    if thread_errors:
        raise thread_errors[0]


def reset_sdk():
    context.scope_variable.set(None)
    for run in [*list_open_runs(), *runtime.abandoned_runs]:
        run.close_and_serialize()
    for worker in list(runtime.workers.values()):
        worker.stop()
    aether.uninstrument()
    uninstall_integrations()
    runtime.reset()


class MockEndpoint(ThreadingHTTPServer):
    """Stores the batches that it accepts. `fault(batch)` may return an error status, or (status, headers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _IngestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda batch: None
        self.requests, self.batches = [], []
        self.released = threading.Event()

    def hang_until_released(self):
        self.fault = lambda batch: None if self.released.is_set() else self.released.wait() and 503

    def list_records(self, kind="runs"):
        """Return the records as the function reads them. `batches` has them as they were sent."""
        return [expand_run(record) for batch in self.batches for record in batch.get(kind, [])]

    def list_run_ids(self):
        return [run["run_id"] for run in self.list_records()]

    def handle_error(self, *_):
        """Ignore the broken connection of a client that timed out on a hung request."""


class _IngestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        batch = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.server.requests.append(self.headers)
        fault = self.server.fault(batch) or 200
        status, headers = fault if isinstance(fault, tuple) else (fault, {})
        if status == 200 and batch:
            self.server.batches.append(batch)
        response_body = json.dumps(
            {"accepted": 1} if status == 200 else {"detail": f"status {status}"}
        ).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(response_body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_endpoint():
    with MockEndpoint() as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=(0.01,), daemon=True).start()
        yield endpoint
        endpoint.released.set()
        endpoint.shutdown()


def run_script(source, **variables):
    """Run `source` in a subprocess, with `aether` and `os` imported and `variables` in its environment."""
    command = [sys.executable, "-c", "import aether, os\n" + textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def record_runs(*run_ids, tenant="acme", **fields):
    for run_id in run_ids:
        with aether.run("support", tenant, run_id=run_id, **fields):
            aether.log_step("plan", "llm")


def list_spool_files():
    return sorted(get_spool_directory(load_settings()).glob("*"))
