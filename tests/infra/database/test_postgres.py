import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from aether_stack.database import binaries, watchdog
from aether_stack.database.postgres import ensure_running, run_embedded_postgres
from aether_stack.errors import StackError
from support.deployment import wait_until

CLIENT_SCRIPT = """
import pathlib, sys
from aether_stack.database.postgres import run_embedded_postgres
with run_embedded_postgres(pathlib.Path(sys.argv[1])) as url:
    print(url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("pg")
    with run_embedded_postgres(data_directory):
        pass
    return data_directory


def fetch_value(url, query):
    with psycopg.connect(url) as db:
        return db.execute(query).fetchone()[0]


def is_running(data_directory):
    return watchdog.is_locked(data_directory / "postgres")


def wait_until_stopped(data_directory):
    wait_until(lambda: not is_running(data_directory))


def start_client_process(data_directory):
    process = subprocess.Popen(
        [sys.executable, "-c", CLIENT_SCRIPT, data_directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    return process, process.stdout.readline().strip()


def test_server_is_durable_uses_utf8_and_does_not_listen_on_tcp(data_directory):
    with run_embedded_postgres(data_directory) as url:
        assert fetch_value(url, "show fsync") == fetch_value(url, "show synchronous_commit") == "on"
        assert fetch_value(url, "show listen_addresses") == ""
        assert fetch_value(url, "select lower('ÉΩ')") == "éω"
    assert stat.S_IMODE((data_directory / "postgres").stat().st_mode) == 0o700


def test_processes_share_one_server_and_the_last_to_exit_stops_it(data_directory):
    with run_embedded_postgres(data_directory) as url:
        start_time = fetch_value(url, "select pg_postmaster_start_time()")
        other_process, other_url = start_client_process(data_directory)
    assert fetch_value(other_url, "select pg_postmaster_start_time()") == start_time
    other_process.communicate()
    assert not is_running(data_directory)


def test_watchdog_stops_the_server_when_its_only_client_is_killed(data_directory):
    process, _ = start_client_process(data_directory)
    assert is_running(data_directory)
    process.kill()
    process.communicate()
    wait_until_stopped(data_directory)


def test_killed_server_restarts_at_the_same_url_with_committed_data(data_directory):
    with run_embedded_postgres(data_directory) as url:
        with psycopg.connect(url) as db:
            db.execute("create table committed_rows as select 42 as value")
        os.kill(int((data_directory / "postgres/postmaster.pid").read_text().split()[0]), signal.SIGKILL)
        wait_until_stopped(data_directory)
        assert ensure_running(data_directory) == url
        assert fetch_value(url, "select value from committed_rows") == 42


def test_stale_pid_file_is_ignored(data_directory):
    (data_directory / "postgres/postmaster.pid").write_text(f"{os.getpid()}\n")
    with run_embedded_postgres(data_directory) as url:
        assert fetch_value(url, "select 1") == 1


def test_concurrent_starts_in_a_long_private_path_with_special_characters_create_one_cluster(tmp_path):
    private_home = tmp_path / "home"
    private_home.mkdir(mode=0o700)
    data_directory = private_home / ('Zoë\'s $data, "quoted" ' * 6)

    def get_system_identifier(_):
        with run_embedded_postgres(data_directory) as url:
            return fetch_value(url, "select system_identifier from pg_control_system()")

    with ThreadPoolExecutor(3) as executor:
        assert len(set(executor.map(get_system_identifier, range(3)))) == 1
    assert (data_directory / "postgres/PG_VERSION").exists()
    assert stat.S_IMODE(private_home.stat().st_mode) == 0o700


def test_startup_error_includes_the_server_log(data_directory):
    configuration = data_directory / "postgres/postgresql.auto.conf"
    configuration.write_text("no_such_setting = 1\n")
    try:
        with pytest.raises(StackError, match="no_such_setting"), run_embedded_postgres(data_directory):
            pass
    finally:
        configuration.write_text("")


def test_find_binaries_selects_the_requested_or_newest_major_version(tmp_path, monkeypatch):
    for major_version in (14, 15, 16):
        executable = tmp_path / str(major_version) / "postgres"
        executable.parent.mkdir()
        executable.write_text(f"#!/bin/sh\necho 'postgres (PostgreSQL) {major_version}.2'\n")
        executable.chmod(0o755)
    monkeypatch.setattr(binaries, "_install_postgres", lambda major_version: f"conda-forge {major_version}")
    monkeypatch.setattr(binaries, "_list_bin_directories", tmp_path.iterdir)
    assert binaries.find_binaries(None, {}) == tmp_path / "16"
    assert binaries.find_binaries(15, {}) == tmp_path / "15"
    assert binaries.find_binaries(18, {}) == "conda-forge 18"
    monkeypatch.setattr(
        binaries, "_list_bin_directories", lambda: [tmp_path / "14", tmp_path / "client-only"]
    )
    assert binaries.find_binaries(None, {}) == "conda-forge 17"
