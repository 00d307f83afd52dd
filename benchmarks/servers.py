"""Starts the servers under test, each in its own process and all on one Postgres cluster with fsync on."""

import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psycopg

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # benchmarks reuse the tests' support modules
from support.supabase import find_free_port  # noqa: E402

ADMIN_CREDENTIALS = ("admin", secrets.token_hex())
STOP_TIMEOUT_SECONDS = 30
MLFLOW_REQUIREMENTS = ("mlflow==3.19.*", "psycopg2-binary")
MLFLOW_OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def query_scalar(database_url, query, *params):
    with psycopg.connect(database_url, autocommit=True) as connection:
        cursor = connection.execute(query, params or None)
        return cursor.fetchone()[0] if cursor.description else None


def create_database(cluster_url, name=None):
    name = name or f"bench_{secrets.token_hex(4)}"
    with suppress(psycopg.errors.DuplicateDatabase):
        query_scalar(cluster_url, f"create database {name}")
    return cluster_url.replace("/postgres?", f"/{name}?")


def list_process_tree(pid):
    pids = [pid]
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # the thread has exited
            pids += [each for child in path.read_text().split() for each in list_process_tree(int(child))]
    return pids


def read_process_stat(pid):
    """Return the fields of /proc/PID/stat from the third, `state`."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def get_tree_cpu_seconds(root_pid):
    """Return the CPU time of a process and its descendants, including those that have exited."""
    ticks = 0
    for pid in list_process_tree(root_pid):
        with suppress(OSError):
            ticks += sum(map(int, read_process_stat(pid)[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def get_postmaster_pid(database_url):
    checkpointer_query = "select pid from pg_stat_activity where backend_type = 'checkpointer'"
    return int(read_process_stat(query_scalar(database_url, checkpointer_query))[1])


def get_peak_memory_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    database_url: str
    http: httpx.Client

    @property
    def sdk_environment(self):
        values = {
            "DASHBOARD_URL": self.url,
            "USERNAME": ADMIN_CREDENTIALS[0],
            "PASSWORD": ADMIN_CREDENTIALS[1],
        }
        return {f"AETHER_MONITORING_{name}": value for name, value in values.items()}

    def send_request(self, method, path, **options):
        response = self.http.request(method, path, **options)
        if not response.is_success:
            raise RuntimeError(f"{method} {path}: {response.status_code} {response.text[:300]}")
        return response

    def wait_until_assessed(self):
        while self.send_request("GET", "/health").json()["jobs"]["waiting_runs"]:
            time.sleep(0.05)

    def list_worker_pids(self):
        pids = list_process_tree(self.process.pid)
        return [pid for pid in pids if b"worker_process" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    def has_ready_workers(self):
        """A worker of `serve` lowers its priority when it is ready."""
        pids = self.list_worker_pids()
        return bool(pids) and all(os.getpriority(os.PRIO_PROCESS, pid) > 0 for pid in pids)


def _stop_server(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
    try:
        process.wait(STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        print(
            f"warning: {process.args} did not stop in {STOP_TIMEOUT_SECONDS} s, and is killed",
            file=sys.stderr,
        )
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def _start_server(command, port, database_url, environment, auth=None, log=None):
    inherited_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("AETHER_", "SUPABASE_"))
    }
    command, url = [*command, "--port", str(port)], f"http://127.0.0.1:{port}"
    options = {"stdout": subprocess.DEVNULL, "stderr": log, "start_new_session": True}
    with (
        subprocess.Popen(command, env=inherited_environment | environment, **options) as process,
        httpx.Client(base_url=url, auth=auth, timeout=300, verify=False) as http,
    ):
        try:
            while True:
                if process.poll() is not None:
                    raise SystemExit(f"error: {command} exited with status {process.returncode}")
                with suppress(httpx.TransportError):
                    http.get("/health")
                    break
                time.sleep(0.05)
            yield Server(process, url, database_url, http)
        finally:
            _stop_server(process)


def _start_aether_server(interpreter, command, database_url, port, **variables):
    environment = {"AETHER_DATABASE_URL": database_url, "AETHER_ADMIN_PASSWORD": ADMIN_CREDENTIALS[1]}
    return _start_server(
        [interpreter, "-m", *command],
        port or find_free_port(),
        database_url,
        environment | variables,
        ADMIN_CREDENTIALS,
    )


def start_function(database_url, interpreter=sys.executable):
    """Start only the ingest function, as in a hosted deployment: it stores records and runs no jobs."""
    migrate_command = [interpreter, "-m", "aether_stack", "db", "migrate"]
    subprocess.check_output(migrate_command, env=os.environ | {"AETHER_DATABASE_URL": database_url})
    command = ["uvicorn", "aether_ingest.hosted:app", "--log-level=warning"]
    return _start_aether_server(interpreter, command, database_url, None)


def start_stack(database_url, port=None, interpreter=sys.executable, **variables):
    """Start `aether-observer serve`: the function, the jobs and the dashboard."""
    return _start_aether_server(interpreter, ["aether_stack", "serve"], database_url, port, **variables)


def start_mlflow(database_url, artifact_directory):
    """Start MLflow with its default workers, from its own virtual environment under .tools."""
    virtualenv = ROOT / ".tools" / "mlflow"
    if not (virtualenv / "bin" / "mlflow").exists():
        subprocess.run([sys.executable, "-m", "venv", virtualenv], check=True)
        subprocess.run([virtualenv / "bin" / "pip", "install", "--quiet", *MLFLOW_REQUIREMENTS], check=True)
    command = [
        virtualenv / "bin" / "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--artifacts-destination",
        artifact_directory,
    ]
    command += ["--backend-store-uri", database_url.replace("postgresql:", "postgresql+psycopg2:")]
    return _start_server(
        command, find_free_port(), database_url, MLFLOW_OFFLINE_ENVIRONMENT, log=subprocess.DEVNULL
    )
