"""The background responses that this process created, and whose output the application has yet to receive."""

from contextlib import suppress
from typing import Any, NamedTuple

from aether._runtime import runtime

_MAX_PENDING_RESPONSES = 100_000


class PendingResponse(NamedTuple):
    response_id: str
    run_id: str
    step_id: str | None
    """The step of the request that created the response."""


def add_pending_response(response: PendingResponse) -> None:
    responses = runtime.pending_responses
    responses.setdefault(response.response_id, response)
    if len(responses) > _MAX_PENDING_RESPONSES:
        with suppress(RuntimeError):  # Another thread changed the dictionary.
            responses.pop(next(iter(responses)), None)


def remove_pending_response(response: PendingResponse) -> None:
    runtime.pending_responses.pop(response.response_id, None)


def find_pending_response(request_options: Any) -> PendingResponse | None:
    """Return the response that a client's request retrieves, if it is pending."""
    collection, _, response_id = str(getattr(request_options, "url", "")).partition("?")[0].rpartition("/")
    if collection != "/responses" or request_options.method.lower() != "get":
        return None
    response: PendingResponse | None = runtime.pending_responses.get(response_id)
    return response
