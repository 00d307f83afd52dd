"""Delivery at process exit, on a serverless host, and after a fork."""

import pytest

import aether
from aether._tracing import lifecycle
from support.deployment import wait_until
from support.sdk import run_script


def test_runs_are_delivered_at_exit_without_flush(endpoint):
    process_result = run_script("with aether.run('support', run_id='a'): aether.log_step('plan')")
    assert (process_result.stderr, endpoint.list_run_ids()) == ("", ["a"])


def test_run_left_open_by_uncaught_exception_is_delivered_as_failed(endpoint):
    run_script("aether.init('support'); aether.log_step('plan'); raise KeyError('claim')")
    (run,) = endpoint.list_records()
    assert (run["status"], run["error"], run["incomplete"]) == ("failed", "KeyError: 'claim'", True)
    assert len(run["steps"]) == 1


def test_exit_times_out_on_hung_endpoint_and_next_process_delivers(endpoint):
    endpoint.hang_until_released()
    process_result = run_script("""
        with aether.run("support", run_id="a"): pass
        from aether._transport import worker
        worker.EXIT_IDLE_TIMEOUT_SECONDS = 0.2
    """)
    assert "1 records remain in" in process_result.stderr
    endpoint.released.set()
    assert aether.flush(60) == 0
    assert endpoint.list_run_ids() == ["a"]


@pytest.mark.parametrize(
    "source",
    [
        "with aether.run('support'): pass",
        "import asyncio\nasync def main():\n  async with aether.arun('support'): pass\nasyncio.run(main())",
        "aether.score('good', 1, run_id='a', workflow_id='support')",
    ],
)
def test_serverless_host_delivers_synchronously(endpoint, source):
    long_timeout_setup = "from aether._tracing import delivery; delivery.SERVERLESS_TIMEOUT_SECONDS = 60\n"
    run_script(f"{long_timeout_setup}{source}\nos._exit(0)", AWS_LAMBDA_FUNCTION_NAME="agent")
    assert len(endpoint.batches) == 1


def test_forked_children_deliver_their_runs_without_duplicates(endpoint):
    process_result = run_script("""
        import multiprocessing, warnings
        from aether._transport import worker
        # A process that exits during a request leaves its batch to be sent again, so each request is awaited.
        worker.WAKE_INTERVAL_SECONDS = worker.EXIT_IDLE_TIMEOUT_SECONDS = 60
        warnings.simplefilter("ignore")
        def record_in_child(n):
            aether.log_step("in the parent's run")
            with aether.run("support", run_id=f"child-{n}"): pass
        with aether.run("support", run_id="before"): pass
        with aether.run("support", run_id="around"):
            fork = multiprocessing.get_context("fork")
            children = [fork.Process(target=record_in_child, args=(n,)) for n in range(3)]
            for child in children: child.start()
            if (pid := os.fork()) == 0:
                record_in_child(3)
                raise SystemExit
            os.waitpid(pid, 0)
            for child in children: child.join()
        aether.flush(60)
    """)
    assert process_result.returncode == 0, process_result.stderr
    assert aether.flush(60) == 0
    assert sorted(endpoint.list_run_ids()) == ["around", "before", *(f"child-{index}" for index in range(4))]
    assert [loss["reason"] for loss in endpoint.list_records("losses")] == ["forked"] * 4


def test_fork_during_sdk_import_in_another_thread_does_not_deadlock(endpoint):
    process_result = run_script("""
        import signal, sys, threading
        def finish_run(run_id):
            aether.init("support", run_id=run_id, metadata={"token": "t"})
            aether.finish(timeout=60)
        threading.Thread(target=finish_run, args=("parent",)).start()
        for module in ("pydantic_core", "httpx"):
            while module not in sys.modules: pass
            if os.fork() == 0:
                signal.alarm(60)
                finish_run(module)
                os._exit(0)
        print(os.wait()[1], os.wait()[1])
    """)
    assert (process_result.stdout, sorted(endpoint.list_run_ids())) == (
        "0 0\n",
        ["httpx", "parent", "pydantic_core"],
    )


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_multiprocessing_child_delivers_its_own_runs(endpoint, method):
    run_script(f"""
        import multiprocessing
        source = (
            "import aether._transport.worker; aether._transport.worker.EXIT_IDLE_TIMEOUT_SECONDS = 60\\n"
            "with aether.run('support', run_id='child'): pass"
        )
        multiprocessing.get_context("{method}").Process(target=exec, args=[source, {{}}]).start()
    """)
    assert endpoint.list_run_ids() == ["child"]


def test_long_running_run_is_listed_as_open_until_it_ends(api, configured, tenant, monkeypatch):
    monkeypatch.setattr(lifecycle, "PROGRESS_INTERVAL_SECONDS", 0)

    def list_open_runs():
        aether.flush(60)
        return [
            run
            for workflow in api.get("/workflows", tenant_id=tenant)["items"]
            for run in workflow["open_runs"]
        ]

    with aether.run("support", tenant, environment="prod"), aether.step("wait for the bank"):
        (report,) = wait_until(lambda: [run for run in list_open_runs() if run["step_count"]])
        assert (report["last_step"], report["environment"]) == ("wait for the bank", "prod")
    assert list_open_runs() == []
