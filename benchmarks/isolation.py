"""Measure how much one tenant's load delays another tenant.

    python benchmarks/isolation.py [--environments 2000 6000] [--checks 300]

Each scenario starts its own `serve` on a loopback port, and is bounded in requests and in time.
The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psycopg
import servers
from guardrails import POLICY
from report import get_p95, missed_targets, report_metric, time_calls_ms
from standard_run import make_standard_run

from aether_stack.database import postgres

SLOW_REQUEST_COUNT = 8
MAX_WAIT_SECONDS = 300
CHECK_BODY = {
    "run_id": "run",
    "calls": [{"action": "update_ticket", "arguments": {"region": "ca"}}],
    "done": {"find_customer": {"calls": 1, "succeeded": True}},
}
BACK_REFERENCE_CHECK = {
    "run_id": "run",
    "calls": [{"action": "send", "arguments": {"text": " ".join(f"w{n}x" for n in range(2_200))}}],
    "guardrail_policy": {
        "mode": "block",
        "argument_conditions": [{"action": "send", "argument": "text", "matches": r".*(\w+) \1.*"}],
    },
}
BLOCKED_STATEMENTS_QUERY = """
select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'
"""


def get_check_path(tenant_id):
    return f"/workflows/{tenant_id}/bench/guardrails/check"


def make_run(tenant_id, index, **fields):
    return make_standard_run(index) | {"tenant_id": tenant_id, "workflow_id": "bench"} | fields


def create_tenant(server, tenant_id):
    """Return the credentials of an agent key for a new tenant that has a policy and one run."""
    server.send_request("PUT", f"/workflows/{tenant_id}/bench/guardrails/policy", json=POLICY)
    server.send_request("POST", "/observe", json=make_run(tenant_id, 0))
    body = {"name": tenant_id, "role": "agent", "tenant_id": tenant_id}
    key = server.send_request("POST", "/keys", json=body).json()
    return key["username"], key["password"]


def time_checks(server, credentials, check_count):
    def send_check(index):
        body = CHECK_BODY | {"user_id": f"user-{time.monotonic_ns()}", "run_id": f"run-{index}"}
        result = server.send_request("POST", get_check_path("quiet"), json=body, auth=credentials).json()
        assert result["verdict"] == "pass", result

    return time_calls_ms(send_check, check_count)


def wait_until(condition):
    """Return the seconds until `condition()` was true."""
    start_time = time.monotonic()
    while not condition():
        if time.monotonic() - start_time > MAX_WAIT_SECONDS:
            raise SystemExit(f"error: a scenario did not finish in {MAX_WAIT_SECONDS} s")
        time.sleep(0.01)
    return time.monotonic() - start_time


@contextmanager
def send_concurrently(server, credentials, path, bodies, timeout_seconds):
    def send_request(body):
        with suppress(httpx.TimeoutException):
            server.http.post(path, json=body, auth=credentials, timeout=timeout_seconds)

    with ThreadPoolExecutor(len(bodies)) as pool:
        yield [pool.submit(send_request, body) for body in bodies]


@contextmanager
def lock_noisy_tenant(server):
    """Hold the locks that the assessment of one large run, or one slow check, would hold."""
    with psycopg.connect(server.database_url) as db:
        [workflow] = db.execute("select id from aether.workflows where tenant_id = 'noisy'").fetchone()
        db.execute("select from aether.baselines where workflow = %s for no key update", [workflow])
        db.execute("select aether.acquire_advisory_lock(%s, 'action update_ticket')", [workflow])
        yield


def measure_slow_requests(server, check_count):
    noisy, quiet = create_tenant(server, "noisy"), create_tenant(server, "quiet")
    idle_p95 = get_p95(time_checks(server, quiet, check_count))
    report_metric("A quiet tenant's check, p95", idle_p95, "ms")

    def count_blocked_statements():
        return servers.query_scalar(server.database_url, BLOCKED_STATEMENTS_QUERY)

    scenarios = {
        "/observe calls": ("/observe", [make_run("noisy", n + 1) for n in range(SLOW_REQUEST_COUNT)]),
        "checks": (get_check_path("noisy"), [CHECK_BODY | {"user_id": "user"}] * SLOW_REQUEST_COUNT),
    }
    for name, (path, bodies) in scenarios.items():
        with lock_noisy_tenant(server):
            with send_concurrently(server, noisy, path, bodies, timeout_seconds=3):
                wait_until(count_blocked_statements)
                slowdown = get_p95(time_checks(server, quiet, check_count)) / idle_p95
            report_metric(f"  behind {SLOW_REQUEST_COUNT} blocked {name}", slowdown, "times", at_most=2)
            seconds = wait_until(lambda: not count_blocked_statements())
            report_metric("    their statements outlive their callers by", seconds, "s", at_most=0.5)
    bodies = [BACK_REFERENCE_CHECK] * SLOW_REQUEST_COUNT
    with send_concurrently(server, noisy, get_check_path("noisy"), bodies, timeout_seconds=3):
        slowdown = get_p95(time_checks(server, quiet, check_count)) / idle_p95
    report_metric(f"  behind {SLOW_REQUEST_COUNT} checks with a back-reference", slowdown, "times", at_most=2)


def measure_queue(server, environment_count):
    server.send_request("POST", "/observe", json=make_run("quiet", 0))
    with psycopg.connect(server.database_url) as db:
        db.execute("lock table aether.assessment_cursors")  # pauses the workers until every run is queued
        for start in range(0, environment_count, 200):
            indexes = range(start, min(start + 200, environment_count))
            runs = [make_run("noisy", n, environment=f"environment-{n}") for n in indexes]
            server.send_request("POST", "/api/ingest", json={"runs": runs})
        server.send_request("POST", "/api/ingest", json={"runs": [make_run("quiet", 1)]})
    quiet_query = "select runs = 2 from aether_experiments where tenant_id = 'quiet'"
    quiet_seconds = wait_until(lambda: servers.query_scalar(server.database_url, quiet_query))
    name = f"A quiet tenant's run behind {environment_count:,} new environments"
    report_metric(name, quiet_seconds, "s", at_most=1)
    with psycopg.connect(server.database_url, autocommit=True) as db:
        seconds = wait_until(lambda: not db.execute("select 1 from aether.assessment_queue limit 1").rowcount)
    report_metric("  time for each environment", 1000 * (quiet_seconds + seconds) / environment_count, "ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--environments", type=int, nargs="+", default=[2_000, 6_000])
    parser.add_argument("--checks", type=int, default=300)
    args = parser.parse_args()
    with TemporaryDirectory() as directory, postgres.run_embedded_postgres(Path(directory)) as cluster_url:

        def start_server():
            return servers.start_stack(servers.create_database(cluster_url))

        with start_server() as server:
            measure_slow_requests(server, args.checks)
        for environment_count in args.environments:
            with start_server() as server:
                measure_queue(server, environment_count)
    return 1 if missed_targets else 0


if __name__ == "__main__":
    sys.exit(main())
