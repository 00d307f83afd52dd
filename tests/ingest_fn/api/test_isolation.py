"""Slow requests are bounded, end with their callers, and leave other tenants' requests their connections."""

import json
import socket
from base64 import b64encode
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psycopg
import pytest

from aether_ingest.api.routes import checks, ingest
from support.deployment import ADMIN, wait_until
from support.runs import make_run

CHECK_BODY = {"calls": [{"action": "pay"}], "run_id": "r"}
POLICY = {"mode": "block", "limits": [{"action": "pay", "max_calls": 2}]}
SLOW_REQUESTS = {
    "check": lambda index: ("/workflows/noisy/support/guardrails/check", CHECK_BODY),
    "observe": lambda index: ("/observe", make_run("noisy", index + 1)),
}


@pytest.fixture
def deployment(create_api):
    api = create_api()
    for tenant_id in ("noisy", "quiet"):
        api.observe_run(make_run(tenant_id))
        api.put(f"/workflows/{tenant_id}/support/guardrails/policy", POLICY)
    return api


@contextmanager
def block_noisy_tenant(api):
    """Holds the locks that the tenant's checks and assessments need."""
    with psycopg.connect(api.database_url) as db:
        [key] = db.execute("select id from aether.workflows where tenant_id = 'noisy'").fetchone()
        db.execute("select from aether.baselines where workflow = %s for no key update", [key])
        db.execute("select aether.acquire_advisory_lock(%s, 'action pay')", [key])
        yield


def count_blocked_statements(api):
    query = "select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"
    return len(api.execute_sql(query))


def start_request(api, auth, path, body):
    """Sends a request without reading the response, and returns its socket."""
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Authorization: Basic {b64encode(':'.join(auth).encode()).decode()}\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    connection = socket.create_connection(("127.0.0.1", urlsplit(api.url).port))
    connection.sendall(head.encode() + content)
    return connection


@pytest.mark.parametrize("kind", SLOW_REQUESTS)
@pytest.mark.parametrize("is_key_shared", [False, True])
def test_blocked_requests_do_not_block_another_tenant_and_end_with_their_callers(
    deployment, kind, is_key_shared, monkeypatch
):
    monkeypatch.setattr(checks.CHECK_CALLS, "timeout_seconds", 600)
    noisy_key, quiet_key = (deployment.create_key("agent", name) for name in ("noisy", "quiet"))
    with block_noisy_tenant(deployment):
        with ExitStack() as stack:
            for index in range(50):  # more than the server has worker threads
                auth = ADMIN if is_key_shared else noisy_key
                stack.enter_context(start_request(deployment, auth, *SLOW_REQUESTS[kind](index)))
            wait_until(lambda: count_blocked_statements(deployment) == 6)
            quiet = deployment.create_client(quiet_key)
            for client in (quiet, deployment.admin):
                response = client.post("/workflows/quiet/support/guardrails/check", json=CHECK_BODY)
                assert response.json()["verdict"] == "pass"
            assert quiet.post("/observe", json=make_run("quiet", 1)).json()["assessed"]
            assert count_blocked_statements(deployment) == 6
        wait_until(lambda: count_blocked_statements(deployment) == 0, seconds=15)
    assert len(deployment.get("/workflows/noisy/support/history")["items"]) == 1
    assert deployment.post("/workflows/noisy/support/guardrails/check", CHECK_BODY)["verdict"] == "pass"


def test_check_that_exceeds_its_timeout_gets_503_and_uses_no_limit(deployment, monkeypatch):
    path = "/workflows/noisy/support/guardrails/check"
    with block_noisy_tenant(deployment), monkeypatch.context() as patch:
        patch.setattr(checks.CHECK_CALLS, "timeout_seconds", 0.05)
        response = deployment.admin.post(path, json=CHECK_BODY)
        assert count_blocked_statements(deployment) == 0
    assert (response.status_code, response.json()["code"]) == (503, "unavailable")
    assert "statement timeout" in response.json()["detail"]
    assert [deployment.post(path, CHECK_BODY)["verdict"] for _ in range(3)] == ["pass", "pass", "block"]


def test_check_larger_than_the_socket_buffer_is_evaluated(deployment):
    body = {"calls": [{"action": "pay", "arguments": {"note": "word " * 200_000}}], "run_id": "r"}
    assert deployment.post("/workflows/quiet/support/guardrails/check", body)["verdict"] == "pass"


def test_assess_true_returns_at_its_timeout_with_the_run_stored(deployment, monkeypatch):
    monkeypatch.setattr(ingest, "ASSESSMENT_TIMEOUT_SECONDS", 0.1)
    with block_noisy_tenant(deployment):
        result = deployment.post("/api/ingest", {"runs": [make_run("noisy", 1)]}, assess=True)
    assert (result["accepted"], [item["assessed"] for item in result["assessments"]]) == (1, [False])
    deployment.run_jobs()
    assert deployment.get("/workflows", tenant_id="noisy")["items"][0]["runs"] == 2
