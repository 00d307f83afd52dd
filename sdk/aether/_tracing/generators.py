"""Records a generator or an async generator as a step, which ends when the generator does."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from aether._serialization.serializer import drop_partial_word, snapshot_value
from aether._tracing import context
from aether._tracing.origin import Runs, create_origin, swap_origin
from aether._tracing.scope import Scope
from aether._tracing.step import Step
from aether.masking import TRUNCATED

MAX_RECORDED_YIELDS = 10_000
_MAX_CHARACTERS_PER_YIELD = 10_000


def iterate_in_step(
    generator: Generator[Any, Any, Any], start_step: Callable[[], Step], creating_runs: Runs
) -> Generator[Any, Any, Any]:
    with _GeneratorRecorder(start_step(), creating_runs) as recorder:
        resume, argument = generator.send, None
        while True:
            try:
                item = recorder.resume_generator(resume, argument)
            except StopIteration as stop:
                recorder.step.observe_result(stop.value)
                return stop.value
            try:
                resume, argument = generator.send, (yield item)
            except GeneratorExit:
                recorder.resume_generator(lambda _: generator.close(), None, record_item=False)
                raise
            except BaseException as error:
                resume, argument = generator.throw, error


async def aiterate_in_step(
    generator: AsyncGenerator[Any, Any], start_step: Callable[[], Step], creating_runs: Runs
) -> AsyncGenerator[Any, Any]:
    with _GeneratorRecorder(start_step(), creating_runs) as recorder:
        next_item = _start_without_loop_hooks(generator)
        while True:
            try:
                item = await recorder.resume_async_generator(next_item)
            except StopAsyncIteration:
                return
            try:
                next_item = generator.asend((yield item))
            except GeneratorExit:
                await recorder.resume_async_generator(generator.aclose(), record_item=False)
                raise
            except BaseException as error:
                next_item = generator.athrow(error)


def _start_without_loop_hooks(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Keep the event loop from tracking `generator`, which it would close concurrently with the wrapper."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _swap_scope(scope: Scope | None) -> Scope | None:
    previous_scope = context.scope_variable.get()
    context.scope_variable.set(scope)
    return previous_scope


class _GeneratorRecorder:
    """Records a generator's items. Its step is current only while the generator runs, in any context."""

    def __init__(self, generator_step: Step, creating_runs: Runs) -> None:
        self.step = generator_step
        self._generator_scope: Scope | None = generator_step if generator_step.outer_scope else None
        self._origin = create_origin(creating_runs)
        self._items: list[Any] = []
        self._item_count = 0

    def __enter__(self) -> _GeneratorRecorder:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        items = self._items
        text = "".join(items) if items and all(isinstance(item, str) for item in items) else None
        if self._item_count > len(items):
            items.append(f"{TRUNCATED} {self._item_count} items in all")
            text = text and f"{drop_partial_word(text)} {items[-1]}"
        self.step.set(output_payload=items if text is None else text)
        self.step.end(error)

    def resume_generator(self, resume: Callable[[Any], Any], argument: Any, record_item: bool = True) -> Any:
        consumer_scope, consumer_origin = _swap_scope(self._generator_scope), swap_origin(self._origin)
        try:
            item = resume(argument)
            if record_item:
                self._record_item(item)
            return item
        finally:
            self._generator_scope = _swap_scope(consumer_scope)
            swap_origin(consumer_origin)

    async def resume_async_generator(self, next_item: Awaitable[Any], record_item: bool = True) -> Any:
        consumer_scope, consumer_origin = _swap_scope(self._generator_scope), swap_origin(self._origin)
        try:
            item = await next_item
            if record_item:
                self._record_item(item)
            return item
        finally:
            self._generator_scope = _swap_scope(consumer_scope)
            swap_origin(consumer_origin)

    def _record_item(self, item: Any) -> None:
        if self.step.step_id:
            self.step.observe_result(item)
            self._item_count += 1
            if self._item_count <= MAX_RECORDED_YIELDS:
                self._items.append(snapshot_value(item, _MAX_CHARACTERS_PER_YIELD))
