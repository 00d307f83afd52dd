import json
import shlex
import signal
import subprocess
import sys

import pytest

from aether_stack.cli.main import main
from support import ROOT
from support.deployment import wait_until
from support.runs import make_run, make_tool_step

pytestmark = pytest.mark.usefixtures("configured")

AGENT_SOURCE = """
import os, time
import aether

@aether.tool(query=True)
def lookup_number(number):
    raise SystemExit("a contained tool executed")

def answer(number):
    while number >= int(os.environ.get("FIRST_BLOCKED_NUMBER", 99)):
        time.sleep(0.05)
    print("answering")
    aether.score("confidence", 0.9)
    return lookup_number(number)

def answer_with_other_call(number):
    return lookup_number(number + 100)

def is_even(case, output):
    print("scoring")
    return output % 2 == 0
"""


@pytest.fixture
def build_command(api, tenant, tmp_path):
    agent_path = tmp_path / f"agent_{tenant[2:]}.py"
    agent_path.write_text(AGENT_SOURCE)
    api.ingest_runs(
        [
            make_run(
                tenant,
                number,
                input_payload=number,
                output_payload=2 * number,
                scores={"confidence": 0.5, "thumbs": True},
                environment="prod" if number <= 12 else "test",
                steps=[make_tool_step("lookup_number", number=number) | {"output_payload": 2 * number}],
            )
            for number in range(1, 15)
        ]
    )
    prefix = ["experiment", "run", tenant, "support", "fix", "--from-runs", "--environment", "prod"]
    return lambda task: [*prefix, "--task", f"{agent_path}:{task}", "--scorer", f"{agent_path}:is_even"]


def test_diverged_cases_fail_the_gate_against_the_recorded_runs(build_command, tenant, tmp_path, capsys):
    assert main([*build_command("answer_with_other_call"), "--markdown", str(tmp_path / "gate.md")]) == 3
    markdown = (tmp_path / "gate.md").read_text()
    assert "| `score: is_even` | 100.0% | 0.0% |" in markdown and "And 2 more" in markdown
    assert "latency" not in markdown.partition("paired on")[0]
    assert main(build_command("misspelled_task")) == 1
    assert main([*build_command("answer"), "--search", "misspelled"]) == 1
    assert "no run matches the filters" in capsys.readouterr().err
    assert main(["experiment", "list", tenant, "support"]) == 0
    assert "12 diverged" in capsys.readouterr().out
    assert main(["experiment", "show", tenant, "support", "fix", "--json"]) == 3
    assert len(json.loads(capsys.readouterr().out)["problems"]) == 12


def test_printed_text_does_not_corrupt_the_json_report(build_command, capfd):
    assert main([*build_command("answer"), "--limit", "1", "--json"]) == 4
    stdout, stderr = capfd.readouterr()
    assert json.loads(stdout)["runs_b"] == 1
    assert "answering" in stderr and "scoring" in stderr


def test_interrupted_experiment_resumes(api, build_command, tenant, workflow_url, monkeypatch, capsys):
    command = [*build_command("answer"), "--concurrency", "12"]
    with monkeypatch.context() as patch:
        patch.setenv("FIRST_BLOCKED_NUMBER", "6")
        # A background job inherits an ignored SIGINT. A handler here resets it to the default in the child.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen([sys.executable, "-m", "aether_stack", *command])
        signal.signal(signal.SIGINT, previous_handler)
    try:
        wait_until(lambda: api.admin.get(f"{workflow_url}/experiments/fix").json().get("result_count") == 5)
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert main(["experiment", "show", tenant, "support", "fix"]) == 4
    assert main(command) == 0
    stdout, stderr = capsys.readouterr()
    assert "resuming after 5 of 12 trials" in stderr
    assert "is better on score: confidence" in stdout and "thumbs" not in stdout


def test_example_goes_from_a_failing_gate_to_a_passing_one(api, monkeypatch):
    for name, value in api.get_environment(api.create_key("admin", "acme")).items():
        monkeypatch.setenv(name, value)
    stdout = subprocess.check_output([sys.executable, ROOT / "examples" / "support_experiment.py"], text=True)
    production, current, fixed = stdout.split("\nExperiment ")
    assert [section.count("(refunded") for section in (production, current, fixed)] == [2, 0, 0]
    assert "The gate failed" in current and "case order-1015" in current
    assert "The gate passed" in fixed
    assert main(shlex.split(stdout.splitlines()[-1])[1:]) == 0
