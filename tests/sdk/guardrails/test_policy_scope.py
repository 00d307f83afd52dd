"""Which policies apply to a call that executes outside the run that requested it."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import wraps

import pytest

import aether
from aether import WorkflowGuardrailStop
from support.guarded_runs import MAX_AMOUNT_POLICY, call_ignoring_stop


def test_job_without_run_is_checked_against_every_earlier_workflow(workflow, refund, effects):
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    for workflow_id in ("support", "faq"):
        with aether.run(workflow_id, workflow.tenant):
            pass
    with ThreadPoolExecutor(1) as pool:
        for amount in (500, 5):
            pool.submit(call_ignoring_stop, refund, amount)
    assert (effects, len(workflow.list_incidents())) == ([5], 1)


def test_worker_started_by_earlier_run_obeys_later_run(workflow, refund, effects):
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run("faq", workflow.tenant):
        worker_context, faq_job = copy_context(), aether.bind(refund)
    with aether.run("support", workflow.tenant):
        pass
    worker_context.run(call_ignoring_stop, refund, 500)
    worker_context.run(faq_job, 600)
    assert effects == [600]


def test_arguments_of_job_with_unknown_tenant_are_sent_to_no_tenant(workflow, refund, effects):
    workflow.put_policy(**MAX_AMOUNT_POLICY)
    for tenant_id in (f"{workflow.tenant}-other", workflow.tenant):
        with aether.run("support", tenant_id):
            pass
    with pytest.raises(WorkflowGuardrailStop, match=r"aether\.bind"):
        Context().run(refund, 500)
    assert (effects, workflow.list_incidents()) == ([], [])


@pytest.mark.parametrize(("creator", "consumer"), [("support", "faq"), ("faq", "support")])
def test_step_generator_obeys_its_creating_and_consuming_runs(workflow, refund, effects, creator, consumer):
    @aether.step
    def process(amount):
        yield refund(amount)

    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run(creator, workflow.tenant):
        generators = [process(500), process(5)]
    with aether.run(consumer, workflow.tenant):
        for generator in generators:
            call_ignoring_stop(list, generator)
    assert (effects, len(workflow.list_incidents())) == ([5], 1)


def test_run_opened_by_bound_function_has_only_its_own_policy(workflow, refund, effects):
    def answer_question():
        with aether.run("faq", workflow.tenant):
            refund(500)

    workflow.put_policy(**MAX_AMOUNT_POLICY)
    with aether.run("support", workflow.tenant):
        job = aether.bind(answer_question)
    job()
    assert effects == [500]


def test_tool_keeps_function_type_and_does_not_pass_it_to_sync_wrapper():
    async def fetch():
        await asyncio.sleep(0)

    def iterate():
        yield

    async def stream():
        yield

    assert inspect.iscoroutinefunction(aether.tool(fetch))
    assert inspect.isgeneratorfunction(aether.tool(iterate))
    assert inspect.isasyncgenfunction(aether.tool(stream))
    assert not inspect.iscoroutinefunction(wraps(aether.tool(fetch))(lambda: None))
