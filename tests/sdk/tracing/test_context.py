import asyncio
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import aether
from aether._runtime import runtime
from aether._tracing.run import list_open_runs
from aether.limits import MAX_STEPS
from support.deployment import wait_until
from support.sdk import run_script


def get_step_names_by_run(runs):
    return {run["run_id"]: [step["name"] for step in run["steps"]] for run in runs}


def test_concurrent_runs_and_their_child_tasks_record_separately(delivered_runs):
    async def log_in_child_task(name):
        await asyncio.sleep(0)
        aether.log_step(name)

    async def run_agent(name):
        async with aether.arun("support", run_id=name):
            await asyncio.gather(
                log_in_child_task(name), log_in_child_task(name), asyncio.to_thread(aether.log_step, name)
            )
            await asyncio.get_running_loop().run_in_executor(None, aether.log_step, name)

    async def main():
        await asyncio.gather(run_agent("a"), run_agent("b"))

    asyncio.run(main())
    assert get_step_names_by_run(delivered_runs()) == {"a": ["a"] * 4, "b": ["b"] * 4}


def test_shared_pool_records_each_step_in_submitting_run_with_unique_id(delivered_runs):
    def run_agent(name):
        with aether.run("support", run_id=name):
            list(shared_pool.map(aether.log_step, [name] * 300))

    with ThreadPoolExecutor(4) as shared_pool, ThreadPoolExecutor(3) as request_pool:
        list(request_pool.map(run_agent, "abc"))
    assert get_step_names_by_run(delivered_runs()) == {name: [name] * 300 for name in "abc"}
    assert all(len({step["step_id"] for step in run["steps"]}) == 300 for run in delivered_runs())


def test_thread_records_only_with_bind_and_dropped_steps_are_counted(delivered_runs, endpoint, caplog):
    with aether.run("support", run_id="a"):
        for target in (aether.log_step, aether.log_step, aether.bind(aether.log_step)):
            thread = threading.Thread(target=target, args=("plan",))
            thread.start()
            thread.join()
    assert get_step_names_by_run(delivered_runs()) == {"a": ["plan"]}
    assert aether.losses() == {"no_run": 2}
    assert sum(loss["count"] for loss in endpoint.list_records("losses")) == 2
    assert ["aether.bind" in message for message in caplog.messages] == [True]


def test_duplicate_step_id_is_made_unique(delivered_runs):
    with aether.run("support"):
        step_ids = [aether.log_step("plan", step_id=requested_id) for requested_id in ("s1", None, "s1")]
    assert [step["step_id"] for step in delivered_runs()[0]["steps"]] == step_ids
    assert len(set(step_ids)) == 3


def test_second_init_delivers_unfinished_run_as_incomplete(delivered_runs):
    for run_id in "abc":
        aether.init("support", run_id=run_id)
        aether.log_step(run_id)
    aether.finish()
    assert aether.current_run() is None
    assert get_step_names_by_run(delivered_runs()) == {"a": ["a"], "b": ["b"], "c": ["c"]}
    assert [run.get("incomplete", False) for run in delivered_runs()] == [True, True, False]


def test_run_of_finished_task_is_delivered_as_cancelled(endpoint):
    async def handle_request():
        aether.init("support", run_id="a")
        aether.log_step("plan")

    asyncio.run(handle_request())
    gc.collect()
    (run,) = wait_until(endpoint.list_records)
    assert (run["status"], run["incomplete"], len(run["steps"])) == ("cancelled", True, 1)


def test_nested_run_does_not_end_outer_run(delivered_runs):
    aether.init("support", run_id="outer")
    with aether.run("support", run_id="block"):
        aether.log_step("in block")
    aether.init("research", run_id="inner")
    aether.log_step("in inner")
    aether.finish()
    aether.log_step("in outer")
    aether.finish()
    assert get_step_names_by_run(delivered_runs()) == {
        "block": ["in block"],
        "inner": ["in inner"],
        "outer": ["in outer"],
    }


def test_init_in_child_task_does_not_end_parent_run(delivered_runs):
    async def run_agent(name):
        aether.init("support", run_id=name)
        await asyncio.sleep(0)
        aether.log_step(name)
        await aether.afinish()

    async def main():
        aether.init("support", run_id="parent")
        await asyncio.gather(run_agent("a"), run_agent("b"))
        aether.log_step("parent")
        await aether.afinish()

    asyncio.run(main())
    assert get_step_names_by_run(delivered_runs()) == {name: [name] for name in ("a", "b", "parent")}


def test_task_that_outlives_its_run_does_not_record_into_outer_run(delivered_runs):
    with aether.run("support", run_id="outer"):
        with aether.run("support", run_id="inner"):
            task_context = contextvars.copy_context()
        task_context.run(aether.log_step, "late")
    assert get_step_names_by_run(delivered_runs()) == {"inner": [], "outer": []}
    assert aether.losses() == {"no_run": 1}


def test_run_ended_inside_asyncio_run_is_closed_in_outer_context(delivered_runs):
    aether.init("support")
    asyncio.run(aether.aguardrail())
    assert aether.current_run() is None
    assert len(delivered_runs()) == 1


def test_single_init_with_concurrent_requests_warns_once_about_arun(delivered_runs, caplog):
    async def handle_request():
        aether.log_step("plan")
        return await aether.aguardrail()

    async def main():
        return await asyncio.gather(handle_request(), handle_request(), handle_request())

    aether.init("support")
    assert "aether.arun" in asyncio.run(main())[-1].reason
    assert len([message for message in caplog.messages if "aether.arun" in message]) == 1


def test_init_during_module_import_warns_about_arun(endpoint, tmp_path):
    (tmp_path / "service.py").write_text("import aether\naether.init('support')")
    assert run_script("import service", PYTHONPATH=str(tmp_path)).stderr.count("aether.arun") == 1


@pytest.mark.parametrize(("names", "warning_count"), [("aaa", 1), ("abc", 0)], ids=["requests", "branches"])
def test_init_in_main_script_warns_only_if_tasks_log_same_step(endpoint, names, warning_count):
    source = f"""
        import asyncio
        aether.init("w")

        async def log_and_yield(name):
            aether.log_step(name)
            await asyncio.sleep(0)

        async def main():
            await asyncio.gather(*map(log_and_yield, {names!r}))
            await asyncio.create_task(log_and_yield("a"))

        asyncio.run(main())
    """
    assert run_script(source).stderr.count("arun") == warning_count


def test_cancellation_is_recorded_and_reraised(delivered_runs):
    async def run_agent():
        async with aether.arun("support"), aether.step("wait"):
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(run_agent())
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    (run,) = delivered_runs()
    assert (run["status"], run["steps"][0]["status"], "error" in run) == ("cancelled", "cancelled", False)


def test_langgraph_interrupt_sets_paused_status_without_error(delivered_runs):
    from langgraph.errors import GraphInterrupt

    with pytest.raises(GraphInterrupt), aether.run("support"), aether.step("ask"):
        raise GraphInterrupt
    (run,) = delivered_runs()
    assert (run["status"], run["steps"][0]["status"], "error" in run) == ("paused", "paused", False)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("no claim"), "failed", "ValueError: no claim"),
        (ExceptionGroup("tasks", [KeyError(1), OSError()]), "failed", "KeyError: 1; OSError"),
        (KeyboardInterrupt(), "cancelled", None),
        (SystemExit(0), None, None),
        (SystemExit(2), "failed", "SystemExit: 2"),
    ],
)
def test_application_exception_propagates_and_sets_status(delivered_runs, error, status, message):
    with pytest.raises(BaseException) as raised, aether.run("support"):
        raise error
    assert raised.value is error
    assert (delivered_runs()[0].get("status"), delivered_runs()[0].get("error")) == (status, message)


def test_blocked_status_cannot_be_overridden(delivered_runs):
    with aether.run("support") as run:
        run.mark_status("blocked")
        run.mark_status("paused")
        aether.finish(status="success")
    assert delivered_runs()[0]["status"] == "blocked"


def test_steps_beyond_limit_are_counted_and_run_is_delivered(delivered_runs):
    with aether.run("support"):
        for _ in range(MAX_STEPS + 2):
            aether.log_step("again")
    assert (len(delivered_runs()[0]["steps"]), delivered_runs()[0]["incomplete"]) == (MAX_STEPS, True)
    assert aether.losses() == {"too_many_steps": 2}


def test_run_opened_under_containment_is_not_sent_or_listed_as_open(delivered_runs, monkeypatch):
    monkeypatch.setattr(runtime.replay, "is_contained", True)
    aether.init("support")
    monkeypatch.setattr(runtime.replay, "is_contained", False)
    assert not list_open_runs()
    assert not aether.finish().assessed
    assert delivered_runs() == []


def test_internal_error_is_raised_in_tests_and_logged_in_production(endpoint, monkeypatch, caplog):
    def run_agent():
        with aether.run("support"):
            return "answer"

    monkeypatch.setattr("aether._tracing.run.mask_json", None)
    with pytest.raises(TypeError):
        run_agent()
    monkeypatch.setattr(runtime, "raise_internal_errors", False)
    assert [run_agent(), run_agent()] == ["answer", "answer"]
    assert caplog.text.count("recording failed") == 1
    assert aether.losses() == {"sdk_fault": 3}


def test_score_with_same_run_id_in_another_workflow_is_sent_separately(endpoint, delivered_runs):
    with aether.run("judge", run_id="1"):
        aether.score("tone", 3, run_id="1", workflow_id="support")
    assert "scores" not in delivered_runs()[0]
    assert [score["workflow_id"] for score in endpoint.list_records("scores")] == ["support"]
