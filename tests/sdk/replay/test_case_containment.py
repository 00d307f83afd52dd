"""A case's tools, connections and process."""

import ctypes
import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress

import httpx
import psycopg
import pytest

import aether
from aether._experiments.engine import execute_cases
from aether._experiments.outcome import ReplayCase
from aether.replay_setup import contain_import, import_function
from aether.wire.run import Run
from support.replay_tools import Order, executed, lookup, read_credentials, refund
from support.replayed_cases import record_case, replay_case


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def has_connection(listener):
    with suppress(BlockingIOError), listener.accept()[0]:
        return True
    return False


def refund_order(order_id):
    with aether.run("support", guardrail_policy={"mode": "warn"}):
        aether.score("is_polite", True)
        aether.record_decision(chosen="refund", alternatives=["wait"])
        order = lookup(order_id)
        receipt = refund(order.amount)
        aether.finish()
    return order, receipt


def test_tools_get_recorded_results_and_nothing_is_sent(delivered_runs, endpoint):
    case, _ = record_case(delivered_runs, lambda order_id: refund(lookup(order_id).amount), "o1")
    request_count = len(endpoint.requests)
    outcome = replay_case(refund_order, case)
    assert (outcome.status, outcome.output, executed) == ("completed", (Order(500), {"id": "r1"}), [])
    run = Run.model_validate(outcome.run | {"tenant_id": "acme", "workflow_id": "support"})
    assert (run.scores, [step.tool_name for step in run.steps]) == (
        {"is_polite": True},
        [None, "lookup", "refund"],
    )
    assert (len(delivered_runs()), len(endpoint.requests)) == (1, request_count)


@pytest.mark.parametrize(
    ("call_tool", "expected_error"),
    [
        (lambda: refund(499), 'refund({"amount":499}) was not recorded'),
        (lambda: refund(500), "more often than in the recording"),
        (lambda: lookup("o9"), "was not recorded"),
        (read_credentials, "the recorded result was masked"),
    ],
)
def test_unrecorded_call_diverges_even_if_agent_catches_it(delivered_runs, call_tool, expected_error):
    case, _ = record_case(delivered_runs, lambda _: (read_credentials(), refund(500)), "o1")

    def run_agent(_):
        refund(500)
        with suppress(BaseException):
            call_tool()
        executed.append("fallback")

    outcome = replay_case(run_agent, case)
    assert (outcome.status, outcome.step_number, outcome.run["status"], executed) == (
        "diverged",
        2,
        "failed",
        [],
    )
    assert expected_error in outcome.error


def test_query_returns_output_read_after_same_side_effects(delivered_runs):
    balances = iter([300, 200])
    get_balance = aether.tool("get_balance", query=True)(lambda: next(balances))
    case, _ = record_case(delivered_runs, lambda _: (get_balance(), refund(100), get_balance()), "o1")
    repeated = replay_case(lambda _: [get_balance(), get_balance(), refund(100) and get_balance()], case)
    assert (repeated.output, replay_case(lambda _: refund(100) and get_balance(), case).output) == (
        [300, 300, 200],
        200,
    )


class DeclinedError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{reason} ({code})")


@pytest.mark.parametrize("error", [ValueError("too late"), KeyError("o1"), DeclinedError(51, "no funds")])
def test_recorded_exception_is_raised_again(delivered_runs, error):
    @aether.tool
    def charge_card():
        executed.append("charge_card")
        raise error

    def run_agent(_):
        try:
            charge_card()
        except type(error) as caught_error:
            return str(caught_error)

    case, output = record_case(delivered_runs, run_agent, "o1")
    assert (replay_case(run_agent, case).output, executed) == (output, [])


def connect_in_thread(port):
    thread = threading.Thread(target=socket.create_connection, args=[("127.0.0.1", port)])
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "reach_outside",
    [
        connect_in_thread,
        lambda port: httpx.post(f"http://127.0.0.1:{port}/messages", json={"model": "m"}, trust_env=False),
        lambda port: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://localhost:{port}"
        ),
        lambda port: psycopg.connect(host="127.0.0.1", port=port, connect_timeout=2),
        lambda _: subprocess.run(["true"]),
        lambda _: os.system("true"),
        lambda _: os.fork(),
        lambda _: aether.check("refund"),
    ],
)
def test_connection_or_subprocess_stops_case(listener, reach_outside):
    outcome = replay_case(reach_outside, ReplayCase("case", listener.getsockname()[1]))
    assert (outcome.status, outcome.step_number, has_connection(listener)) == ("stopped", 1, False)


def test_allowed_host_and_command_are_reached(listener):
    port = listener.getsockname()[1]

    def reach_outside(_):
        socket.create_connection(("localhost", port)).close()
        return subprocess.run(["true"]).returncode

    assert replay_case(reach_outside, allowed_hosts=[f"localhost:{port + 1}"]).status == "stopped"
    assert not has_connection(listener)
    outcome = replay_case(reach_outside, allowed_hosts=[f"localhost:{port}", "command:true"])
    assert (outcome.error, outcome.output, has_connection(listener)) == (None, 0, True)


def test_import_of_task_file_is_contained(listener, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    path = tmp_path / "connecting_agent.py"
    path.write_text(f"import socket\nsocket.create_connection({listener.getsockname()})\nanswer = str")
    outcomes = list(execute_cases(f"{path}:answer", [ReplayCase("a", 1), ReplayCase("b", 2)]))
    assert [(item.case_id, item.status) for item in outcomes] == [("a", "stopped"), ("b", "stopped")]
    with pytest.raises(aether.ReplayError, match="not allowed"), contain_import():
        import_function(f"{path}:answer")
    assert not has_connection(listener)
    socket.create_connection(listener.getsockname()).close()
    with pytest.raises(aether.ReplayError, match="cannot load"):
        replay_case(f"{tmp_path}/missing.py:answer")


THREADED_AGENT_SOURCE = """
import dataclasses, queue, threading

@dataclasses.dataclass
class Reply:
    text: str

jobs, results = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: results.put(jobs.get().upper()), daemon=True).start()

def answer(text):
    jobs.put(text)
    return Reply(results.get())
"""


def test_task_file_with_worker_thread_runs_without_being_imported_by_host(tmp_path):
    (tmp_path / "threaded_agent.py").write_text(THREADED_AGENT_SOURCE)
    outcome = replay_case(f"{tmp_path}/threaded_agent.py:answer", timeout_seconds=30)
    assert (outcome.output, "threaded_agent" in sys.modules) == ({"text": "REFUND ME."}, False)


def cause_segfault():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def test_crash_fails_only_its_case():
    actions = [lambda: 1 / 0, lambda: os._exit(3), cause_segfault, sys.exit, lambda: "answer"]

    async def run_action(index):
        return actions[index]()

    cases = [ReplayCase(str(index), index) for index in range(len(actions))]
    outcomes = sorted(execute_cases(run_action, cases, concurrency=2))
    assert [outcome.status for outcome in outcomes] == ["failed"] * 4 + ["completed"]
    expected_errors = ["ZeroDivisionError", "status 3", "signal 11", "SystemExit"]
    assert all(text in outcome.run["error"] for text, outcome in zip(expected_errors, outcomes, strict=False))


def test_busy_loop_and_native_call_time_out():
    def run_forever(is_native):
        if is_native:
            ctypes.PyDLL(None).sleep(600)  # It holds the interpreter lock.
        while True:
            pass

    cases = [ReplayCase("python", False), ReplayCase("native", True)]
    assert [item.status for item in execute_cases(run_forever, cases, timeout_seconds=0.2)] == [
        "timed_out"
    ] * 2


def test_cases_run_concurrently_and_interrupt_leaves_no_process():
    def wait_for_other_cases(is_first):
        executed.append(f"{os.getpid()}\n{os.getppid()}")
        while not is_first or len(executed.list_names()) < 6:
            time.sleep(0.01)

    executed.clear()
    outcomes = execute_cases(wait_for_other_cases, [ReplayCase(str(index), not index) for index in range(3)])
    assert next(outcomes).status == "completed"
    with pytest.raises(KeyboardInterrupt):
        outcomes.throw(KeyboardInterrupt())
    for pid in executed.list_names():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"timeout_seconds": 0}, {"allowed_hosts": ["a, b"]}])
def test_invalid_option_is_rejected(options):
    with pytest.raises(aether.ReplayError, match=next(iter(options)).removesuffix("_seconds")):
        replay_case(str, **options)
