"""A real deployment for tests: Postgres set up as Supabase does it, and the API on a loopback port."""

import socket
import threading
import time
import uuid
from contextlib import contextmanager

import httpx
import psycopg
import uvicorn
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from aether_ingest.app import create_app
from aether_ingest.settings import Settings

ADMIN = ("admin", "correct horse battery")
CREATE_ROLES_SQL = """
create role anon nologin; create role authenticated nologin; create role service_role nologin bypassrls;
create role project_owner login createdb createrole bypassrls in role anon, authenticated, service_role;
"""


def create_database(cluster_url, template="template0"):
    """A new database, and its URL for an owner who is not a superuser. Its time zone is not UTC."""
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(cluster_url, autocommit=True) as db:
        db.execute(f"create database {name} template {template} owner project_owner")
        db.execute(f"alter database {name} set timezone = 'Asia/Seoul'")
    return make_conninfo(cluster_url, dbname=name, user="project_owner")


def wait_until(condition, seconds=60):
    """Polls `condition` until it returns a truthy value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} seconds"
        time.sleep(0.02)
    return value


@contextmanager
def serve_app(app):
    """Serves an ASGI app from a thread and yields its URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


class Deployment:
    """No scheduler runs, so runs stay queued until /observe, `?assess=true` or `run_jobs()`."""

    def __init__(self, url, database_url, db):
        self.url, self.database_url, self.db = url, database_url, db
        self.admin = self.create_client(ADMIN)

    def create_client(self, auth):
        # Plain HTTP needs no certificates, and loading them would slow every test.
        return httpx.Client(base_url=self.url, auth=auth, timeout=120, verify=False)

    def create_key(self, role, tenant_id=None):
        key = self.post("/keys", {"name": f"test {role}", "role": role, "tenant_id": tenant_id})
        return key["username"], key["password"]

    def create_role_client(self, role, tenant_id=None):
        return self.create_client(self.create_key(role, tenant_id))

    def get_environment(self, auth=ADMIN):
        """The four variables that configure the SDK and CLI for this deployment."""
        values = {"ENABLED": "true", "DASHBOARD_URL": self.url, "USERNAME": auth[0], "PASSWORD": auth[1]}
        return {f"AETHER_MONITORING_{name}": value for name, value in values.items()}

    def _request_json(self, method, path, body, params):
        response = self.admin.request(method, path, json=body, params=params or None)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json()

    def get(self, path, **params):
        return self._request_json("GET", path, None, params)

    def post(self, path, body=None, **params):
        return self._request_json("POST", path, body, params)

    def put(self, path, body=None, **params):
        return self._request_json("PUT", path, body, params)

    def observe_run(self, run, **params):
        return self.post("/observe", run, **params)

    def ingest_runs(self, runs):
        """Stores and assesses runs in batches, and returns their assessments."""
        assessments = []
        for start in range(0, len(runs), 500):
            response = self.post("/api/ingest", {"runs": runs[start : start + 500]}, assess=True)
            assert not response["rejected"], response["rejected"]
            assessments += response["assessments"]
        assert all(assessment["assessed"] for assessment in assessments), assessments
        return assessments

    def run_jobs(self):
        """Runs every job now, due or not, until no work remains."""
        self.execute_sql("update aether.jobs set remaining = 1")
        wait_until(lambda: self.post("/jobs/run")["remaining"] == 0)
        failed = self.execute_sql("select name, last_error from aether.jobs where last_error is not null")
        assert not failed, failed

    def execute_sql(self, query, *params):
        with psycopg.connect(self.database_url, autocommit=True, row_factory=dict_row) as db:
            cursor = db.execute(query, params or None)
            return cursor.fetchall() if cursor.rownumber is not None else []


@contextmanager
def start_deployment(database_url, **settings):
    settings = {"allow_private_webhooks": True, "ui_url": "https://aether.example"} | settings
    app = create_app(Settings(**{"admin_password": ADMIN[1], "database_url": database_url} | settings))
    try:
        with serve_app(app) as url:
            deployment = Deployment(url, database_url, app.state.db)
            with deployment.admin:
                yield deployment
    finally:
        app.state.db.close()
