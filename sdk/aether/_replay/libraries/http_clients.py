"""Checks each request of `httpx` and `httpx2`, and answers a model call from the recording if asked to."""

import re
from collections.abc import Iterator
from functools import wraps
from typing import Any

from aether._integrations.clients.model_call import parse_object
from aether._integrations.layers import client_call_variable
from aether._integrations.session import bind_context_variable
from aether._replay.case_playback import CasePlayback
from aether._replay.network_guard import get_url_port, is_exempt_variable
from aether._replay.responses.encoding import API_BY_STEP_NAME, encode_response
from aether.normalization.model_apis.base import JsonObject, list_objects

_MODEL_CLIENT_AGENT = re.compile(r"(Async)?(Azure)?(OpenAI|Anthropic)")
_READ_ONLY_PATHS = ("/count_tokens", "/input_tokens", "/moderations")
_CLIENT_TOOL_TYPE = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|computer.*|(bash|text_editor|memory)_\d+"
)
"""The application executes these. Any other type is assumed to be executed by the provider."""
_HOSTED_TOOL_OPTIONS = ("web_search_options", "mcp_servers")


def install_patches(httpx: Any, playback: CasePlayback) -> None:
    send, asend = httpx.Client._send_single_request, httpx.AsyncClient._send_single_request

    @wraps(send)
    def send_checked(client: Any, request: Any) -> Any:
        if response := _build_recorded_response(httpx, playback, request):
            return response
        with bind_context_variable(is_exempt_variable, _check_request(httpx, playback, client, request)):
            return send(client, request)

    @wraps(asend)
    async def asend_checked(client: Any, request: Any) -> Any:
        if response := _build_recorded_response(httpx, playback, request):
            return response
        with bind_context_variable(is_exempt_variable, _check_request(httpx, playback, client, request)):
            return await asend(client, request)

    httpx.Client._send_single_request, httpx.AsyncClient._send_single_request = send_checked, asend_checked


def _build_recorded_response(httpx: Any, playback: CasePlayback, request: Any) -> Any:
    """Return None if `request` is not a model call, or if model calls are live."""
    if (call := client_call_variable.get()) is None:
        return None
    body = parse_object(getattr(request, "_content", None))
    for name in _list_hosted_tools(body):
        playback.terminate_case("stopped", f"the request has {name}, which the provider would run", call.step)
    if not playback.has_recorded_model:
        return None
    if (api_name := call.api.STEP_NAME) not in API_BY_STEP_NAME:
        playback.terminate_case("diverged", f"the result of {api_name} is never recorded", call.step)
    content_type, content = encode_response(api_name, body, playback.claim_answer(body, call.step))
    headers = {"Content-Type": content_type}
    return httpx.Response(200, headers=headers, stream=httpx.ByteStream(content), request=request)


def _check_request(httpx: Any, playback: CasePlayback, client: Any, request: Any) -> bool:
    """Return whether `request` was allowed. That of another transport is checked when it connects.

    The guard alone would miss a request on a connection that a model call has left open.
    """
    url = request.url
    is_read_only = request.method == "GET" or url.path.endswith(_READ_ONLY_PATHS)
    is_model_query = is_read_only and _MODEL_CLIENT_AGENT.match(request.headers.get("User-Agent", ""))
    if not playback.has_recorded_model and (client_call_variable.get() or is_model_query):
        return True
    if not isinstance(client._transport_for_url(url), (httpx.HTTPTransport, httpx.AsyncHTTPTransport)):
        return False
    playback.guard.check_address(url.host, get_url_port(url.scheme, url.port))
    return True


def _list_hosted_tools(request: JsonObject) -> Iterator[str]:
    yield from (name for name in _HOSTED_TOOL_OPTIONS if request.get(name) not in (None, []))
    for tool in list_objects(request.get("tools")):
        tool_type = str(tool.get("type") or "function")
        is_local_shell = tool_type == "shell" and (tool.get("environment") or {}).get("type") in (
            None,
            "local",
        )
        if not (is_local_shell or _CLIENT_TOOL_TYPE.fullmatch(tool_type)):
            yield f"the tool {tool_type}"
