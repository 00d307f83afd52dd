"""Selects the delivery worker for new records, from the current settings."""

from aether._logging import warn_once
from aether._runtime import runtime
from aether._transport.worker import DeliveryWorker, get_worker
from aether.settings import NO_DEPLOYMENT_MESSAGE, ConfigurationError, load_settings

SERVERLESS_TIMEOUT_SECONDS = 5.0


def get_active_worker() -> DeliveryWorker | None:
    """Return None if monitoring is disabled or a replay suppresses recording.

    Raises ConfigurationError if a setting is invalid or no deployment is configured.
    """
    if runtime.replay.is_contained:
        return runtime.replay.worker  # type: ignore[no-any-return]
    settings = load_settings()
    if not settings.enabled:
        return None
    if settings.api_url is None and not settings.embedded:
        raise ConfigurationError(NO_DEPLOYMENT_MESSAGE)
    return get_worker(settings)


def get_active_worker_or_warn() -> DeliveryWorker | None:
    try:
        return get_active_worker()
    except ConfigurationError as error:
        warn_about_configuration(error)
        return None


def warn_about_configuration(error: ConfigurationError) -> None:
    warn_once("configuration", "nothing is recorded: %s", error)


def wait_if_serverless(worker: DeliveryWorker) -> None:
    """Deliver now, because a serverless host may freeze the process as soon as its handler returns."""
    if worker.settings.serverless and not worker.backoff.is_active:
        worker.request_delivery(SERVERLESS_TIMEOUT_SECONDS)
