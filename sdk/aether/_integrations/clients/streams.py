"""Passes the body of a streamed HTTP response through a `StreamGate`.

A library's stream classes, its stream helpers and its raw responses all read `iter_bytes` of the response.
Overriding that on the one response object therefore leaves the application with the library's own objects.
"""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any

from aether._guardrails.check_flow import arun_check_flow, run_check_flow
from aether._integrations.clients.model_call import ModelCall
from aether._integrations.clients.stream_frames import select_frame_format
from aether._integrations.clients.stream_gate import StreamGate
from aether._logging import log_internal_error

_OVERRIDDEN_METHODS = ("iter_bytes", "aiter_bytes", "close", "aclose")


def observe_stream(call: ModelCall, response: Any, should_hide_usage: bool) -> None:
    """End `call` when `response` has been read, closed or garbage collected."""
    try:
        frame_format = select_frame_format(response.headers.get("content-type", ""))
        observer = _ResponseObserver(response, StreamGate(call, frame_format, should_hide_usage))
        weakref.finalize(response, call.end).atexit = False
        vars(response).update({name: getattr(observer, name) for name in _OVERRIDDEN_METHODS})
    except Exception as error:
        call.end()
        log_internal_error(error)


class _ResponseObserver:
    def __init__(self, response: Any, gate: StreamGate) -> None:
        # A reference cycle would keep the connection of an abandoned stream open.
        self._get_response: Any = weakref.ref(response)
        self._response_class, self._gate = type(response), gate
        self._is_reading = False
        """The response closes itself at the end of its body, which is not an abandonment."""

    def iter_bytes(self, chunk_size: int | None = None) -> Iterator[bytes]:
        return self._iterate_chunks(self._get_response(), chunk_size)

    def aiter_bytes(self, chunk_size: int | None = None) -> AsyncGenerator[bytes]:
        return self._aiterate_chunks(self._get_response(), chunk_size)

    def close(self) -> None:
        if not self._is_reading:
            self._gate.call.end()
        if (response := self._get_response()) is not None:
            self._response_class.close(response)

    async def aclose(self) -> None:
        if not self._is_reading:
            self._gate.call.end()
        if (response := self._get_response()) is not None:
            await self._response_class.aclose(response)

    def _iterate_chunks(self, response: Any, chunk_size: int | None) -> Generator[bytes]:
        gate, call = self._gate, self._gate.call
        chunk: bytes | None = b""
        with closing(self._response_class.iter_bytes(response)) as chunks:
            try:
                while chunk is not None:
                    self._is_reading = True
                    chunk = next(chunks, None)
                    self._is_reading = False
                    if chunk and not chunk_size and (output := gate.pass_delta_chunk(chunk)) is not None:
                        if output:
                            yield output
                        continue
                    gate.add_chunk(chunk)
                    yield from _split_output(gate.take_output(), chunk_size)
                    if gate.needs_mode:
                        if call.is_mode_stale():
                            call.refresh_mode()
                        gate.apply_mode()
                    if gate.needs_completion:
                        run_check_flow(gate.complete())
                        call.wait_for_delivery()
                    yield from _split_output(gate.take_output(), chunk_size)
            except BaseException as error:
                call.end(error)
                if isinstance(error, Exception):
                    call.wait_for_delivery()
                raise
            finally:
                _restore_methods(response)

    async def _aiterate_chunks(self, response: Any, chunk_size: int | None) -> AsyncGenerator[bytes]:
        gate, call = self._gate, self._gate.call
        chunk: bytes | None = b""
        async with aclosing(self._response_class.aiter_bytes(response)) as chunks:
            try:
                while chunk is not None:
                    self._is_reading = True
                    chunk = await anext(chunks, None)
                    self._is_reading = False
                    if chunk and not chunk_size and (output := gate.pass_delta_chunk(chunk)) is not None:
                        if output:
                            yield output
                        continue
                    gate.add_chunk(chunk)
                    for output in _split_output(gate.take_output(), chunk_size):
                        yield output
                    if gate.needs_mode:
                        if call.is_mode_stale():
                            await asyncio.to_thread(call.refresh_mode)
                        gate.apply_mode()
                    if gate.needs_completion:
                        await arun_check_flow(gate.complete())
                        await call.await_delivery()
                    for output in _split_output(gate.take_output(), chunk_size):
                        yield output
            except BaseException as error:
                call.end(error)
                await call.await_delivery(error)
                raise
            finally:
                _restore_methods(response)


def _restore_methods(response: Any) -> None:
    for name in _OVERRIDDEN_METHODS:
        vars(response).pop(name, None)


def _split_output(output: bytes, chunk_size: int | None) -> list[bytes]:
    if not chunk_size:
        return [output] if output else []
    return [output[start : start + chunk_size] for start in range(0, len(output), chunk_size)]
