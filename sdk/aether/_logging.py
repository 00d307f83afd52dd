"""Logging of warnings and internal errors, which the SDK never raises into the application."""

import logging

from aether._runtime import runtime

logger = logging.getLogger("aether")


def warn_once(topic: str, message: str, *arguments: object) -> None:
    """Log `message % arguments`, unless this process has already logged a warning for `topic`."""
    if topic not in runtime.logged_topics:
        runtime.logged_topics.add(topic)
        logger.warning("Aether: " + message, *arguments)


def log_internal_error(error: Exception) -> None:
    """Log an unexpected exception in the SDK's own code, once for each exception type."""
    if runtime.raise_internal_errors:
        raise error
    topic = f"internal error {type(error).__name__}"
    if topic not in runtime.logged_topics:
        runtime.logged_topics.add(topic)
        logger.error("Aether: recording failed; the application is not affected", exc_info=error)
