"""OpenAI's Responses tool runners, which replace every exception with a `ToolRunnerError`.

A guardrail stop is raised in its place, so that the application can tell a refusal from a failure.
"""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, contextmanager
from functools import wraps
from typing import Any

from openai.lib import responses_tool_runner

from aether._integrations.patching import WrapperFactory, install_patch, is_patch_active, uninstall_patch
from aether.exceptions import WorkflowGuardrailStop


def install() -> None:
    install_patch(responses_tool_runner.ResponsesToolRunner, "iterate", _wrap_iterate)
    install_patch(responses_tool_runner.AsyncResponsesToolRunner, "iterate", _wrap_async_iterate)


def uninstall() -> None:
    uninstall_patch(_wrap_iterate)
    uninstall_patch(_wrap_async_iterate)


@contextmanager
def _unwrap_guardrail_stop(factory: WrapperFactory) -> Iterator[None]:
    try:
        yield
    except responses_tool_runner.ToolRunnerError as error:
        cause: BaseException | None = error
        while isinstance(cause, responses_tool_runner.ToolRunnerError):
            cause = cause.__context__
        if isinstance(cause, WorkflowGuardrailStop) and is_patch_active(factory):
            raise cause from None
        raise


def _wrap_iterate(iterate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(iterate)
    def iterate_turns(*args: Any, **kwargs: Any) -> Generator[Any]:
        with _unwrap_guardrail_stop(_wrap_iterate):
            yield from iterate(*args, **kwargs)

    return iterate_turns


def _wrap_async_iterate(iterate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(iterate)
    async def iterate_turns(*args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        with _unwrap_guardrail_stop(_wrap_async_iterate):
            async with aclosing(iterate(*args, **kwargs)) as turns:
                async for turn in turns:
                    yield turn

    return iterate_turns
