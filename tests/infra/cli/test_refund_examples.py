"""Run the refund examples, and the `observability` and `replay` commands that they print."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from aether_stack.cli.main import main
from support import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"
HANDLER_SOURCE = """
import atexit, pathlib, threading
import aether

@aether.tool
def refund_execute(order_id, amount):
    pathlib.Path("executed").touch()

def refund_after_main_thread_exits():
    threading.main_thread().join()
    pathlib.Path("attempted").touch()
    refund_execute("late", 1)

refund_execute("on import", 1)

def handle_alternative(alternative):
    print("noise")
    threading.Thread(target=refund_after_main_thread_exits).start()
    atexit.register(refund_execute, "at exit", 1)
    refund_execute("now", alternative["cost"])

def raise_error(alternative):
    raise KeyError("share")
"""


@pytest.fixture(autouse=True)
def _deployment_environment(api, monkeypatch, tmp_path):
    for name, value in (api.get_environment() | {"AETHER_DATA_DIR": str(tmp_path / "data")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def run_example(name):
    """Return the example's output, and the arguments of the command on its last line."""
    result = subprocess.run(
        [sys.executable, EXAMPLES_DIRECTORY / name], capture_output=True, text=True, check=True
    )
    return result.stdout, shlex.split(result.stdout.splitlines()[-1])[1:]


def run_cli(*arguments):
    executable = Path(sys.executable).with_name("aether-observer")
    return subprocess.run([executable, *arguments], capture_output=True, text=True)


def test_compare_detects_a_duplicate_refund_in_the_journal(capsys, tmp_path):
    run_example("refund_journal.py")
    _, arguments = run_example("refund_journal.py")
    assert main(arguments) == 3
    assert "journal recorded refund twice; agent recorded it once" in capsys.readouterr().out

    entry = json.loads((tmp_path / "payments.jsonl").read_text().splitlines()[-1])
    single_refund_csv = f"\ufeffevent_id,timestamp,amount\r\n{entry['event_id']},{entry['timestamp']},500\r\n"
    arguments[5] = "once.csv"
    for delimiter in ",;\t":
        (tmp_path / "once.csv").write_text(f"{single_refund_csv},,\r\n  \r\n".replace(",", delimiter))
        assert main(arguments) == 0
    capsys.readouterr()

    assert main([arguments[0], "export", *arguments[2:]]) == 0
    (tmp_path / "evidence.json").write_text(capsys.readouterr().out)
    assert main([arguments[0], "analyze", "evidence.json", "remote.json", "--remote"]) == 0
    assert json.loads((tmp_path / "remote.json").read_text())["data"]["status"] == "consistent"


def test_replay_diffs_from_the_record_and_through_a_contained_handler(api, capsys, tmp_path):
    stdout, arguments = run_example("refund_replay.py")
    assert (stdout.count("Refunded"), "-300" in stdout) == (1, True)
    assert main(arguments[:3]) == 0
    assert "partial_refund instead of full_refund: opportunity cost -300\n" in capsys.readouterr().out
    assert "The diff is stored" in run_cli(*arguments).stdout

    (tmp_path / "agent.py").write_text(HANDLER_SOURCE)
    result = run_cli(*arguments[:4], "agent:handle_alternative", "--json")
    assert [(tool["status"], tool["inputs"]["amount"]) for tool in json.loads(result.stdout)["tools"]] == [
        ("SIMULATED", 200)
    ]
    assert ((tmp_path / "attempted").exists(), (tmp_path / "executed").exists()) == (True, False)
    assert run_cli(*arguments[:4], "agent:raise_error", "--no-store").returncode == 3
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    assert "cannot load script:main" in run_cli(*arguments[:4], "script:main").stderr
    assert api.get(f"/decisions/{arguments[1]}")["replay_count"] == 3
