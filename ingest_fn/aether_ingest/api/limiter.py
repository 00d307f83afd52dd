"""A concurrency limit that no single tenant can exhaust."""

import asyncio
from collections import Counter, deque
from concurrent.futures import Future
from threading import Lock

from aether.wire.error_codes import ErrorCode
from aether_ingest.errors import ApiException


class FairLimiter:
    """A semaphore whose owners may each acquire a slot only while they hold fewer than are free.

    One owner therefore holds at most half of the slots, and a second at most half of the rest. It is bound
    to no event loop, because a serverless host may use a new one for each invocation.
    """

    def __init__(self, capacity: int, timeout_seconds: float) -> None:
        self.capacity, self.timeout_seconds = capacity, timeout_seconds
        self._lock = Lock()
        self._held_counts = Counter[str]()
        self._waiters: dict[str, deque[Future[None]]] = {}

    async def acquire(self, owner: str) -> None:
        """Raises a 503 if `owner` gets no slot within `timeout_seconds`."""
        with self._lock:
            if self._can_acquire(owner):
                self._held_counts[owner] += 1
                return
            waiter = Future[None]()
            self._waiters.setdefault(owner, deque()).append(waiter)
        try:
            await asyncio.wait_for(asyncio.wrap_future(waiter), self.timeout_seconds)
        except BaseException as error:
            if not waiter.cancel():  # The slot was granted during the cancellation.
                self.release(owner)
            if isinstance(error, TimeoutError):
                message = f"too many concurrent requests: this one was queued for {self.timeout_seconds:g} s"
                raise ApiException(503, ErrorCode.UNAVAILABLE, message) from None
            raise

    def release(self, owner: str) -> None:
        """Grants free slots to the waiting owners that hold the fewest, round-robin among equals."""
        with self._lock:
            self._held_counts -= Counter([owner])
            while self._waiters:
                next_owner = min(self._waiters, key=self._held_counts.__getitem__)
                if not self._can_acquire(next_owner):
                    break
                waiters = self._waiters.pop(next_owner)
                waiter = waiters.popleft()
                if waiters:
                    self._waiters[next_owner] = waiters
                if waiter.set_running_or_notify_cancel():
                    self._held_counts[next_owner] += 1
                    waiter.set_result(None)

    def _can_acquire(self, owner: str) -> bool:
        return self._held_counts[owner] < self.capacity - self._held_counts.total()
