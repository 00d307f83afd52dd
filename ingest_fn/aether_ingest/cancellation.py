"""Cancellation of the database calls of a request whose caller has disconnected."""

from contextvars import ContextVar
from threading import Event

from aether.wire.error_codes import ErrorCode
from aether_ingest.errors import ApiException

cancellation_event = ContextVar[Event | None]("cancellation_event", default=None)
"""The event that is set when the current request's caller disconnects. None outside a request."""


def is_cancelled() -> bool:
    event = cancellation_event.get()
    return event is not None and event.is_set()


def raise_if_cancelled() -> None:
    if is_cancelled():
        raise ApiException(503, ErrorCode.UNAVAILABLE, "the request was cancelled: its caller disconnected")
