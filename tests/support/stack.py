"""Run `aether-observer serve` or `demo` in a subprocess."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

COMMAND = (sys.executable, "-m", "aether_stack")


@dataclass
class Stack:
    process: subprocess.Popen
    startup_output: str
    url: str
    admin: httpx.Client


def build_environment(data_directory, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AETHER_")}
    return inherited | {"AETHER_DATA_DIR": str(data_directory)} | variables


@contextmanager
def start_stack(data_directory, *arguments, program=COMMAND, **variables):
    """Start the command on a free port, wait until it is ready, and terminate it after the block."""
    with subprocess.Popen(
        [*program, *arguments, "--port", "0"],
        env=build_environment(data_directory, **variables),
        cwd=Path(data_directory).parent,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            startup_output = ""
            while not (line := process.stdout.readline()).startswith("Ready."):
                assert line, f"the process exited before it was ready: {startup_output}"
                startup_output += line
            url = re.search(r"Dashboard +(http://[^/\s]+)", startup_output)[1]
            password = (
                variables.get("AETHER_ADMIN_PASSWORD") or (data_directory / "admin-password").read_text()
            )
            auth = ("admin", password.strip())
            with httpx.Client(base_url=url, auth=auth, timeout=120, verify=False) as admin:
                yield Stack(process, startup_output, url, admin)
        finally:
            process.terminate()


def list_child_pids(pid):
    lines = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True).splitlines()
    return [int(child) for child, parent in map(str.split, lines) if int(parent) == pid]


def is_alive(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()
    return bool(state) and not state.startswith("Z")
