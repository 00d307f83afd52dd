"""Monitors every LangGraph graph under `aether.instrument`, as the wrappers in `aether.langgraph` do.

Every way to run a graph passes through `Pregel.stream` or `astream`. This module is installed while LangGraph
is still being imported, so it imports `aether.langgraph` only at the first call.
"""

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, suppress
from functools import partial, wraps
from typing import Any

from langgraph.pregel import Pregel

from aether._integrations.langchain.monitored_graph import find_graph_handler
from aether._integrations.patching import install_patch, is_patch_active, uninstall_patch
from aether._integrations.session import IntegrationSession
from aether._logging import warn_once
from aether._runtime import runtime
from aether._tracing.run import current_run


class _UninstrumentedError(Exception):
    """Another thread called `uninstrument` before the session was opened."""


def install() -> None:
    install_patch(Pregel, "stream", _wrap_stream)
    install_patch(Pregel, "astream", _wrap_astream)


def uninstall() -> None:
    uninstall_patch(_wrap_stream)
    uninstall_patch(_wrap_astream)


def _open_session(**defaults: Any) -> IntegrationSession:
    if session := IntegrationSession.from_instrumentation(**defaults):
        return session
    raise _UninstrumentedError


def _load_invocation_class(config: Any) -> Any:
    """Return None if the call is not to be monitored here, as when a wrapper or a parent graph already is."""
    handler = find_graph_handler((config or {}).get("callbacks"))
    if runtime.instrumented_workflow is None or (handler and current_run() in (None, handler.session.run)):
        return None
    try:
        from aether.langgraph._invocation import Invocation
    except Exception as error:
        warn_once(
            "version of langgraph",
            "this version of langgraph is not supported, so its graphs are neither recorded nor checked (%r)",
            error,
        )
        return None
    return Invocation


def _wrap_stream(stream: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stream)
    def stream_in_run(graph: Any, input: Any, config: Any = None, **options: Any) -> Generator[Any]:
        invocation = None
        if is_patch_active(_wrap_stream) and (invocation_class := _load_invocation_class(config)):
            with suppress(_UninstrumentedError):
                invocation = invocation_class.from_graph(graph, input, config, _open_session)
        original = partial(stream, graph)
        yield from invocation.iterate(original, options) if invocation else original(input, config, **options)

    return stream_in_run


def _wrap_astream(astream: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(astream)
    async def astream_in_run(
        graph: Any, input: Any, config: Any = None, **options: Any
    ) -> AsyncGenerator[Any]:
        invocation = None
        if is_patch_active(_wrap_astream) and (invocation_class := _load_invocation_class(config)):
            with suppress(_UninstrumentedError):
                invocation = await invocation_class.afrom_graph(graph, input, config, _open_session)
        original = partial(astream, graph)
        source = invocation.aiterate(original, options) if invocation else original(input, config, **options)
        async with aclosing(source) as chunks:
            async for chunk in chunks:
                yield chunk

    return astream_in_run
