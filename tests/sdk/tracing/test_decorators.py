import asyncio
import contextvars
import inspect
import time
from typing import Annotated

import pytest
from pydantic import Field

import aether


@pytest.fixture
def finish_and_get_steps(delivered_runs):
    """Opens a run, and returns a function that ends it and returns its steps by name."""
    run = aether.init("support")

    def get_steps_by_name():
        run.close()
        return {step["name"]: step for step in delivered_runs()[0]["steps"]}

    return get_steps_by_name


def get_parent_names(steps):
    names = {step["step_id"]: name for name, step in steps.items()}
    return {name: names.get(step.get("parent_step_id")) for name, step in steps.items()}


def test_step_blocks_are_nested_timed_and_listed_in_start_order(finish_and_get_steps):
    with aether.step("plan", "llm", input_payload="question") as plan:
        with aether.step("search"):
            aether.log_step("rank")
            time_inside_block = time.time()
        plan.set(output_payload="draft")
        plan.set(output_payload="answer", output_tokens=3)
    aether.log_step("reply")
    steps = finish_and_get_steps()
    assert list(get_parent_names(steps).items()) == [
        ("plan", None),
        ("search", "plan"),
        ("rank", "search"),
        ("reply", None),
    ]
    assert steps["plan"]["started_at"] <= steps["search"]["started_at"] <= time_inside_block
    assert steps["plan"]["finished_at"] > steps["plan"]["started_at"]
    assert (steps["plan"]["input_payload"], steps["plan"]["output_payload"]) == ("question", "answer")


def test_decorated_function_records_arguments_result_and_error(finish_and_get_steps):
    class Claims:
        @aether.step
        def find(self, claim, *more, region="ca"):
            return [claim]

    @aether.step("pay", kind="tool")
    async def refund(amount):
        raise ValueError("too much")

    assert Claims().find(7, 8, region="ny") == [7]
    assert inspect.iscoroutinefunction(refund)
    with pytest.raises(ValueError, match="too much"):
        asyncio.run(refund(500))
    steps = finish_and_get_steps()
    assert steps["find"]["input_payload"] == {"claim": 7, "region": "ny", "args": [8]}
    assert steps["find"]["output_payload"] == [7]
    assert (steps["pay"]["status"], steps["pay"]["error"]) == ("failed", "ValueError: too much")


def test_tool_and_step_accept_computed_annotations(finish_and_get_steps):
    max_amount = 500

    def refund(amount: Annotated[int, Field(description=f"at most {max_amount}")]):
        return amount

    assert aether.tool(query=True)(refund)(5) == aether.step("plan")(refund)(5) == 5
    assert finish_and_get_steps()["plan"]["input_payload"] == {"amount": 5}


def test_generator_step_is_current_only_while_generator_runs(finish_and_get_steps):
    @aether.step
    def stream():
        with aether.step("inner"):
            yield "Hel"
            aether.log_step("late")
        yield "lo"

    tokens = stream()
    assert next(tokens) == "Hel"
    aether.log_step("consumer")
    assert contextvars.Context().run(list, tokens) == ["lo"]
    steps = finish_and_get_steps()
    assert get_parent_names(steps) == {"stream": None, "inner": "stream", "consumer": None, "late": "inner"}
    assert steps["stream"]["output_payload"] == "Hello"
    assert steps["stream"]["finished_at"] >= steps["inner"]["finished_at"]


def test_decorated_generator_supports_send_throw_and_return(finish_and_get_steps):
    @aether.step
    def echo():
        try:
            yield (yield 1)
        except KeyError:
            return "done"

    generator = echo()
    assert [next(generator), generator.send(2)] == [1, 2]
    with pytest.raises(StopIteration, match="done"):
        generator.throw(KeyError())
    assert "status" not in finish_and_get_steps()["echo"]


def test_abandoned_generators_are_finalized_and_end_as_cancelled(finish_and_get_steps):
    finalized = []

    @aether.step
    def yield_numbers():
        try:
            yield from range(3)
        finally:
            finalized.append("sync")

    @aether.step
    async def yield_letters():
        try:
            for letter in "abc":
                yield letter
        finally:
            await asyncio.sleep(0)
            finalized.append("async")

    async def main():
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        generators = [yield_letters() for _ in range(5)]
        return errors, generators, [await anext(generator) for generator in generators]

    next(yield_numbers())
    errors, _, first_items = asyncio.run(main())
    assert (errors, first_items, finalized) == ([], ["a"] * 5, ["sync"] + ["async"] * 5)
    assert [(step["status"], "error" in step) for step in finish_and_get_steps().values()] == [
        ("cancelled", False)
    ] * 2


def test_async_generator_can_be_resumed_by_other_tasks(finish_and_get_steps):
    @aether.step
    async def stream():
        for n in range(2):
            aether.log_step(f"chunk {n}")
            yield n

    async def main():
        chunks = stream()
        return [await asyncio.ensure_future(anext(chunks, None)) for _ in range(3)]

    assert inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == [0, 1, None]
    steps = finish_and_get_steps()
    assert get_parent_names(steps) == {"stream": None, "chunk 0": "stream", "chunk 1": "stream"}
    assert steps["stream"]["output_payload"] == [0, 1]


def test_run_inside_generator_can_end_in_another_context(delivered_runs):
    def stream():
        with aether.run("support"), aether.step("answer"):
            yield

    generator = stream()
    next(generator)
    contextvars.Context().run(list, generator)
    assert aether.current_run() is None
    assert "status" not in delivered_runs()[0]["steps"][0]


def test_step_still_open_at_end_of_run_is_cancelled(finish_and_get_steps):
    open_step = aether.current_run().open_step("slow", input_payload=1)
    assert finish_and_get_steps()["slow"]["status"] == "cancelled"
    open_step.end(output_payload=2)
    assert aether.losses() == {}


def test_log_step_infers_start_from_latency_and_accepts_exception(finish_and_get_steps):
    aether.log_step("call", latency_ms=60_000, error=TimeoutError("slow"), model=None)
    step = finish_and_get_steps()["call"]
    assert step["started_at"] <= time.time() - 60
    assert (step["status"], step["error"], "model" in step) == ("failed", "TimeoutError: slow", False)


def test_decorated_function_works_without_open_run(endpoint):
    with aether.step("block") as block:
        block.set(output_payload=1)
    assert aether.step(lambda n: n + 1)(1) == 2
    assert list(aether.step(lambda: (yield 1))()) == [1]
    assert aether.losses() == {"no_run": 3}
