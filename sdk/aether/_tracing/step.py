"""A step that has started and not yet ended. No method raises."""

from typing import Any, Protocol, Self

from aether._logging import log_internal_error
from aether._tracing import context
from aether._tracing.scope import Scope
from aether.normalization.tool_results import get_returned_error


class StepRecorder(Protocol):
    """The methods of `Run` that a step calls."""

    def reserve_step(self, fields: dict[str, Any]) -> str | None: ...

    def store_step(self, step_id: str, step: bytes | Step) -> None: ...

    def encode_fields(self, fields: dict[str, Any]) -> bytes: ...


class Step(Scope):
    """An open step. In a `with` block it is the current step, and it ends with the block."""

    __slots__ = ("_returned_error", "is_tool", "run", "step_id")
    run: Any

    def __init__(self, run: StepRecorder | None, fields: dict[str, Any]) -> None:
        """Takes ownership of `fields`. If `run` is None, the step starts closed and records nothing."""
        self.closed, self.outer_scope, self.json = run is None, None, b"{}"
        self.step_id: str | None = None
        self.message_table = None
        self.is_tool = fields.get("kind") == "tool"
        self._returned_error: str | None = None
        if run is not None:
            self.run = run
            step_id = self.step_id = run.reserve_step(fields)
            self._record_start(fields)
            if "output_payload" in fields:
                self.observe_result(fields["output_payload"])
            if step_id:
                run.store_step(step_id, self)

    def set(self, /, **fields: Any) -> None:
        if not self.closed:
            if "output_payload" in fields:
                self.observe_result(fields["output_payload"])
            self._update_fields(fields)

    def observe_result(self, result: object) -> None:
        """A tool step whose result is flagged as an error ends as `failed`, unless its status is set."""
        if self.is_tool and self._returned_error is None:
            self._returned_error = get_returned_error(result)

    def end(self, error: BaseException | str | None = None, **fields: Any) -> None:
        """Finish the step, with the status that `error` implies unless `fields` has a `status`."""
        if self.closed:
            return
        self.closed = True
        if self.step_id:
            try:
                if "output_payload" in fields:
                    self.observe_result(fields["output_payload"])
                if self._returned_error and not error and self.get("status") is None:
                    error = self._returned_error
                self._record_end(error, fields)
                self.run.store_step(self.step_id, self.json)
            except Exception as internal_error:
                log_internal_error(internal_error)

    def __enter__(self) -> Self:
        if not self.closed:
            self.outer_scope = self.outer_scope or context.get_current_scope()
            context.scope_variable.set(self)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        context.exit_scope(self)
        self.end(error)


def get_current_step() -> Step | None:
    scope = context.get_current_scope()
    return scope if isinstance(scope, Step) else None
