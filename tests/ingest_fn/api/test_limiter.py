import asyncio

import pytest

from aether_ingest.api.limiter import FairLimiter
from aether_ingest.errors import ApiException


async def start_acquiring(limiter, owner, count):
    tasks = [asyncio.create_task(limiter.acquire(owner)) for _ in range(count)]
    await run_ready_callbacks()
    return tasks


async def run_ready_callbacks():
    for _ in range(10):
        await asyncio.sleep(0)


def count_granted(tasks):
    return sum(task.done() for task in tasks)


def test_each_owner_gets_half_of_the_free_slots_and_a_released_slot_goes_to_the_smallest_holder():
    async def run_scenario():
        limiter = FairLimiter(12, timeout_seconds=60)
        tasks = {owner: await start_acquiring(limiter, owner, 10) for owner in "abcde"}
        assert [count_granted(tasks[owner]) for owner in "abcde"] == [6, 3, 2, 1, 0]
        limiter.release("a")
        await run_ready_callbacks()
        assert [count_granted(tasks[owner]) for owner in "abcde"] == [6, 3, 2, 1, 1]

    asyncio.run(run_scenario())


def test_waiter_that_times_out_or_is_cancelled_leaks_no_slot():
    async def run_scenario():
        limiter = FairLimiter(1, timeout_seconds=0)
        await limiter.acquire("a")
        with pytest.raises(ApiException, match="too many concurrent requests") as raised:
            await limiter.acquire("b")
        assert raised.value.status_code == 503
        limiter.timeout_seconds = 60
        [cancelled], [last] = await start_acquiring(limiter, "c", 1), await start_acquiring(limiter, "d", 1)
        cancelled.cancel()
        limiter.release("a")
        await last

    asyncio.run(run_scenario())
