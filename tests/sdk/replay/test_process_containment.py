"""No tool executes in a process that a replay's handler starts."""

import subprocess
import sys

import pytest

import aether

REFUND_COMMAND = [sys.executable, "-c", "import aether; aether.tool('refund')(lambda: print('paid'))()"]


def test_subprocess_started_by_handler_executes_no_tool(decision):
    diff = aether.replay(
        decision, "partial", lambda _: vars(subprocess.run(REFUND_COMMAND, capture_output=True))
    )
    assert (diff.result["stdout"], "ReplayError" in diff.result["stderr"]) == ("", True)


def test_subprocess_with_custom_environment_executes_no_tool(decision):
    def run_refund_command(_=None):
        environment = {"AETHER_MONITORING_ENABLED": "false"}
        return subprocess.run(REFUND_COMMAND, env=environment, capture_output=True, text=True).stdout

    assert (aether.replay(decision, "partial", run_refund_command).result, run_refund_command()) == (
        "",
        "paid\n",
    )


def test_subprocess_of_contained_subprocess_executes_no_tool(decision):
    disabled_environment = {"AETHER_MONITORING_ENABLED": "false"}
    parent_source = f"import aether, subprocess; subprocess.run({REFUND_COMMAND}, env={disabled_environment})"
    command = [sys.executable, "-c", parent_source]
    diff = aether.replay(decision, "partial", lambda _: vars(subprocess.run(command, capture_output=True)))
    assert (diff.result["stdout"], "ReplayError" in diff.result["stderr"]) == ("", True)


MULTIPROCESSING_PROGRAM = """
import multiprocessing, sys
import aether

@aether.tool(workflow_id="support", tenant_id=sys.argv[2])
def refund(when):
    print(when, flush=True)

def refund_in_worker(when):
    worker = multiprocessing.get_context(sys.argv[3]).Process(target=refund, args=[when])
    worker.start()
    worker.join()

if __name__ == "__main__":
    if sys.argv[4] == "before":
        refund_in_worker("before")
    aether.replay(sys.argv[1], "partial", lambda _: refund_in_worker("replayed"))
    refund_in_worker("after")
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
@pytest.mark.parametrize(
    ("first_start", "expected_output"), [("before", ["before", "after"]), ("during", ["after"])]
)
def test_multiprocessing_workers_are_contained_only_if_handler_started_them(
    decision, tenant, tmp_path, method, first_start, expected_output
):
    aether.flush()
    (tmp_path / "agent.py").write_text(MULTIPROCESSING_PROGRAM)
    command = [sys.executable, tmp_path / "agent.py", decision.decision_id, tenant, method, first_start]
    assert (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == expected_output
    )


def test_multiprocessing_worker_is_contained_while_importing_main_module(decision, tenant, tmp_path):
    aether.flush()
    import_time_call = 'if __name__ == "__mp_main__":\n    refund("imported")\n'
    (tmp_path / "agent.py").write_text(MULTIPROCESSING_PROGRAM + import_time_call)
    # Under -m, each of a fork server's workers imports the program for itself.
    command = [sys.executable, "-m", "agent", decision.decision_id, tenant, "forkserver", "before"]
    process_result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process_result.stdout.split() == ["imported", "before", "imported", "after"]
