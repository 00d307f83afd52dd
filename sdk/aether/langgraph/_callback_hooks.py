"""Registers Aether's callback handlers with LangChain's callback manager."""

import logging
from functools import cache

from langchain_core.tracers.context import register_configure_hook

from aether._integrations.langchain.monitored_graph import current_callbacks
from aether.langgraph._callbacks import (
    AetherAsyncCallbacks,
    AetherCallbacks,
    current_async_callbacks,
)

_CALLBACK_LOGGER_NAME = "langchain_core.callbacks.manager"
_HANDLER_NAMES = (AetherCallbacks.__name__, AetherAsyncCallbacks.__name__)


def install() -> None:
    _register_configure_hooks_once()
    logging.getLogger(_CALLBACK_LOGGER_NAME).addFilter(_should_log_record)


def uninstall() -> None:
    """LangChain cannot unregister a configure hook. The hooks have no effect outside a monitored graph."""
    logging.getLogger(_CALLBACK_LOGGER_NAME).removeFilter(_should_log_record)


@cache
def _register_configure_hooks_once() -> None:
    """Attach the handlers, in this order, even to a call for which a node passes its own callbacks."""
    register_configure_hook(current_async_callbacks, inheritable=True)
    register_configure_hook(current_callbacks, inheritable=True)


def _should_log_record(record: logging.LogRecord) -> bool:
    """LangChain logs every exception from a handler as an error, but Aether's raise intentionally."""
    return not (isinstance(record.args, tuple) and record.args and record.args[0] in _HANDLER_NAMES)
