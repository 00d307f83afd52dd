"""Requests the token usage of a Chat Completions stream, which reports it only with `include_usage`."""

from collections.abc import Mapping
from typing import Any

from aether._integrations.clients.model_call import ModelCall
from aether._runtime import runtime
from aether.normalization.model_apis import openai_chat

_REJECTION_STATUS_CODES = (400, 422)


class UsageOption:
    """Adds the option to one request, unless the application set it or the server has rejected it before."""

    def __init__(self, call: ModelCall, client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        """The positional arguments to send: `cast_to` and the options."""
        self.is_added = False
        self._server: tuple[str, str] | None = None
        if not (kwargs.get("stream") and call.api is openai_chat and call.run.worker and len(args) == 2):
            return
        cast_to, options = args
        body = options.json_data
        if not isinstance(body, Mapping) or "stream_options" in (options.extra_json or ()):
            return
        stream_options = body.get("stream_options") or {}
        server = (str(client.base_url), str(body.get("model")))  # A gateway's support depends on the model.
        if "include_usage" not in stream_options and runtime.stream_usage_support.get(server, True):
            body = {**body, "stream_options": {**stream_options, "include_usage": True}}
            self.args = (cast_to, options.model_copy(update={"json_data": body}))
            self.is_added, self._server = True, server

    def withdraw_if_rejected(self, error: Exception) -> bool:
        """Return whether the option may have caused `error`, so that the request is to be sent without it."""
        if not (self.is_added and self._server) or runtime.stream_usage_support.get(self._server):
            return False
        rejected_parameter = str(getattr(error, "param", None) or "stream_options")
        is_rejected = getattr(error, "status_code", None) in _REJECTION_STATUS_CODES and (
            "stream_options" in rejected_parameter or "include_usage" in rejected_parameter
        )
        self.is_added = not is_rejected
        return is_rejected

    def record_success(self) -> None:
        if self._server:
            runtime.stream_usage_support[self._server] = self.is_added
