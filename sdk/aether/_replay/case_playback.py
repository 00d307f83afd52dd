"""Answers a case's tool and model calls from its recording, and ends the case at one that has no answer."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn

from aether._replay.network_guard import NetworkGuard
from aether._replay.playback import deserialize_output
from aether._replay.recorded_answers import RecordedAnswers
from aether._replay.recorded_tools import RecordedTool, RecordedTools
from aether._tracing.step import Step, get_current_step
from aether._tracing.tool_registry import find_binder
from aether.exceptions import NotRecorded

type CaseTerminator = Callable[[Literal["diverged", "stopped"], str, Step | None], NoReturn]
"""Takes the status, the reason and the step. It exits the process, as an agent could catch an error."""


class CasePlayback:
    def __init__(self, guard: NetworkGuard, has_recorded_model: bool, terminate_case: CaseTerminator) -> None:
        self.guard, self.has_recorded_model, self.terminate_case = guard, has_recorded_model, terminate_case
        self.tool_finders: list[Callable[[str], bool]] = [lambda name: find_binder(name) is not None]
        """Each returns whether a contained tool has the given name."""
        self.load_recording(())

    def load_recording(self, runs: Sequence[Mapping[str, Any]]) -> None:
        self._lock = threading.Lock()
        self._tools = RecordedTools(runs)
        self._answers = RecordedAnswers(runs if self.has_recorded_model else ())

    def stop_case(self, reason: str) -> NoReturn:
        self.terminate_case("stopped", reason, None)

    def require_contained(self, tool_names: Iterable[str], is_forced: bool = False) -> None:
        """Stop the case before the application receives a call that it would execute itself.

        A forced call is structured output, unless the recording shows that such a tool is executed.
        """
        for name in tool_names:
            is_output = is_forced and not self._tools.has_tool(name)
            if not is_output and not any(find_tool(name) for find_tool in self.tool_finders):
                self.stop_case(
                    f"the model requested {name}, which Aether cannot contain; declare it with @aether.tool"
                )

    def claim_tool_call(self, name: str, arguments: Any, is_query: bool, step: Step | None) -> RecordedTool:
        try:
            with self._lock:
                return self._tools.claim_call(name, arguments, is_query)
        except NotRecorded as error:
            self.terminate_case("diverged", str(error), step)

    def simulate_call(self, function: Any, name: str, tool_type: str, arguments: Any) -> Any:
        """Return the recorded result of the current step's call, or raise its recorded exception."""
        step = get_current_step()
        call = self.claim_tool_call(name, arguments, tool_type == "query", step)
        if error := call.create_error():
            raise error
        if step and call.has_failed:
            step.set(status="failed", error=call.step.get("error"))
        return deserialize_output(function, call.output)

    def claim_answer(self, request: Any, step: Step | None) -> Mapping[str, Any]:
        try:
            with self._lock:
                return self._answers.claim_answer(request)
        except NotRecorded as error:
            self.terminate_case("diverged", str(error), step)
