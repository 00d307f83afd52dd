"""One graph invocation: opens its run, links it to the paused run that it resumes, and closes it."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace
from typing import Any, Self

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, StateSnapshot

from aether._integrations.langchain.monitored_graph import current_callbacks
from aether._integrations.session import IntegrationSession, bind_context_variable
from aether._tracing import context
from aether.langgraph._callbacks import (
    APPROVALS_KEY,
    RUN_ID_KEY,
    AetherAsyncCallbacks,
    AetherCallbacks,
    current_async_callbacks,
)
from aether.langgraph._graph_structure import GraphStructure
from aether.langgraph._payloads import to_payload

type SessionFactory = Callable[..., IntegrationSession]
"""Takes the run fields that the invocation implies."""
_END_OF_STREAM = object()


def _is_resuming(graph: Any, input: Any, config: RunnableConfig | None) -> bool:
    has_thread = "thread_id" in (config or {}).get("configurable", {})
    has_checkpointer = getattr(graph, "checkpointer", None) not in (None, True, False)
    return has_thread and has_checkpointer and (input is None or isinstance(input, Command))


class Invocation:
    @classmethod
    def from_graph(
        cls, graph: Any, input: Any, config: RunnableConfig | None, open_session: SessionFactory
    ) -> Self:
        state = graph.get_state(config) if _is_resuming(graph, input, config) else None
        return cls(graph, input, config or {}, open_session, state)

    @classmethod
    async def afrom_graph(
        cls, graph: Any, input: Any, config: RunnableConfig | None, open_session: SessionFactory
    ) -> Self:
        state = await graph.aget_state(config) if _is_resuming(graph, input, config) else None
        invocation = cls(graph, input, config or {}, open_session, state)
        invocation._async_callbacks = AetherAsyncCallbacks(invocation._callbacks)
        return invocation

    def __init__(
        self,
        graph: Any,
        input: Any,
        config: RunnableConfig,
        open_session: SessionFactory,
        state: StateSnapshot | None,
    ) -> None:
        thread_id = config.get("configurable", {}).get("thread_id")
        self._session = open_session(
            agent_name=getattr(graph, "name", None),
            session_id=None if thread_id is None else str(thread_id),
            resumes_run_id=_get_paused_run_id(state) if state else None,
            input_payload=to_payload(input),
        )
        self._callbacks = AetherCallbacks(
            self._session, GraphStructure.from_graph(graph), is_resuming=state is not None
        )
        self._async_callbacks: AetherAsyncCallbacks | None = None
        self.input = _drop_approval_resume_values(input, state) if state else input
        self._config = config

    @property
    def config(self) -> RunnableConfig:
        handlers = [handler for handler in (self._async_callbacks, self._callbacks) if handler]
        callbacks = self._config.get("callbacks")
        if isinstance(callbacks, BaseCallbackManager):
            callbacks = callbacks.copy()
            for handler in handlers:
                callbacks.add_handler(handler)
        else:
            callbacks = [*(callbacks or ()), *handlers]
        # LangGraph copies metadata into each checkpoint, where a resuming invocation reads it.
        metadata = {**(self._config.get("metadata") or {}), RUN_ID_KEY: self._session.run.run_id}
        return {**self._config, "callbacks": callbacks, "metadata": metadata}

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        with (
            bind_context_variable(context.scope_variable, self._session.scope),
            bind_context_variable(current_callbacks, self._callbacks),
            bind_context_variable(current_async_callbacks, self._async_callbacks),
        ):
            yield

    def iterate(self, stream: Callable[..., Any], options: dict[str, Any]) -> Generator[Any]:
        """The run is current only while the graph executes, not in the caller's loop."""
        with self, closing(stream(self.input, self.config, **options)) as chunks:
            while True:
                with self.activate_context():
                    chunk = next(chunks, _END_OF_STREAM)
                if chunk is _END_OF_STREAM:
                    return
                yield chunk

    async def aiterate(self, astream: Callable[..., Any], options: dict[str, Any]) -> AsyncGenerator[Any]:
        async with self, aclosing(astream(self.input, self.config, **options)) as chunks:
            while True:
                with self.activate_context():
                    chunk = await anext(chunks, _END_OF_STREAM)
                if chunk is _END_OF_STREAM:
                    return
                yield chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        self._session.end_session(error, self._callbacks.output)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        await self._session.aend_session(error, self._callbacks.output)


def _get_approval_interrupts(state: StateSnapshot) -> dict[str, Any]:
    return {
        interrupt.id: interrupt.value
        for interrupt in state.interrupts
        if isinstance(interrupt.value, dict) and APPROVALS_KEY in interrupt.value
    }


def _get_paused_run_id(state: StateSnapshot) -> Any:
    """Prefer an approval interrupt's run id: a run that immediately pauses again writes no checkpoint."""
    return next(iter(_get_approval_interrupts(state).values()), state.metadata or {}).get(RUN_ID_KEY)


def _drop_approval_resume_values(input: Any, state: StateSnapshot) -> Any:
    """Remove resume values for approval interrupts, or a tool's own `interrupt()` would receive them.

    Only an operator can resolve an approval, so these values have no effect on it.
    """
    approval_interrupts = _get_approval_interrupts(state)
    if not approval_interrupts or input is None:
        return input
    interrupt_ids = {interrupt.id for interrupt in state.interrupts}
    if isinstance(input.resume, dict) and input.resume.keys() <= interrupt_ids:
        input = replace(
            input,
            resume={key: value for key, value in input.resume.items() if key not in approval_interrupts}
            or None,
        )
    elif interrupt_ids == approval_interrupts.keys():
        input = replace(input, resume=None)
    return None if input == Command() else input
