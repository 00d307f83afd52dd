"""Local stand-ins for hosted Supabase: Postgres over TCP, PgBouncer, and Supabase's own tools."""

import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest
from psycopg import pq

from aether_stack.database import binaries
from aether_stack.database.migrator import apply_migrations
from support import ROOT
from support.deployment import wait_until

NODE_MODULES = ROOT / "tests" / "hosted" / "node_modules"
PASSWORD = uuid.uuid4().hex
NO_TELEMETRY = dict.fromkeys(
    ["DO_NOT_TRACK", "SUPABASE_TELEMETRY_DISABLED", "SUPABASE_NO_UPDATE_NOTIFIER", "SUPABASE_NO_KEYRING"], "1"
)
_nobody = pwd.getpwnam("nobody")
UNPRIVILEGED_USER = (
    {"user": _nobody.pw_uid, "group": _nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
)
CREATE_ROLES_SQL = f"""
create role anon nologin; create role authenticated nologin; create role service_role nologin bypassrls;
create role postgres login createdb createrole bypassrls password '{PASSWORD}'
    in role anon, authenticated, service_role;
alter database postgres owner to postgres;
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_node_tool(name):
    path = NODE_MODULES / ".bin" / name
    if not (shutil.which("node") and path.exists()):
        pytest.skip("needs Node, with which `make test` installs Supabase's tools")
    return path


@contextmanager
def _create_temporary_directory():
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, UNPRIVILEGED_USER.get("user", -1), UNPRIVILEGED_USER.get("group", -1))
        yield Path(directory)


@contextmanager
def run_process(command, is_ready, stop_signal=15, **options):
    """Starts a process, waits until `is_ready()`, and sends it `stop_signal` on exit."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_ready())
            assert process.poll() is None, f"{command[0]} exited before it was ready"
            yield process
        finally:
            process.send_signal(stop_signal)


def _accepts_connections(url):
    return pq.PGconn.ping(url.encode()) == pq.Ping.OK


def is_serving(url):
    try:
        return httpx.get(url, verify=False) is not None
    except httpx.TransportError:
        return False


class PostgresServer:
    def __init__(self, port, programs):
        self.port, self.programs = port, programs
        self._migrated_template = None

    def get_url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def execute_as_superuser(self, script, database="postgres"):
        with psycopg.connect(self.get_url(database, "supabase_admin"), autocommit=True) as connection:
            connection.execute(script)

    def create_database(self, template="template0"):
        name = f"test_{uuid.uuid4().hex}"
        self.execute_as_superuser(f"create database {name} template {template} owner postgres")
        return name

    def create_migrated_database(self):
        """Copies a template, to which the first call applies the migrations."""
        if not self._migrated_template:
            template = self.create_database()
            apply_migrations(self.get_url(template))
            self._migrated_template = template
        return self.create_database(self._migrated_template)

    def dump_schema(self, url):
        command = [self.programs / "pg_dump", "--schema-only", "--schema=aether", "--schema=public", url]
        return re.sub(r"\\(un)?restrict .*", "", subprocess.check_output(command, text=True))


def has_extension(programs, name):
    share = subprocess.check_output([programs / "pg_config", "--sharedir"], text=True).strip()
    return Path(share, "extension", f"{name}.control").exists()


def enable_pg_cron(server):
    """Does what Supabase does when `postgres` creates the extension."""
    if not has_extension(server.programs, "pg_cron"):
        pytest.skip("needs pg_cron for Postgres 15")
    server.execute_as_superuser(
        "create extension pg_cron with schema pg_catalog; grant usage on schema cron to postgres;"
        "grant all on all tables in schema cron to postgres"
    )


@contextmanager
def start_postgres(major):
    """A server on which, as on Supabase, `postgres` is not a superuser."""
    programs = binaries.find_binaries(major, UNPRIVILEGED_USER)
    server = PostgresServer(find_free_port(), programs)
    with _create_temporary_directory() as directory:
        (directory / "password").write_text(PASSWORD)
        (directory / "password").chmod(0o644)
        initdb = [programs / "initdb", "-D", "data", "-U", "supabase_admin", "--pwfile=password", "--no-sync"]
        initdb += ["--auth-host=scram-sha-256", "--auth-local=trust", "--encoding=UTF8", "--locale=C.UTF-8"]
        subprocess.run(initdb, cwd=directory, check=True, stdout=subprocess.DEVNULL, **UNPRIVILEGED_USER)
        # With fsync, stopping would first write every test's database to disk.
        command = [programs / "postgres", "-D", "data", "--fsync=off", "-k", directory]
        command += ["-h", "127.0.0.1", "-p", str(server.port)]
        if has_extension(programs, "pg_cron"):
            command += ["--shared_preload_libraries=pg_cron", f"--cron.host={directory}"]
        with run_process(
            command,
            lambda: _accepts_connections(server.get_url()),
            stop_signal=2,
            cwd=directory,
            **UNPRIVILEGED_USER,
        ):
            server.execute_as_superuser(CREATE_ROLES_SQL)
            yield server


@contextmanager
def start_pooler(server, database):
    """PgBouncer in transaction mode, with fewer server connections than the function has clients."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("needs PgBouncer")
    pooler = PostgresServer(find_free_port(), None)
    with _create_temporary_directory() as directory:
        (directory / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {pooler.port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        for name in ("users", "pgbouncer.ini"):
            (directory / name).chmod(0o644)
        url = pooler.get_url(database)
        with run_process(
            [program, "-q", "pgbouncer.ini"],
            lambda: _accepts_connections(url),
            stop_signal=9,
            cwd=directory,
            **UNPRIVILEGED_USER,
        ):
            yield url


@contextmanager
def start_data_api(database_url, directory):
    """Supabase's `lite` server in front of a disposable database. Yields its URL and secret key."""
    program, port = find_node_tool("lite"), find_free_port()
    keys = {kind: f"sb_{kind}_{uuid.uuid4().hex}" for kind in ("publishable", "secret")}
    (directory / "supabase").mkdir()
    (directory / "node_modules").symlink_to(NODE_MODULES)
    (directory / "supabase" / "config.toml").write_text(
        f'[api]\nport = {port}\n[db]\ndriver = "postgres"\nurl = "{database_url}"\n'
        f'[auth]\nenabled = true\njwt_secret = "{PASSWORD}"\n'
        f'publishable_key = "{keys["publishable"]}"\nsecret_key = "{keys["secret"]}"\n'
    )
    url, command = (
        f"http://127.0.0.1:{port}",
        [program, "--no-telemetry", "start", "--no-admin", "--host", "127.0.0.1"],
    )
    with run_process(
        command, lambda: is_serving(url), stop_signal=9, cwd=directory, env=os.environ | NO_TELEMETRY
    ):
        yield url, keys["secret"]


def run_supabase_cli(*arguments, url, directory):
    """Runs the real CLI on a copy of `supabase/`, because it writes into that directory."""
    shutil.copytree(ROOT / "supabase", directory / "supabase", dirs_exist_ok=True)
    command = [find_node_tool("supabase"), *arguments, f"--remote={url}", "--yes"]
    environment = os.environ | NO_TELEMETRY | {"HOME": str(directory)}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr
