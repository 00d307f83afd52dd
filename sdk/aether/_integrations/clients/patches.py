"""Patches the base client that the `openai` and `anthropic` libraries have in common.

Every method of theirs, including `parse`, `stream` and the beta and raw variants, goes through `request`,
whose retries are therefore one step. The bodies are read as HTTP sent them, so no argument is consumed and
no result is replaced.
"""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib import import_module
from typing import Any

from aether._guardrails.check_flow import arun_check_flow, run_check_flow
from aether._integrations.clients.background_responses import find_pending_response
from aether._integrations.clients.model_call import ModelCall, parse_object
from aether._integrations.clients.stream_usage import UsageOption
from aether._integrations.clients.streams import observe_stream
from aether._integrations.layers import client_call_variable
from aether._integrations.patching import WrapperFactory, install_patch, is_patch_active, uninstall_patch
from aether._logging import log_internal_error
from aether.normalization.model_apis.base import ModelApi
from aether.normalization.providers import identify_provider


class ClientPatches:
    def __init__(self, library_name: str, api_by_path: Mapping[str, ModelApi]) -> None:
        self._library_name, self._api_by_path = library_name, api_by_path
        # Each `partial` is a distinct factory, and so identifies one patch.
        self._factories: dict[tuple[str, str], WrapperFactory] = {
            ("BaseClient", "_build_request"): partial(_wrap_build_request),
            ("SyncAPIClient", "_process_response"): partial(_wrap_process_response),
            ("AsyncAPIClient", "_process_response"): partial(_wrap_process_response),
            ("SyncAPIClient", "request"): self._wrap_request,
            ("AsyncAPIClient", "request"): self._wrap_async_request,
        }

    def install(self) -> None:
        module = import_module(f"{self._library_name}._base_client")
        for (class_name, method_name), factory in self._factories.items():
            install_patch(getattr(module, class_name), method_name, factory)

    def uninstall(self) -> None:
        for factory in self._factories.values():
            uninstall_patch(factory)

    def _create_call(self, client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
        """Return None for a request that is not a model call, or that is not to be recorded."""
        try:
            options = _get_options(args, kwargs)
            api = self._api_by_path.get(str(getattr(options, "url", "")).partition("?")[0])
            if api is None or options is None or options.method.lower() != "post":
                return None
            return ModelCall.create(api, self._identify_provider(client), options.json_data)
        except Exception as error:
            log_internal_error(error)
            return None

    def _create_retrieval_call(
        self, client: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> ModelCall | None:
        """Return a call if `result` delivers the output of a background response. Polls return None."""
        try:
            if (pending := find_pending_response(_get_options(args, kwargs))) is None:
                return None
            api, response = self._api_by_path["/responses"], getattr(result, "http_response", None)
            if not kwargs.get("stream") and (response is None or response.is_closed):
                polled = api.read_response(parse_object(_read_body(client, result, response)))
                if polled.pending_id and not polled.tool_calls:
                    return None
            if call := ModelCall.create(api, self._identify_provider(client), None):
                call.start_retrieval(pending)
            return call
        except Exception as error:
            log_internal_error(error)
            return None

    def _identify_provider(self, client: Any) -> str:
        return identify_provider(client.base_url.host, client.base_url.port) or self._library_name

    def _wrap_request(self, send: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(send)
        def request(client: Any, *args: Any, **kwargs: Any) -> Any:
            is_active = is_patch_active(self._wrap_request)
            call = self._create_call(client, args, kwargs) if is_active else None
            token = client_call_variable.set(call)
            try:
                if call is None:
                    result, should_hide_usage = send(client, *args, **kwargs), False
                    if not (
                        is_active and (call := self._create_retrieval_call(client, args, kwargs, result))
                    ):
                        return result
                else:
                    usage_option = UsageOption(call, client, args, kwargs)
                    try:
                        result = send(client, *usage_option.args, **kwargs)
                    except Exception as error:
                        if not usage_option.withdraw_if_rejected(error):
                            raise
                        result = send(client, *args, **kwargs)
                    usage_option.record_success()
                    should_hide_usage = usage_option.is_added
                response = _find_http_response(call, result, kwargs)
                if kwargs.get("stream"):
                    observe_stream(call, response, should_hide_usage)
                    return result
                if response is not None and not response.is_closed:  # `with_streaming_response`
                    response.read()
                run_check_flow(call.complete(partial(_read_body, client, result, response)))
            except BaseException as error:
                if call is not None:
                    call.end(error)
                    call.wait_for_delivery()
                raise
            finally:
                client_call_variable.reset(token)
            call.wait_for_delivery()
            return result

        return request

    def _wrap_async_request(self, send: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(send)
        async def request(client: Any, *args: Any, **kwargs: Any) -> Any:
            is_active = is_patch_active(self._wrap_async_request)
            call = self._create_call(client, args, kwargs) if is_active else None
            outer_call = client_call_variable.get()
            client_call_variable.set(call)
            try:
                if call is None:
                    result, should_hide_usage = await send(client, *args, **kwargs), False
                    if not (
                        is_active and (call := self._create_retrieval_call(client, args, kwargs, result))
                    ):
                        return result
                else:
                    usage_option = UsageOption(call, client, args, kwargs)
                    try:
                        result = await send(client, *usage_option.args, **kwargs)
                    except Exception as error:
                        if not usage_option.withdraw_if_rejected(error):
                            raise
                        result = await send(client, *args, **kwargs)
                    usage_option.record_success()
                    should_hide_usage = usage_option.is_added
                response = _find_http_response(call, result, kwargs)
                if kwargs.get("stream"):
                    observe_stream(call, response, should_hide_usage)
                    return result
                if response is not None and not response.is_closed:
                    await response.aread()
                await arun_check_flow(call.complete(partial(_read_body, client, result, response)))
            except BaseException as error:
                if call is not None:
                    call.end(error)
                    await call.await_delivery(error)
                raise
            finally:
                # Not `reset`, which fails if the garbage collector closes this coroutine in another context.
                client_call_variable.set(outer_call)
            await call.await_delivery()
            return result

        return request


def _get_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("options")


def _wrap_build_request(build_request: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(build_request)
    def build_and_record_request(*args: Any, **kwargs: Any) -> Any:
        request = build_request(*args, **kwargs)
        if call := client_call_variable.get():
            call.start(request)
        return request

    return build_and_record_request


def _wrap_process_response(process_response: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the HTTP response, since `parse` can raise an error for a response that was paid for."""

    @wraps(process_response)
    def keep_and_process_response(*args: Any, **kwargs: Any) -> Any:
        if call := client_call_variable.get():
            call.http_response = kwargs.get("response")
        return process_response(*args, **kwargs)

    return keep_and_process_response


def _find_http_response(call: ModelCall, result: Any, kwargs: dict[str, Any]) -> Any:
    """Prefer the result's own response, since the client's middleware can replace the one it received."""
    attributes = getattr(result, "__dict__", {})
    response = attributes.get("http_response") or (kwargs.get("stream") and attributes.get("response"))
    received_response, call.http_response = call.http_response, None
    return response or received_response


def _read_body(client: Any, result: Any, response: Any) -> Any:
    if hasattr(result, "model_dump") and (response is None or getattr(client, "_middleware", None)):
        return result.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    return response and response.content
