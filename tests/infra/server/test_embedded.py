"""The SDK's no-server mode."""

import json
import subprocess
import sys

import pytest

from aether_stack.database import watchdog
from support.deployment import wait_until
from support.stack import COMMAND, build_environment


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("local")


def run_python(data_directory, code, **variables):
    command = [sys.executable, "-c", f"import aether, os, sys\n{code}"]
    return subprocess.run(
        command, env=build_environment(data_directory, **variables), capture_output=True, text=True
    )


def list_runs(data_directory, workflow):
    command = [*COMMAND, "history", "acme", workflow, "--json"]
    return json.loads(subprocess.check_output(command, env=build_environment(data_directory)))


def test_run_is_assessed_and_postgres_stops_after_a_script_exits_immediately(data_directory):
    run_python(data_directory, "with aether.run('brief', 'acme'): aether.log_step('plan')")
    wait_until(lambda: not watchdog.is_locked(data_directory / "postgres"))
    assert [run["assessed"] for run in list_runs(data_directory, "brief")] == [True]


def test_fork_can_use_the_api_after_its_parent_exits(data_directory):
    code = """
aether.init('forks', 'acme'); assert aether.finish().assessed
read_fd, write_fd = os.pipe()
if os.fork() == 0:
    os.close(write_fd); os.read(read_fd, 1)
    aether.init('forks', 'acme'); print(aether.finish().assessed)
"""
    assert run_python(data_directory, code).stdout == "True\n"
    assert len(list_runs(data_directory, "forks")) == 2


def test_killed_api_restarts_without_importing_server_modules_in_the_application(data_directory):
    code = """
from aether_stack.server import embedded_client
client = aether.Client()
(server,) = embedded_client._registry.servers.values()
server.process.kill(); server.process.wait()
print(client.get('/me')['role'], {'fastapi', 'psycopg'} & set(sys.modules))
"""
    assert run_python(data_directory, code).stdout == "admin set()\n"


def test_supabase_variables_of_the_application_are_ignored(data_directory):
    supabase_variables = {"SUPABASE_URL": "invalid url", "SUPABASE_SECRET_KEY": "key"}
    assert (
        run_python(
            data_directory, "print(aether.Client().get('/health')['database'])", **supabase_variables
        ).stdout
        == "ok\n"
    )


def test_startup_error_includes_its_cause(data_directory):
    result = run_python(data_directory, "aether.Client()", AETHER_RATE_LIMIT="not-a-number")
    assert "did not start: AETHER_RATE_LIMIT: Input should be a valid integer" in result.stderr


@pytest.mark.parametrize("arguments", [("keys", "list"), ("db", "migrate")])
def test_command_without_a_url_reports_the_embedded_database(data_directory, arguments):
    command = [*COMMAND, *arguments, "--json"]
    result = subprocess.run(
        command, env=build_environment(data_directory), capture_output=True, text=True, check=True
    )
    assert f"the embedded database in {data_directory}" in result.stderr
    assert json.loads(result.stdout) is not None
