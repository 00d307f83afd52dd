import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psycopg
import pytest
from websockets.sync.client import connect

from aether_stack.database import watchdog
from aether_stack.database.migration_files import get_migrations_directory
from support.deployment import create_database, wait_until
from support.runs import make_run
from support.stack import COMMAND, build_environment, is_alive, list_child_pids, start_stack


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("serve") / "data"


@pytest.fixture(scope="module")
def stack(data_directory):
    with start_stack(data_directory, "serve", "--workers", "0") as stack:
        yield stack


def test_the_api_and_the_dashboard_share_a_port(stack):
    assert stack.admin.get("/health").json()["database"] == "ok"
    assert "text/html" in stack.admin.get("/", follow_redirects=True).headers["content-type"]
    response = stack.admin.get("/no/such/route")
    assert (response.status_code, response.json()) == (404, {"detail": "Not Found", "code": "not_found"})


def test_dashboard_websocket_is_proxied(stack):
    websocket_url = f"{stack.url.replace('http', 'ws')}/_stcore/stream"
    with connect(websocket_url, subprotocols=["streamlit"], origin=stack.url, open_timeout=120) as websocket:
        websocket.send(b"\x5a\x00")  # Streamlit's request to run the page script
        assert isinstance(websocket.recv(timeout=120), bytes)


def test_generated_password_is_private_required_and_not_logged(stack, data_directory):
    assert stat.S_IMODE((data_directory / "admin-password").stat().st_mode) == 0o600
    assert (data_directory / "admin-password").read_text().strip() not in stack.startup_output
    assert httpx.get(f"{stack.url}/me").status_code == 401
    assert stack.admin.get("/me").json()["role"] == "admin"


def test_scheduler_assesses_ingested_runs(stack, tenant, workflow_url):
    stack.admin.post("/api/ingest", json={"runs": [make_run(tenant)]}).raise_for_status()
    wait_until(lambda: stack.admin.get(f"{workflow_url}/runs/run-0").json()["assessment"]["assessed"])


def test_runs_are_assessed_while_another_ingest_request_is_active(stack, tenant, workflow_url):
    upload_started, upload_released = threading.Event(), threading.Event()

    def iterate_stalled_body():
        yield b'{"runs":'
        upload_started.set()
        upload_released.wait(120)
        yield b"[%b]}" % json.dumps(make_run(tenant) | {"run_id": "stalled"}).encode()

    def is_assessed(run_id):
        return stack.admin.get(f"{workflow_url}/runs/{run_id}").json()["assessment"]["assessed"]

    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(stack.admin.post, "/api/ingest", content=iterate_stalled_body())
        try:
            assert upload_started.wait(60)
            stack.admin.post("/api/ingest", json={"runs": [make_run(tenant)]}).raise_for_status()
            wait_until(lambda: is_assessed("run-0"))
        finally:
            upload_released.set()
    assert upload.result().json()["accepted"] == 1
    wait_until(lambda: is_assessed("stalled"))


def test_killed_database_and_dashboard_are_restarted(stack, data_directory):
    pids = list_child_pids(stack.process.pid)
    assert len(pids) == 1  # the dashboard
    pids.append(int((data_directory / "postgres/postmaster.pid").read_text().split()[0]))
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)))
    wait_until(lambda: stack.admin.get("/workflows").is_success)
    credentials = {"username": "admin", "password": (data_directory / "admin-password").read_text().strip()}
    wait_until(
        lambda: httpx.post(f"{stack.url}/ui/sign-in", data=credentials, timeout=120).status_code == 303
    )


def test_port_in_use_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        command = [*COMMAND, "serve", "--port", port]
        result = subprocess.run(command, env=build_environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: port {port} on 127.0.0.1 is in use")


def test_each_stop_signal_ends_all_processes_and_preserves_data(tmp_path, tenant):
    data_directory, passwords = tmp_path / "data", set()
    for run_count, signal_number in enumerate((signal.SIGKILL, signal.SIGTERM, signal.SIGINT), 1):
        with start_stack(data_directory, "serve") as stack:
            stack.admin.post("/observe", json=make_run(tenant, run_count)).raise_for_status()
            assert len(stack.admin.get(f"/workflows/{tenant}/support/history").json()["items"]) == run_count
            passwords.add((data_directory / "admin-password").read_text())
            child_pids = list_child_pids(stack.process.pid)
            assert child_pids
            stack.process.send_signal(signal_number)
            assert stack.process.wait() == (-9 if signal_number == signal.SIGKILL else 0)
            wait_until(
                lambda pids=child_pids: (
                    not any(map(is_alive, pids)) and not watchdog.is_locked(data_directory / "postgres")
                )
            )
    assert len(passwords) == 1


def test_sigint_during_startup_exits_without_an_error_message(tmp_path):
    # A database that accepts the connection and never responds blocks startup.
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_listener:
        url = f"postgresql://127.0.0.1:{unresponsive_listener.getsockname()[1]}"
        variables = build_environment(tmp_path, AETHER_DATABASE_URL=url)
        process = subprocess.Popen([*COMMAND, "serve", "--port=0"], env=variables, stderr=subprocess.PIPE)
        with unresponsive_listener.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_reload_restarts_on_the_same_port_when_the_source_changes(migrated_url, tmp_path):
    source = shutil.copytree(Path(watchdog.__file__).parents[1], tmp_path / "aether_stack")
    shutil.copytree(get_migrations_directory(), source / "database" / "migrations")
    variables = {"PYTHONPATH": str(tmp_path), "AETHER_DATABASE_URL": migrated_url}
    with start_stack(tmp_path / "data", "serve", "--reload", **variables) as stack:
        server = source / "server" / "http_server.py"
        server.write_text(server.read_text().replace("Ready.", "Reloaded."))
        assert any(line.startswith("Reloaded.") for line in stack.process.stdout)
        assert stack.admin.get("/me").is_success
        (restarted_pid,) = list_child_pids(stack.process.pid)
    wait_until(lambda: not is_alive(restarted_pid))


def test_a_configured_database_is_migrated_and_used(cluster, tmp_path, tenant):
    url = create_database(cluster)
    with start_stack(
        tmp_path / "data", "serve", AETHER_DATABASE_URL=url, AETHER_ADMIN_PASSWORD="configured-password"
    ) as stack:
        stack.admin.post("/observe", json=make_run(tenant)).raise_for_status()
    with psycopg.connect(url) as db:
        assert db.execute("select run_id from aether_observations").fetchall() == [("run-0",)]
    assert not (tmp_path / "data/postgres").exists()


def test_dashboard_and_api_accept_the_same_quoted_password(migrated_url, tmp_path):
    password = '"in quotes"'
    (tmp_path / "admin-password").write_text(password)
    with start_stack(tmp_path, "serve", AETHER_DATABASE_URL=migrated_url) as stack:
        assert stack.admin.get("/me").is_success
        credentials = {"username": "admin", "password": password}
        assert httpx.post(f"{stack.url}/ui/sign-in", data=credentials, timeout=120).status_code == 303


def test_db_migrate_prints_applied_migrations(cluster, tmp_path):
    variables = build_environment(tmp_path, AETHER_DATABASE_URL=create_database(cluster))
    first_output, second_output = (
        subprocess.check_output([*COMMAND, "db", "migrate"], env=variables) for _ in range(2)
    )
    assert first_output.startswith(b"Applied ")
    assert second_output == b"The database is up to date.\n"
