import base64
import gzip
import json
import random
import sys

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from aether.client import Client
from aether_stack.cli.main import main
from support.deployment import ADMIN, serve_app, wait_until
from support.release import run_released_sdk
from support.runs import make_run
from support.sdk import run_script
from support.spans import make_export_request, make_span
from support.supabase import start_data_api

if sys.platform != "linux":
    pytest.skip("Lambda's runtime client runs only on Linux", allow_module_level=True)

from support.lambda_runtime import (
    build_and_extract_zip,
    build_url_event,
    create_function_url_app,
    start_lambda_function,
)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return build_and_extract_zip(tmp_path_factory.mktemp("lambda"))


@pytest.fixture(scope="module")
def invoke(package, api):
    environment = {"AETHER_DATABASE_URL": api.database_url, "AETHER_ADMIN_PASSWORD": ADMIN[1]}
    with start_lambda_function(*package, environment | {"AETHER_UI_URL": "https://ui.example"}) as invoke:
        yield invoke


@pytest.fixture
def function_url(invoke, configured, monkeypatch):
    """The function's URL, to which the SDK and the CLI are pointed."""
    with serve_app(create_function_url_app(invoke)) as url:
        monkeypatch.setenv("AETHER_MONITORING_DASHBOARD_URL", url)
        yield url


def test_zip_excludes_the_dashboard(package):
    names = {path.name for path in package[0].iterdir()}
    assert {"aether", "aether_ingest", "supabase", "psycopg"} <= names
    assert not names & {"streamlit", "pandas", "numpy", "aether_dashboard", "aether_stack"}


def test_gzipped_batch_is_stored_and_the_scheduled_event_assesses_it(invoke, tenant):
    step = {"name": "plan", "model": "gpt-4o", "input_tokens": 1_000_000}
    body = gzip.compress(json.dumps({"runs": [make_run(tenant, workflow_id="a/b", steps=[step])]}).encode())
    response = invoke(build_url_event("POST", "/api/ingest", body, ADMIN, content_encoding="gzip"))
    assert json.loads(response["body"])["accepted"] == 1
    wait_until(lambda: invoke({"run": "jobs"}) == {"remaining": 0})  # other tests leave a backlog
    history = invoke(build_url_event("GET", f"/workflows/{tenant}/a%2Fb/history", auth=ADMIN))
    assert [(run["assessed"], run["cost_usd"]) for run in json.loads(history["body"])["items"]] == [
        (True, 2.5)
    ]


def test_client_sends_gzip_with_a_binary_type(invoke, tenant):
    events = []
    app = create_function_url_app(lambda event: events.append(event) or invoke(event))
    run = make_run(tenant, input_payload="é" * 5_000)
    policy = {"mode": "block", "blocked_actions": [f"action_number_{index}" for index in range(150)]}
    with serve_app(app) as url, Client(url, *ADMIN) as client:
        assert client.post("/api/ingest", {"runs": [run]})["accepted"] == 1
        client.put(f"/workflows/{tenant}/support/guardrails/policy", policy)
    assert [(event["isBase64Encoded"], event["headers"]["content-encoding"]) for event in events] == [
        (True, "gzip")
    ] * 2


def test_released_sdk_keeps_a_damaged_record_and_delivers_the_others(function_url, api, tenant, workflow_url):
    script = f"""
        import time
        for run_id, size in (("large", 5_000), ("small", 5)):
            with aether.run("support", {tenant!r}, run_id=run_id):
                aether.log_step(name="plan", input_payload="x " * size)
        deadline = time.monotonic() + 60
        while (pending_count := aether.flush(1)) > 1 and time.monotonic() < deadline:
            pass
        print(pending_count, aether.losses())
    """
    assert run_released_sdk(script) == "1 {}\n"
    assert [run["run_id"] for run in api.get(f"{workflow_url}/history")["items"]] == ["small"]
    assert run_script("print(aether.flush(30), aether.losses())").stdout == "0 {}\n"
    assert len(api.get(f"{workflow_url}/history")["items"]) == 2


def test_damaged_otlp_body_gets_a_status_that_exporters_retry(invoke):
    headers = {"content_type": "application/json", "content_encoding": "gzip"}
    response = invoke(build_url_event("POST", "/v1/traces", gzip.compress(b"{}"), ADMIN, **headers))
    assert (response["statusCode"], json.loads(response["body"])["code"]) == (503, "body_damaged")


def make_random_text(generator):
    words = (base64.b32encode(generator.randbytes(10)).decode().lower() for _ in range(3_000))
    return "é ".join(words)


@pytest.mark.parametrize("is_compressible", [True, False])
def test_large_run_is_read_and_exported(function_url, api, tenant, tmp_path, is_compressible):
    generator, agent = random.Random(0), api.create_role_client("agent", tenant)
    for number in range(1, 121):
        text = '"é" ' * 8_000 if is_compressible else make_random_text(generator)
        request = make_export_request(make_span(number, 1 if number > 1 else None, {"input.value": text}))
        headers = {"content-type": "application/x-protobuf"}
        agent.post("/v1/traces", content=request.SerializeToString(), headers=headers).raise_for_status()
    api.execute_sql("update aether.traces set due_at = now() where tenant_id = %s", tenant)
    api.run_jobs()
    path = f"/workflows/{tenant}/support/runs/{1:032x}"
    with httpx.Client(base_url=function_url, auth=ADMIN, timeout=60) as plain_client:
        del plain_client.headers["accept-encoding"]
        assert plain_client.get(path).status_code == (200 if is_compressible else 406)
    with Client() as client:
        run = client.get(path)["run"]
    assert len(run["steps"]) == 120
    assert len(json.dumps(run)) > 6_500_000
    assert main(["export", tenant, "-o", str(tmp_path / "runs.jsonl")]) == 0
    exported = json.loads((tmp_path / "runs.jsonl").read_bytes())
    assert [step["input_payload"] for step in exported["steps"]] == [
        step["input_payload"] for step in run["steps"]
    ]


def test_protobuf_trace_is_committed(invoke, api, tenant):
    request = ExportTraceServiceRequest()
    span = request.resource_spans.add().scope_spans.add().spans.add()
    span.trace_id, span.span_id, span.name = b"\xff" * 16, b"\x80" * 8, "agent"
    span.start_time_unix_nano = span.end_time_unix_nano = 1_775_000_000 * 10**9
    key, body = api.create_key("agent", tenant), request.SerializeToString()
    response = invoke(build_url_event("POST", "/v1/traces", body, key, content_type="application/x-protobuf"))
    assert (response["statusCode"], response["headers"]["content-type"]) == (200, "application/x-protobuf")
    assert api.execute_sql("select run_id from aether.traces where tenant_id = %s", tenant) == [
        {"run_id": "f" * 32}
    ]


def test_anonymous_request_is_redirected_to_the_dashboard_and_cannot_run_jobs(invoke):
    assert (
        invoke(build_url_event("GET", "/?run_id=r"))["headers"]["location"] == "https://ui.example/?run_id=r"
    )
    assert invoke(build_url_event("POST", "/jobs/run", b'{"run": "jobs"}'))["statusCode"] == 401


def test_function_works_through_the_data_api(package, postgres_17, tmp_path):
    database = postgres_17.create_migrated_database()
    with start_data_api(postgres_17.get_url(database, "supabase_admin"), tmp_path) as (url, key):
        environment = {"SUPABASE_URL": url, "SUPABASE_SECRET_KEY": key, "AETHER_ADMIN_PASSWORD": ADMIN[1]}
        with start_lambda_function(*package, environment) as invoke:
            response = invoke(
                build_url_event("POST", "/observe", json.dumps(make_run("acme")).encode(), ADMIN)
            )
    assert json.loads(response["body"])["assessed"]


def test_function_does_not_start_without_an_admin_password(package, api):
    with start_lambda_function(*package, {"AETHER_DATABASE_URL": api.database_url}) as invoke:
        assert "AETHER_ADMIN_PASSWORD" in invoke(build_url_event("GET", "/health"))["errorMessage"]
