"""Runs a check from synchronous or asynchronous code."""

import time
from collections.abc import Generator
lazy import asyncio

from aether._guardrails.check_request import CheckRequest
from aether.exceptions import WorkflowGuardrailStop

type CheckFlow[T] = Generator[CheckRequest, None, T]
"""A generator that yields each request that needs I/O, so that sync and async callers share its logic.

It is resumed when the request is complete. A WorkflowGuardrailStop from the request is thrown into it.
"""


def run_check_flow[T](flow: CheckFlow[T]) -> T:
    try:
        request = next(flow)
        while True:
            try:
                while (delay := request.poll()) is not None:
                    time.sleep(delay)
            except WorkflowGuardrailStop as stop:
                flow.throw(stop)
            request = next(flow)
    except StopIteration as completion:
        return completion.value  # type: ignore[no-any-return]


async def arun_check_flow[T](flow: CheckFlow[T]) -> T:
    try:
        request = next(flow)
        while True:
            try:
                while (delay := await asyncio.to_thread(request.poll)) is not None:
                    await asyncio.sleep(delay)
            except WorkflowGuardrailStop as stop:
                flow.throw(stop)
            request = next(flow)
    except StopIteration as completion:
        return completion.value  # type: ignore[no-any-return]
