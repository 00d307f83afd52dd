"""Compares the CPU that `aether.instrument()` adds to a model call with OpenInference's OpenAI instrumentor.

    python benchmarks/client_cpu.py DIRECTORY [--conversations 200] [--processes 3]

DIRECTORY is as for client_capture.py. Each figure is the median over fresh processes, and covers all their
threads, so it includes masking, the spool and export to a loopback sink. All subjects run in one virtual
environment under .tools, with their default settings. The exit status is 1 if a target is missed.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from conversation_files import load_conversations
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from report import missed_targets, report_metric

from aether.normalization.sharing.expansion import expand_run

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from support.model_server import serve_models  # noqa: E402
from support.played_conversations import list_turns  # noqa: E402

SUBJECTS = ("plain", "aether", "openinference")
SHARED_PACKAGES = (
    "openai",
    "httpx",
    "pydantic",
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp-proto-http",
)


class SinkHandler(BaseHTTPRequestHandler):
    """Counts the model calls received, so that a subject cannot appear faster by dropping them."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_body(b'{"mode":"none"}')

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
        if self.path == "/v1/traces":
            resources = ExportTraceServiceRequest.FromString(body).resource_spans
            spans = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
            self.server.call_count += sum(bool(span.parent_span_id) for span in spans)
            self.send_body(b"")
        else:
            runs = [expand_run(run) for run in json.loads(body).get("runs", [])]
            self.server.call_count += sum(step["kind"] == "llm" for run in runs for step in run["steps"])
            self.send_body(b'{"accepted":%d}' % len(runs))

    def send_body(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def install_subjects():
    """Return the interpreter of the subjects' virtual environment."""
    virtualenv = ROOT / ".tools" / "openinference"
    if not list(virtualenv.glob("lib/*/site-packages/openinference")):
        requirements = [f"{name}=={version(name)}" for name in SHARED_PACKAGES]
        subprocess.run([sys.executable, "-m", "venv", virtualenv], check=True)
        pip_command = [virtualenv / "bin" / "pip", "install", "--quiet"]
        subprocess.run([*pip_command, "openinference-instrumentation-openai", *requirements], check=True)
    return virtualenv / "bin" / "python"


def run_subject(subject, models, sink, conversations, mode):
    """Return the subject's CPU time per model call, in milliseconds."""
    played_conversations = [conversations[0], *conversations]
    models.replies += [turn for messages in played_conversations for turn in list_turns(messages)]
    sink.call_count, expected_count = 0, 0 if subject == "plain" else len(models.replies)
    sink_url = f"http://127.0.0.1:{sink.server_port}"
    with TemporaryDirectory() as directory:
        conversations_file = Path(directory, "conversations.json")
        conversations_file.write_text(json.dumps(played_conversations))
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("AETHER", "OTEL"))
        } | {
            "PYTHONPATH": os.pathsep.join([str(ROOT / "sdk"), str(ROOT / "tests")]),
            "DO_NOT_TRACK": "1",
            "AETHER_DATA_DIR": directory,
            "AETHER_MONITORING_DASHBOARD_URL": sink_url,
            "AETHER_MONITORING_USERNAME": "agent",
            "AETHER_MONITORING_PASSWORD": "unused",
        }
        command = [install_subjects(), ROOT / "benchmarks" / "client_cpu_subject.py", subject, models.url]
        output = subprocess.check_output([*command, sink_url, conversations_file, mode], env=environment)
    if sink.call_count != expected_count:
        raise SystemExit(f"error: {subject} delivered {sink.call_count} of {expected_count} model calls")
    return float(output) * 1000 / sum(len(list_turns(messages)) for messages in conversations)


def compare_subjects(conversations, process_count):
    with serve_models() as models, ThreadingHTTPServer(("127.0.0.1", 0), SinkHandler) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        for mode in ("whole", "stream"):
            samples = [
                [run_subject(subject, models, sink, conversations, mode) for subject in SUBJECTS]
                for _ in range(process_count)
            ]
            plain_ms, aether_ms, baseline_ms = map(median, zip(*samples, strict=True))
            report_metric(f"{mode}: CPU per model call, uninstrumented", plain_ms, "ms")
            aether_ms = report_metric(f"{mode}: added by Aether", aether_ms - plain_ms, "ms")
            baseline_ms = report_metric(f"{mode}: added by OpenInference", baseline_ms - plain_ms, "ms")
            report_metric(f"{mode}: Aether's share of that", aether_ms / baseline_ms, "×", at_most=0.5)
        sink.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--processes", type=int, default=3)
    args = parser.parse_args()
    compare_subjects(load_conversations(args.directory, args.conversations), args.processes)
    sys.exit(bool(missed_targets))
