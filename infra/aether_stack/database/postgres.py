"""The embedded Postgres: one server for each data directory, shared by the processes that use it."""

import fcntl
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from psycopg import pq

from aether_stack.database import binaries, watchdog
from aether_stack.errors import StackError

START_TIMEOUT_SECONDS = 300  # crash recovery replays up to max_wal_size
MAX_LOG_BYTES = 10_000_000
SERVER_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",  # used only in the name of the socket file
    "unix_socket_permissions": "0700",
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "128MB",
    "work_mem": "16MB",
    "max_wal_size": "2GB",
    "max_connections": "200",
    "random_page_cost": "1.1",
    "jit": "off",  # compilation takes longer than any of Aether's statements
    "timezone": "UTC",
    "log_checkpoints": "off",
    "log_min_error_statement": "panic",
}
# By default glibc returns a large batch's memory to the kernel after each call. The page faults of the next
# call were 14% of the CPU that storing OTLP conversations takes. Other C libraries ignore these variables.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}


@contextmanager
def run_embedded_postgres(data_directory: Path) -> Iterator[str]:
    """Start the server of `data_directory` if needed, and yield its URL. The last client to exit stops it."""
    data_directory = data_directory.expanduser().resolve()
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(watchdog.stop_server_if_unused, data_directory)
        stack.enter_context(watchdog.lock_path(data_directory / watchdog.CLIENTS_LOCK_NAME, fcntl.LOCK_SH))
        yield ensure_running(data_directory)


def ensure_running(data_directory: Path) -> str:
    """Start the server if it is down, and return its URL, which is the same after every restart.

    Call this only inside `run_embedded_postgres`.
    """
    cluster_directory = data_directory / watchdog.CLUSTER_DIRECTORY_NAME
    socket_directory = watchdog.get_socket_directory(cluster_directory)
    url = f"postgresql://postgres@/postgres?host={socket_directory}&port={SERVER_SETTINGS['port']}"
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    has_started = False
    with watchdog.acquire_startup_lock(data_directory):
        while not (is_running := watchdog.is_server_running(cluster_directory)) or not _is_ready(url):
            if not is_running and not has_started:
                _start_server(cluster_directory)
                has_started = True
            elif not is_running or time.monotonic() > deadline:
                log_path = cluster_directory.with_suffix(".log")
                last_lines = log_path.read_text("utf-8", "replace").splitlines()[-5:]
                raise StackError(
                    "\n".join([f"the embedded Postgres did not start. From {log_path}:", *last_lines])
                )
            time.sleep(0.01)
    return url


def _is_ready(url: str) -> bool:
    return pq.PGconn.ping(url.encode()) == pq.Ping.OK


def _get_user_options(cluster_directory: Path) -> dict[str, Any]:
    """Return the `subprocess` arguments that drop root privileges, because Postgres cannot run as root."""
    if os.geteuid() != 0:
        return {}
    if cluster_directory.exists() and (metadata := cluster_directory.stat()).st_uid != 0:
        return {"user": metadata.st_uid, "group": metadata.st_gid, "extra_groups": []}
    for username in ("postgres", "nobody"):
        with suppress(KeyError):
            user = pwd.getpwnam(username)
            return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    raise StackError("Postgres cannot run as root, and there is no user 'postgres' or 'nobody' to run it as")


def _create_private_directory(directory: Path, user_options: dict[str, Any]) -> None:
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
        os.chown(directory, user_options.get("user", -1), user_options.get("group", -1))
    metadata = directory.lstat()
    if metadata.st_uid != user_options.get("user", os.geteuid()) or metadata.st_mode & 0o077:
        raise StackError(f"{directory} is not private to the database's user; remove it and try again")


@contextmanager
def _open_directory_for_child(
    directory: Path, user_options: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Lock `directory`, and yield its path in a Postgres child process and that child's `subprocess` options.

    The server's OS user cannot traverse root's home directory. The child inherits an open descriptor instead,
    so the data can stay there without a change to the permissions of any parent directory.
    """
    with watchdog.lock_path(directory) as descriptor:
        use_descriptor = user_options and sys.platform == "linux"
        child_path = f"/proc/self/fd/{descriptor}/." if use_descriptor else str(directory)
        process_options = {
            "pass_fds": [descriptor],
            "cwd": "/",
            "env": {"PATH": os.defpath, "LC_ALL": "C"} | MALLOC_ENVIRONMENT,
            "stdin": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
            "start_new_session": True,
            **user_options,
        }
        yield child_path, process_options


def _create_cluster(cluster_directory: Path, bin_directory: Path, user_options: dict[str, Any]) -> None:
    """Run initdb in a staging directory and rename it, so that an interruption leaves no partial cluster."""
    staging_directory = cluster_directory.with_suffix(".new")
    if staging_directory.exists():
        with watchdog.lock_path(staging_directory):
            shutil.rmtree(staging_directory)
    _create_private_directory(staging_directory, user_options)
    ctype_locale = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
    auth_options = ["--username=postgres", "--auth-local=trust", "--auth-host=reject"]
    locale_options = ["--encoding=UTF8", "--locale=C", f"--lc-ctype={ctype_locale}"]
    with _open_directory_for_child(staging_directory, user_options) as (child_path, process_options):
        command = [str(bin_directory / "initdb"), "-D", child_path, *auth_options, *locale_options]
        result = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, errors="replace", **process_options
        )
    if result.returncode:
        raise StackError(
            f"could not create a database in {cluster_directory.parent}:\n{result.stdout.strip()}"
        )
    staging_directory.rename(cluster_directory)


def _start_server(cluster_directory: Path) -> None:
    user_options = _get_user_options(cluster_directory)
    version_file = cluster_directory / "PG_VERSION"
    major_version = int(version_file.read_bytes()) if cluster_directory.exists() else None
    bin_directory = binaries.find_binaries(major_version, user_options)
    if major_version is None:
        _create_cluster(cluster_directory, bin_directory, user_options)
    elif user_options and cluster_directory.stat().st_uid == 0:  # root copied the directory
        subprocess.run(
            ["chown", "-R", "{user}:{group}".format(**user_options), cluster_directory], check=True
        )
    socket_directory = watchdog.get_socket_directory(cluster_directory)
    if socket_directory != cluster_directory:
        _create_private_directory(socket_directory, user_options)
    # No server is running, so these files remain from a crash and may contain a reused process id.
    for stale_file in (cluster_directory / "postmaster.pid", *socket_directory.glob(".s.PGSQL.*")):
        stale_file.unlink(missing_ok=True)
    _start_watchdog(cluster_directory.parent)
    log_path = cluster_directory.with_suffix(".log")
    _rotate_log(log_path)
    with (
        _open_directory_for_child(cluster_directory, user_options) as (child_path, process_options),
        log_path.open("ab") as log_file,
    ):
        child_socket_path = child_path if socket_directory == cluster_directory else str(socket_directory)
        settings = SERVER_SETTINGS | {"unix_socket_directories": child_socket_path}
        server_options = shlex.join(f"--{name}={value}" for name, value in settings.items())
        command = [str(bin_directory / "pg_ctl"), "start", "--no-wait", "--silent", "-o", server_options]
        process_options["env"]["PGDATA"] = child_path  # pg_ctl would pass -D through a shell, unescaped
        subprocess.run(command, stdout=log_file, **process_options)


def _start_watchdog(data_directory: Path) -> None:
    subprocess.run(
        [sys.executable, "-I", "-S", watchdog.__file__, data_directory],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )


def _rotate_log(log_path: Path) -> None:
    if log_path.exists() and log_path.stat().st_size > MAX_LOG_BYTES:
        log_path.replace(log_path.with_suffix(".log.old"))
