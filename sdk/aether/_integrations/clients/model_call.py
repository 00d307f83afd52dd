"""One call of a model client: its step, the tool steps that it completes, and the check of its tool calls."""

import asyncio
from collections.abc import Callable, Mapping
from itertools import count, zip_longest
from time import perf_counter, time
from typing import Any, Self

from aether._guardrails.check_flow import CheckFlow
from aether._guardrails.check_request import should_fail_closed
from aether._guardrails.requested_calls import (
    PassedCheck,
    RequestedCall,
    get_requested_calls,
    standalone_run_variable,
)
from aether._integrations.clients import background_responses, tool_steps
from aether._integrations.clients.background_responses import PendingResponse
from aether._integrations.clients.turn_check import TurnCheck
from aether._integrations.instrumented_run import create_instrumented_run
from aether._integrations.layers import get_claimed_step
from aether._integrations.session import suppress_internal_errors
from aether._logging import log_internal_error
from aether._tracing import context
from aether._tracing.delivery import wait_if_serverless
from aether._tracing.run import Run
from aether._tracing.step import Step
from aether.exceptions import WorkflowGuardrailStop
from aether.normalization.model_apis.base import (
    JsonObject,
    ModelApi,
    ModelResponse,
    get_forced_tool_name,
    parse_json,
)

_NO_RESPONSE = ModelResponse({})


class _ModelStep(Step):
    """A run cancels its open steps when it closes. This one first records what its stream has delivered."""

    __slots__ = ("on_cancel",)

    def __init__(self, run: Run, fields: dict[str, Any], on_cancel: Callable[[], None]) -> None:
        self.on_cancel: Callable[[], None] | None = on_cancel
        super().__init__(run, fields)

    def end(self, error: BaseException | str | None = None, **fields: Any) -> None:
        if on_cancel := self.on_cancel:
            self.on_cancel = None
            on_cancel()
        super().end(error, **fields)


class ModelCall:
    """Only `complete` raises, and only WorkflowGuardrailStop."""

    def __init__(self, api: ModelApi, provider: str, model: Any, run: Run, owns_run: bool) -> None:
        self.api, self.run, self._owns_run = api, run, owns_run
        self._provider, self._requested_model = provider, model if isinstance(model, str) else None
        claim = get_claimed_step()
        self._outer_step = claim[0] if claim else None
        self._handles_tools = not (claim and claim[1])
        self._parent_step_id: str | None = (
            self._outer_step.get("parent_step_id")
            if self._outer_step
            else getattr(context.get_current_scope(), "step_id", None)
        )
        self._check = TurnCheck(run, is_standalone=owns_run)
        self._step: Step | None = None
        self._is_started = self._has_tools = False
        self._forced_tool_name: str | None = None
        self._end_counter = count()  # `next` is atomic, so only one thread ends the step.
        self._start_counter = perf_counter()
        self._first_token_ms: float | None = None
        self._retrieved_response: PendingResponse | None = None
        self._amended_step_id: str | None = None
        self.http_response: Any = None
        """The response that the library is parsing."""
        self.build_stream_body: Callable[[], JsonObject] | None = None
        self.has_withheld_calls = False
        """Whether a stream has tool calls that the application has not received."""

    @classmethod
    def create(cls, api: ModelApi, provider: str, request: Any) -> Self | None:
        """Return None if monitoring is disabled or this is a replay."""
        scope = claim[0] if (claim := get_claimed_step()) else context.get_current_scope()
        run: Run | None = scope.run if scope else create_instrumented_run(standalone=True)
        if run is None:
            return None
        if run.worker is None and run.configuration_error is None:
            if scope is None:
                run.close()
            return None
        if scope is None:
            standalone_run_variable.set(run)
        model = request.get("model") if isinstance(request, Mapping) else None
        return cls(api, provider, model, run, owns_run=scope is None)

    @property
    def step(self) -> Step | None:
        return self._step

    def start(self, http_request: Any = None) -> None:
        """Record the tool results in the request, and open the step. A retry changes nothing."""
        if self._is_started:
            return
        self._is_started = True
        request: JsonObject = {}
        with suppress_internal_errors():
            request = parse_object(http_request.content) if http_request is not None else {}
            self._has_tools = bool(request.get("tools") or request.get("functions"))
            self._forced_tool_name = get_forced_tool_name(request)
            if self._handles_tools and get_requested_calls(self.run):
                tool_steps.record_tool_results(self.run, self.api.read_tool_results(request))
        if self._outer_step:
            self._step = self._outer_step
            if self._handles_tools and request:  # A span may have no messages, whereas a framework has.
                self._step.set(input_payload=request)
        elif not self.run.closed:
            prompt = request["prompt"] if isinstance(request.get("prompt"), dict) else {}
            fields = {
                "name": self.api.STEP_NAME,
                "kind": "llm",
                "parent_step_id": self._parent_step_id,
                "model": request.get("model") or self._requested_model,
                "provider": self._provider,
                "prompt_name": prompt.get("id"),
                "prompt_version": prompt.get("version"),
                "input_payload": request or None,
            }
            self._step = _ModelStep(self.run, fields, on_cancel=self.end)
        self._start_counter = perf_counter()

    def start_retrieval(self, response: PendingResponse) -> None:
        """Continue the step that created `response` if that is in this run, and otherwise open one."""
        self._retrieved_response, self._has_tools = response, True
        if response.run_id == self.run.run_id and response.step_id in self.run.step_entries:
            self._is_started, self._amended_step_id = True, response.step_id
        self.start()

    def record_first_token(self) -> None:
        self._first_token_ms = round((perf_counter() - self._start_counter) * 1000, 3)

    def is_mode_stale(self) -> bool:
        return self._handles_tools and self._check.is_mode_stale()

    def refresh_mode(self) -> None:
        with suppress_internal_errors():
            self._check.refresh_mode()

    def may_block_tools(self) -> bool:
        modes = self._check.list_modes() if self._handles_tools else []
        return (
            "block" in modes or None in modes or (self._handles_tools and should_fail_closed(default=False))
        )

    def complete(self, read_body: Callable[[], JsonObject | bytes | None]) -> CheckFlow[None]:
        """End the step with the response, and check its tool calls."""
        self.start()
        try:
            response = self.api.read_response(parse_object(read_body()))
            if not next(self._end_counter):
                self._end_step(response, response.error, has_calls=True)
            if response.tool_calls and self._handles_tools:
                checks = yield from self._check.check_calls(response.tool_calls, self._is_forced(response))
                if self._check.has_failed and self._step:
                    tool_steps.amend_step(self.run, self._step.step_id, unchecked=True)
                self._add_requested_calls(response, checks)
        except WorkflowGuardrailStop:
            raise
        except Exception as error:
            log_internal_error(error)
            if self._handles_tools and self._has_tools and "block" in self._check.list_modes():
                message = f"the model's tool calls could not be checked: {error!r}"
                raise WorkflowGuardrailStop(message) from error
            self.end()
        else:
            # A refused response stays pending, so that retrieving it again is checked too.
            if self._retrieved_response and not response.pending_id:
                background_responses.remove_pending_response(self._retrieved_response)
            self._close_run(response.error, output_payload=response.step_fields.get("output_payload"))

    def end(self, error: BaseException | None = None) -> None:
        """End a call that failed, was refused or was abandoned, with as much of its response as arrived."""
        if isinstance(error, GeneratorExit):
            error = None
        fields: dict[str, Any] = {}
        if not next(self._end_counter):
            self.start()
            response = self._read_partial_response()
            failure = error or response.error
            if not response.step_fields.get("finish_reason"):
                fields = {} if failure else {"status": "cancelled"}
                if response.step_fields.get("input_tokens") is not None:
                    response.step_fields["measure_status"] = {"tokens": "estimated", "cost": "estimated"}
            has_calls = not failure and not fields and not self.has_withheld_calls
            with suppress_internal_errors():
                self._end_step(response, failure, has_calls, **fields)
                if has_calls and self._handles_tools and response.tool_calls:
                    self._add_requested_calls(response, [])
            self._close_run(failure, **fields)
        elif error is not None:
            self._close_run(error)

    def wait_for_delivery(self) -> None:
        if self._owns_run and self.run.worker:
            wait_if_serverless(self.run.worker)

    async def await_delivery(self, error: BaseException | None = None) -> None:
        is_serverless = self.run.worker is not None and self.run.worker.settings.serverless
        if self._owns_run and is_serverless and isinstance(error, Exception | None):
            await asyncio.to_thread(self.wait_for_delivery)

    def _is_forced(self, response: ModelResponse) -> bool:
        """Some compatible servers ignore `tool_choice`. A call of another tool is not structured output."""
        return all(call.name == self._forced_tool_name for call in response.tool_calls)

    def _read_partial_response(self) -> ModelResponse:
        http_response, self.http_response = self.http_response, None
        with suppress_internal_errors():
            if self.build_stream_body:
                return self.api.read_response(self.build_stream_body())
            if content := getattr(http_response, "_content", None):  # Absent if the body was not read.
                return self.api.read_response(parse_object(content))
        return _NO_RESPONSE

    def _end_step(
        self, response: ModelResponse, error: BaseException | str | None, has_calls: bool, **outcome: Any
    ) -> None:
        step = self._step
        if response.pending_id and self._handles_tools:
            pending = PendingResponse(response.pending_id, self.run.run_id, step.step_id if step else None)
            background_responses.add_pending_response(pending)
        if step is None and self._amended_step_id is None:
            return
        fields = {name: value for name, value in response.step_fields.items() if value not in (None, "")}
        if self._first_token_ms is not None:
            fields["time_to_first_token_ms"] = self._first_token_ms
        if self._handles_tools and has_calls and response.tool_calls and not self._is_forced(response):
            fields["function_calls"] = [
                {"function_name": call.name, "arguments": call.arguments} for call in response.tool_calls
            ]
        if step is None:
            fields.pop("time_to_first_token_ms", None)
            fields |= {"status": "failed" if error else "success", "error": error, "finished_at": time()}
            tool_steps.amend_step(self.run, self._amended_step_id, **fields | outcome)
        elif isinstance(step, _ModelStep):
            step.on_cancel = None
            step.end(error, **fields, **outcome)
        else:
            if not self._handles_tools:
                fields.pop("output_payload", None)
            step.set(provider=self._provider, **fields)
        for call, result in response.hosted_calls if self._handles_tools and not self.run.closed else ():
            tool_steps.log_tool_step(self.run, call, result, parent_step_id=self._parent_step_id)

    def _add_requested_calls(self, response: ModelResponse, checks: list[PassedCheck]) -> None:
        is_unchecked = self._check.has_failed or (not checks and set(self._check.list_modes()) != {"none"})
        requested_calls = [
            RequestedCall(call, self._parent_step_id, self.run.step_count, time(), check, is_unchecked)
            for call, check in zip_longest([*response.tool_calls, *response.alternative_calls], checks)
        ]
        tool_steps.add_requested_calls(self.run, requested_calls)

    def _close_run(self, error: BaseException | str | None, **fields: Any) -> None:
        if self._owns_run:
            self.run.close(error, wait=False, **fields)  # type: ignore[arg-type]


def parse_object(body: JsonObject | bytes | None) -> JsonObject:
    """A body that is not a JSON object, such as a proxy's HTML page, has nothing to record."""
    try:
        parsed = parse_json(body) if isinstance(body, bytes) else body
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
