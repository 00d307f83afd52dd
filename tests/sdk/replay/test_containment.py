"""No tool executes in a replay's child process, and the host is unaffected."""

import asyncio
import contextvars
import os
import queue
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import aether
from support.replay_tools import (
    executed,
    notify,
    refund,
)


def test_side_effects_are_contained_in_tasks_threads_and_existing_pools(decision):
    async def handler(_):
        thread = threading.Thread(target=refund, args=(1,))
        thread.start()
        await asyncio.gather(
            asyncio.create_task(notify()),
            asyncio.create_task(notify(), context=contextvars.Context()),
            asyncio.to_thread(refund, 2),
            asyncio.get_running_loop().run_in_executor(existing_pool, refund, 3),
        )
        thread.join()

    with ThreadPoolExecutor(1) as existing_pool:
        existing_pool.submit(int).result()
        diff = aether.replay(decision, "partial", handler)
    assert (executed, [call.status for call in diff.tools]) == ([], ["SIMULATED"] * 5)


def test_work_that_outlives_handler_is_contained_and_caller_is_not(decision, tenant):
    def refund_later():
        threading.main_thread().join()
        executed.append("attempt")
        refund(1)

    aether.replay(decision, "partial", lambda _: threading.Thread(target=refund_later).start())
    assert executed == ["attempt"]
    with aether.run("support", tenant):
        assert refund(2) == {"id": "r1"}


def test_threads_and_pool_jobs_started_by_caller_are_not_contained(decision, tenant):
    def record_refund():
        with aether.run("support", tenant) as run:
            refund(1)
            executed.append(run.step_count)

    with ThreadPoolExecutor(1) as pool:
        aether.replay(decision, "partial", lambda _: pool.submit(refund, 1).result())
        pool.submit(record_refund).result()
        thread = threading.Thread(target=record_refund)
        thread.start()
        thread.join()
    assert executed == ["refund", "1"] * 2


def test_existing_thread_executes_and_records_during_and_after_replay(decision, tenant, stored_run):
    jobs, run_opened = queue.SimpleQueue(), threading.Event()

    def serve_job():
        with aether.run("support", tenant) as run:
            run_opened.set()
            refund(jobs.get())
        with aether.run("support", tenant) as later_run:
            refund(3)
        return run, later_run

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(serve_job)
        run_opened.wait()
        try:
            assert aether.replay(decision, "partial", lambda _: jobs.put(1)).error is None
        finally:
            jobs.put(2)
    steps = [step for run in future.result() for step in stored_run(run)["steps"]]
    assert [step["function_calls"][0]["arguments"] for step in steps] == [{"amount": 2}, {"amount": 3}]
    assert (executed, aether.losses()) == (["refund", "refund"], {})


def test_existing_task_executes_tools_and_gets_no_job_from_handler(decision):
    jobs = asyncio.Queue()

    async def consume_job():
        amount = await jobs.get()
        refund(amount)
        return amount

    async def run_notebook_cell():
        consumer = asyncio.create_task(consume_job())
        aether.replay(decision, "partial", lambda _: jobs.put_nowait(1))
        jobs.put_nowait(2)
        return await consumer

    assert (asyncio.run(run_notebook_cell()), executed) == (2, ["refund"])


def test_replay_leaves_no_patch_and_does_not_use_connections_of_host(decision):
    def list_patchable_attributes():
        return threading.Thread.start, ThreadPoolExecutor.submit, subprocess.Popen.__init__, dict(os.environ)

    attributes = list_patchable_attributes()
    sender, receiver = socket.socketpair()
    with sender, receiver:
        diff = aether.replay(decision, "partial", lambda _: sender.send(b"handler"))
        sender.send(b"host")
        assert (receiver.recv(100), diff.error.partition(":")[0]) == (b"host", "BrokenPipeError")
    assert list_patchable_attributes() == attributes


@pytest.mark.parametrize(
    ("handler", "timeout", "expected_error"),
    [(lambda _: os._exit(7), 60, "exited with status 7"), (lambda _: time.sleep(60), 0.05, "TimeoutError")],
)
def test_handler_that_exits_or_hangs_returns_diff(decision, handler, timeout, expected_error):
    assert expected_error in aether.replay(decision, "partial", handler, timeout=timeout).error


def test_replay_raises_inside_another_replay_or_without_fork(decision, monkeypatch):
    nested = aether.replay(decision, "partial", lambda _: aether.replay(decision, "partial", executed.append))
    assert (executed, "another replay" in nested.error) == ([], True)
    monkeypatch.delattr(os, "fork")
    with pytest.raises(aether.ReplayError, match=r"os\.fork"):
        aether.replay(decision, "partial", executed.append)


def test_handler_records_and_checks_are_not_sent(api, decision, tenant, workflow_url):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "block", "blocked_actions": ["partial", "refund"]})
    assert aether.flush(60) == 0
    api.run_jobs()
    records_before = [
        api.get(f"{workflow_url}/{path}")["items"] for path in ("history", "guardrails/incidents")
    ]

    def run_agent(alternative):
        with aether.run("support", tenant):
            aether.record_decision(chosen=alternative)
            refund(1)
            with suppress(aether.WorkflowGuardrailStop):
                aether.check("refund")
        aether.init("support", tenant)

    assert aether.replay(decision, "partial", run_agent).error is None
    assert aether.flush(60) == 0
    api.run_jobs()
    assert [
        api.get(f"{workflow_url}/{path}")["items"] for path in ("history", "guardrails/incidents")
    ] == records_before
    assert len(api.get("/decisions", tenant_id=tenant)["items"]) == 1


def test_check_is_contained_only_in_handler(decision, tenant):
    def refund_after_check(_=None):
        aether.check("refund", workflow_id="support", tenant_id=tenant)
        executed.append("refund")

    diff = aether.replay(decision, "partial", refund_after_check)
    assert (executed, diff.error.partition(":")[0]) == ([], "WorkflowGuardrailStop")
    refund_after_check()
    assert executed == ["refund"]


def test_framework_tool_is_contained(decision, tenant):
    from langchain_core.tools import StructuredTool

    pay = StructuredTool.from_function(lambda: executed.append("pay"), name="pay", description="Pays.")
    diff = aether.replay(
        decision, "partial", lambda _: aether.langgraph.ainvoke(pay, {}, workflow_id="w", tenant_id=tenant)
    )
    assert (executed, "pay did not run" in diff.error) == ([], True)
