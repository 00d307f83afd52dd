"""Records a LangChain chat model that is called outside a monitored graph, and checks its tool calls.

The application executes those calls itself, so the model is treated like a model client. A callback could not
withhold the chunks of a stream, so `BaseChatModel` is patched.
"""

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from contextvars import ContextVar
from functools import wraps
from typing import Any

from langchain_core.language_models.chat_models import BaseChatModel

from aether._guardrails.check_flow import arun_check_flow, run_check_flow
from aether._integrations.langchain.chat_call import ChatCall
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import bind_context_variable

_OUTPUT_FORMAT_OPTION = "ls_structured_output_format"
_output_format_variable: ContextVar[Any] = ContextVar("aether_langchain_output_format", default=None)
"""`generate` removes this option before it calls the model for each of its prompts."""


def install() -> None:
    for name, create_wrapper in _PATCHES.items():
        install_patch(BaseChatModel, name, create_wrapper)


def uninstall() -> None:
    for create_wrapper in _PATCHES.values():
        uninstall_patch(create_wrapper)


def _wrap_generate(generate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(generate)
    def generate_with_format(*args: Any, **options: Any) -> Any:
        with bind_context_variable(_output_format_variable, options.get(_OUTPUT_FORMAT_OPTION)):
            return generate(*args, **options)

    return generate_with_format


def _wrap_agenerate(agenerate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(agenerate)
    async def agenerate_with_format(*args: Any, **options: Any) -> Any:
        with bind_context_variable(_output_format_variable, options.get(_OUTPUT_FORMAT_OPTION)):
            return await agenerate(*args, **options)

    return agenerate_with_format


def _start_call(model: BaseChatModel, messages: Any, options: dict[str, Any]) -> ChatCall | None:
    return ChatCall.start_for_model(
        model, messages, options, options.get("run_manager"), _output_format_variable.get()
    )


def _start_stream(model: BaseChatModel, input: Any, config: Any, options: dict[str, Any]) -> ChatCall | None:
    callback_manager = (config or {}).get("callbacks")
    return ChatCall.start_for_model(
        model, input, options, callback_manager, options.get(_OUTPUT_FORMAT_OPTION)
    )


def _wrap_call(call_model: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call_model)
    def call_with_check(model: BaseChatModel, messages: Any, *args: Any, **options: Any) -> Any:
        if not (call := is_patch_active(_wrap_call) and _start_call(model, messages, options)):
            return call_model(model, messages, *args, **options)
        try:
            with call.claim_client_calls():
                result = call_model(model, messages, *args, **options)
            run_check_flow(call.complete(lambda: {"generations": result.generations}))
        except BaseException as error:
            call.end(error)
            raise
        finally:
            call.wait_for_delivery()
        return result

    return call_with_check


def _wrap_acall(acall_model: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(acall_model)
    async def acall_with_check(model: BaseChatModel, messages: Any, *args: Any, **options: Any) -> Any:
        if not (call := is_patch_active(_wrap_acall) and _start_call(model, messages, options)):
            return await acall_model(model, messages, *args, **options)
        try:
            with call.claim_client_calls():
                result = await acall_model(model, messages, *args, **options)
            await arun_check_flow(call.complete(lambda: {"generations": result.generations}))
        except BaseException as error:
            call.end(error)
            await call.await_delivery(error)
            raise
        await call.await_delivery()
        return result

    return acall_with_check


def _wrap_stream(stream: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stream)
    def stream_with_check(
        model: BaseChatModel, input: Any, config: Any = None, **options: Any
    ) -> Generator[Any]:
        if not (call := is_patch_active(_wrap_stream) and _start_stream(model, input, config, options)):
            yield from stream(model, input, config, **options)
            return
        try:
            with closing(stream(model, input, config, **options)) as chunks:
                while True:
                    with call.claim_client_calls():
                        chunk = next(chunks, None)
                    if chunk is None:
                        break
                    if call.add_chunk(chunk):
                        yield chunk
            run_check_flow(call.complete(call.build_body))
        except BaseException as error:
            call.end(error)
            raise
        finally:
            call.wait_for_delivery()
        yield from call.withheld_chunks

    return stream_with_check


def _wrap_astream(astream: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(astream)
    async def astream_with_check(
        model: BaseChatModel, input: Any, config: Any = None, **options: Any
    ) -> AsyncGenerator[Any]:
        async with aclosing(astream(model, input, config, **options)) as chunks:
            if not (call := is_patch_active(_wrap_astream) and _start_stream(model, input, config, options)):
                async for chunk in chunks:
                    yield chunk
                return
            try:
                while True:
                    with call.claim_client_calls():
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        break
                    if call.add_chunk(chunk):
                        yield chunk
                await arun_check_flow(call.complete(call.build_body))
            except BaseException as error:
                call.end(error)
                await call.await_delivery(error)
                raise
        await call.await_delivery()
        for chunk in call.withheld_chunks:
            yield chunk

    return astream_with_check


_PATCHES = {
    "generate": _wrap_generate,
    "agenerate": _wrap_agenerate,
    "_generate_with_cache": _wrap_call,
    "_agenerate_with_cache": _wrap_acall,
    "stream": _wrap_stream,
    "astream": _wrap_astream,
}
