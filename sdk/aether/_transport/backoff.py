"""Exponential backoff with jitter between failed delivery attempts."""

import os
import time

from aether._logging import warn_once
lazy from aether.client import ApiError

INITIAL_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 600.0
PERMANENT_ERROR_DELAY_SECONDS = 60.0
RETRYABLE_STATUS_CODES = (408, 425, 429)
"""In addition to every 5xx status."""


class Backoff:
    def __init__(self) -> None:
        self.last_error: ApiError | None = None
        """The error of the latest attempt, or None if it succeeded."""
        self.failure_count = 0
        """Consecutive failures."""
        self.retry_at = 0.0
        """The `time.monotonic()` of the next automatic attempt."""
        self._rate_limited_until = 0.0

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self.retry_at

    @property
    def is_rate_limited(self) -> bool:
        """Whether a `Retry-After` period is in effect. Unlike the backoff delay, `flush` respects it too."""
        return time.monotonic() < self._rate_limited_until

    @property
    def has_permanent_error(self) -> bool:
        """Whether the credentials or the URL are wrong, so that retrying will not help."""
        status = self.last_error.status if self.last_error else None
        return status is not None and status < 500 and status not in RETRYABLE_STATUS_CODES

    def record_success(self) -> None:
        self.last_error, self.failure_count, self.retry_at = None, 0, 0.0

    def record_failure(self, error: ApiError) -> None:
        self.last_error, self.failure_count = error, self.failure_count + 1
        if self.has_permanent_error:
            delay, advice = PERMANENT_ERROR_DELAY_SECONDS, "; run `aether-observer doctor`"
        else:
            delay, advice = self._compute_delay(), ""
        now = time.monotonic()
        self._rate_limited_until = now + min(error.retry_after or 0, MAX_RETRY_AFTER_SECONDS)
        self.retry_at = max(now + delay, self._rate_limited_until)
        warn_once(f"delivery {error.status}", "cannot deliver (%s); records are kept%s", error, advice)

    def _compute_delay(self) -> float:
        delay = min(INITIAL_DELAY_SECONDS * 2.0 ** min(self.failure_count - 1, 16), MAX_DELAY_SECONDS)
        # Using `random` for the jitter would change the sequence of an application that seeds it.
        return delay * (0.5 + os.urandom(1)[0] / 512)
