"""Admission control: a request needs a slot before it uses a connection or a thread.

Authentication, checks, model calls and all other requests have separate slots, so none can use those of the
others. A request that waits for a slot is only a suspended coroutine.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from threading import Event
from typing import Any
from urllib.parse import unquote

from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from aether.wire.fields import normalize_id
from aether_ingest.api.limiter import FairLimiter
from aether_ingest.cancellation import cancellation_event

# Most requests end sooner, and are not charged for a task that waits for a disconnect.
DISCONNECT_WATCH_DELAY_SECONDS = 0.1

_current_request = ContextVar[tuple[Scope, Receive]]("current_request")


@dataclass(frozen=True)
class Limiters:
    authentication: FairLimiter = field(default_factory=partial(FairLimiter, 8, timeout_seconds=10))
    checks: FairLimiter = field(default_factory=partial(FairLimiter, 12, timeout_seconds=5))
    model_calls: FairLimiter = field(default_factory=partial(FairLimiter, 16, timeout_seconds=10))
    other_requests: FairLimiter = field(default_factory=partial(FairLimiter, 12, timeout_seconds=10))


class AdmissionMiddleware:
    """Gives `admit_request` the server's own `receive`, so it must wrap BodyMiddleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = _current_request.set((scope, receive))
        try:
            await self.app(scope, receive, send)
        finally:
            _current_request.reset(token)


def get_slot_owner(scope: Scope) -> str:
    """The request's tenant. A key for all tenants is its own owner on a path that names none."""
    if (caller := scope.get("caller")) is None:
        return "anonymous"
    tenant_id = caller.tenant_id or unquote(scope.get("path_params", {}).get("tenant_id", ""))
    return f"tenant {normalize_id(tenant_id)}" if tenant_id else f"key {caller.username}"


async def _wait_for_disconnect(receive: Receive, disconnected: Event) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    disconnected.set()


@asynccontextmanager
async def admit_request(limiter: FairLimiter) -> AsyncIterator[None]:
    """Hold a slot, and cancel the block's database calls if the caller disconnects. Read the body first."""
    scope, receive = _current_request.get()
    owner, disconnected = get_slot_owner(scope), Event()
    loop = asyncio.get_running_loop()
    watchers: list[asyncio.Task[None]] = []
    timer = loop.call_later(
        DISCONNECT_WATCH_DELAY_SECONDS,
        lambda: watchers.append(loop.create_task(_wait_for_disconnect(receive, disconnected))),
    )
    try:
        await limiter.acquire(owner)
        try:
            with cancellation_event.set(disconnected):
                yield
        finally:
            limiter.release(owner)
    except asyncio.CancelledError:  # The server is stopping, and the handler's thread is still running.
        disconnected.set()
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()


def wrap_with_admission(
    handler: Callable[..., Any], *, calls_model: bool = False
) -> Callable[..., Awaitable[Any]]:
    """Make a synchronous route handler run in a worker thread once its request has a slot."""

    @wraps(handler)
    async def run_handler(**arguments: Any) -> Any:
        limiters: Limiters = _current_request.get()[0]["app"].state.limiters
        async with admit_request(limiters.model_calls if calls_model else limiters.other_requests):
            return await run_in_threadpool(partial(handler, **arguments))

    return run_handler


def wrap_with_model_admission(handler: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """For a handler that waits for the model endpoint, so that a slow model cannot delay ingest."""
    return wrap_with_admission(handler, calls_model=True)
