"""Caches each workflow's policy mode, so that a tool call sends a check only if it can be blocked."""

import os
import time
from contextlib import suppress
from hashlib import sha256

from aether import settings
from aether._runtime import runtime
from aether._transport.worker import DeliveryWorker
lazy from aether.client import ApiError, workflow_path

TIMEOUT_VARIABLE = "AETHER_GUARDRAILS_TIMEOUT_SECONDS"
MAX_AGE_SECONDS = 30.0
REFRESH_INTERVAL_SECONDS = 15.0
IDLE_TIMEOUT_SECONDS = 600.0
"""An entry that no call has used for this long is evicted, and so no longer refreshed."""
MAX_OUTAGE_SECONDS = 86_400.0
"""A mode other than `block` counts as never fetched once the server has not confirmed it for this long."""
_MODES = ("none", "observe", "warn", "block")


def get_request_timeout() -> float:
    value = settings.get_variable(TIMEOUT_VARIABLE) or "5"
    with suppress(ValueError):
        if 0 < float(value) <= 3600:
            return float(value)
    raise settings.ConfigurationError(
        f"{TIMEOUT_VARIABLE} must be a number above 0, up to 3600, not {value!r}"
    )


class PolicyModeCache:
    """One workflow's mode. It is also stored on disk, for a process that starts during an outage."""

    def __init__(self, worker: DeliveryWorker, tenant_id: str | None, workflow_id: str) -> None:
        self.worker, self._workflow_key = worker, (tenant_id, workflow_id)
        owner = tenant_id or ("key", worker.settings.username)
        file_name = sha256(ascii((worker.settings.api_url, owner, workflow_id)).encode()).hexdigest()[:32]
        self._file = worker.settings.data_dir / "modes" / file_name
        self._mode: str | None = None
        self.last_error: str | None = None
        """The error of the latest refresh, if it failed."""
        self.traced_actions: dict[str, int | None] = {}
        """The actions whose checks need the sources of their arguments, with the policy's version."""
        self.last_used_at = self._last_refresh_at = self._confirmed_at = 0.0
        with suppress(OSError, ValueError):
            if (stored_mode := self._file.read_text()) in _MODES:
                self._last_refresh_at = self._confirmed_at = self._file.stat().st_mtime
                self._mode = stored_mode

    @property
    def mode(self) -> str | None:
        """The latest mode that the server reported, or None if there is none or it has expired."""
        has_expired = self._mode != "block" and abs(time.time() - self._confirmed_at) > MAX_OUTAGE_SECONDS
        return None if has_expired else self._mode

    @property
    def guardrails_path(self) -> str:
        """Raises ApiError if the tenant is the key's, and the request for it fails."""
        tenant_id, workflow_id = self._workflow_key
        tenant_id = tenant_id or self.worker.fetch_key_tenant(get_request_timeout())
        return f"{workflow_path(tenant_id, workflow_id)}/guardrails"

    @property
    def age_seconds(self) -> float:
        """The time since the latest refresh, whether or not it succeeded."""
        return abs(time.time() - self._last_refresh_at)

    @property
    def is_stale(self) -> bool:
        """Whether a call should wait for a refresh. During an outage, the worker thread does the retries."""
        return self.age_seconds >= (IDLE_TIMEOUT_SECONDS if self.last_error else MAX_AGE_SECONDS)

    def get_effective_mode(self, inline_policy: object) -> str | None:
        """Return the mode for a run with `inline_policy`, or None if it is unknown."""
        if not isinstance(inline_policy, dict):
            return self.mode
        inline_mode = str(inline_policy.get("mode", "warn")).strip().lower()
        return inline_mode if inline_mode == "block" or (inline_mode and self.mode == "none") else self.mode

    def refresh_mode(self) -> None:
        try:
            client = self.worker.get_client()
            response = client.request("GET", f"{self.guardrails_path}/mode", timeout=get_request_timeout())
            self.update_mode(response["mode"])
        except (ApiError, LookupError, TypeError) as error:
            self.last_error, self._last_refresh_at = str(error), time.time()

    def update_mode(self, mode: str) -> None:
        """Store the mode that the server reported. An unknown mode is treated as `block`."""
        if mode == self.mode and not self.last_error and self.age_seconds < REFRESH_INTERVAL_SECONDS:
            return
        self._mode, self.last_error = mode if mode in _MODES else "block", None
        self._last_refresh_at = self._confirmed_at = time.time()
        with suppress(OSError):
            self._file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            temporary_file = self._file.with_suffix(f".{os.urandom(4).hex()}")
            temporary_file.write_text(self._mode)
            temporary_file.replace(self._file)


def get_mode_cache(worker: DeliveryWorker, tenant_id: str | None, workflow_id: str) -> PolicyModeCache:
    key = (worker, tenant_id, workflow_id)
    cache: PolicyModeCache | None = runtime.policy_mode_caches.get(key)
    if cache is None:
        cache = runtime.policy_mode_caches.setdefault(key, PolicyModeCache(*key))
        worker.add_periodic_callback(_refresh_mode_caches)
    cache.last_used_at = time.time()
    return cache


def _refresh_mode_caches(worker: DeliveryWorker) -> None:
    """Refresh the oldest first. Stop at a failure, so that an unresponsive server does not delay delivery."""
    caches: dict[tuple[DeliveryWorker, str | None, str], PolicyModeCache] = runtime.policy_mode_caches
    for key, cache in list(caches.items()):
        if time.time() - cache.last_used_at > IDLE_TIMEOUT_SECONDS:
            caches.pop(key, None)
    worker_caches = [cache for cache in list(caches.values()) if cache.worker is worker]
    for cache in sorted(worker_caches, key=lambda cache: -cache.age_seconds):
        if cache.age_seconds >= REFRESH_INTERVAL_SECONDS:
            cache.refresh_mode()
            if cache.last_error:
                return
