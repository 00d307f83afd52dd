"""A mock of Lambda's runtime API on loopback, so that AWS's runtime client can run the built zip."""

import base64
import json
import queue
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import awslambdaric
import simplejson
import snapshot_restore_py
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from support import ROOT

MAX_LAMBDA_RESPONSE_BYTES = 6 * 2**20
MAX_VERCEL_RESPONSE_BYTES = 4_500_000


def build_and_extract_zip(directory):
    """Returns the function's directory, and a directory that contains only the runtime client."""
    command = [sys.executable, ROOT / "infra/aws/build.py", "--python", sys.executable]
    subprocess.run([*command, "--output", directory / "function.zip"], check=True)
    with zipfile.ZipFile(directory / "function.zip") as archive:
        archive.extractall(directory / "task")
    (directory / "runtime").mkdir()
    client = Path(awslambdaric.__path__[0])
    runtime_packages = [client, Path(simplejson.__path__[0]), Path(snapshot_restore_py.__file__)]
    for path in (*runtime_packages, *client.parent.glob("runtime_client*.so")):
        (directory / "runtime" / path.name).symlink_to(path)
    return directory / "task", directory / "runtime"


def build_url_event(method, target, body=b"", auth=None, **headers):
    """A Function URL request. A body with a text type is decoded as UTF-8, and any other is base64."""
    is_text = headers.get("content_type", "").startswith(("text/", "application/json"))
    path, _, query = target.partition("?")
    if auth:
        headers["authorization"] = "Basic " + base64.b64encode(":".join(auth).encode()).decode()
    return {
        "version": "2.0",
        "rawPath": path,
        "rawQueryString": query,
        "headers": {"host": "function.example"}
        | {name.replace("_", "-"): text for name, text in headers.items()},
        "requestContext": {"http": {"method": method, "path": unquote(path), "sourceIp": "203.0.113.7"}},
        "body": body.decode(errors="replace") if is_text else base64.b64encode(body).decode(),
        "isBase64Encoded": not is_text,
    }


def create_function_url_app(invoke):
    """An ASGI app that calls `invoke(event)` as a Function URL does, and enforces both hosts' limits."""

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        headers = {name.replace("-", "_"): value for name, value in request.headers.items()}
        target = f"{scope['raw_path'].decode()}?{scope['query_string'].decode()}"
        event = build_url_event(request.method, target, await request.body(), **headers)
        result = await run_in_threadpool(invoke, event)
        body = base64.b64decode(result["body"]) if result["isBase64Encoded"] else result["body"].encode()
        if len(json.dumps(result)) > MAX_LAMBDA_RESPONSE_BYTES or len(body) > MAX_VERCEL_RESPONSE_BYTES:
            response = Response("Internal Server Error", 502)
        else:
            result["headers"].pop("www-authenticate", None)
            response = Response(body, result["statusCode"], result["headers"])
        await response(scope, receive, send)

    return app


@contextmanager
def start_lambda_function(task_directory, runtime_directory, environment):
    """Cold-starts the function, and yields `invoke(event)`."""
    events, responses = queue.Queue(), queue.Queue()

    class RuntimeApi(BaseHTTPRequestHandler):
        def send_json(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Type", "application/json")
            self.send_header("Lambda-Runtime-Aws-Request-Id", "request")
            self.send_header("Lambda-Runtime-Deadline-Ms", str(int(time.time() + 60) * 1000))
            self.send_header("Lambda-Runtime-Invoked-Function-Arn", "arn")
            with suppress(OSError):
                self.end_headers()
                self.wfile.write(body)

        def do_GET(self):
            self.send_json(200, json.dumps(events.get()).encode())

        def do_POST(self):
            responses.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_json(202, b"{}")

        def log_message(self, *_):
            pass

    def invoke(event):
        events.put(event)
        return responses.get(timeout=120)

    with ThreadingHTTPServer(("127.0.0.1", 0), RuntimeApi) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = environment | {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{server.server_port}",
            "PYTHONPATH": f"{task_directory}:{runtime_directory}",
        }
        # -S: no site-packages, so only the zip can satisfy an import. -B: Lambda's disk is read-only.
        command = [sys.executable, "-S", "-B", "-m", "awslambdaric", "aether_ingest.hosted.handler"]
        with subprocess.Popen(command, cwd=task_directory, env=environment) as process:
            try:
                yield invoke
            finally:
                process.kill()
                server.shutdown()
                events.put({})
