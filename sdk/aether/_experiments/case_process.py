"""Executes one case in its own process, which sends the outcome and exits."""

import asyncio
import copy
import inspect
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from aether._experiments.case_recorder import CaseRecorder, merge_runs
from aether._experiments.outcome import CaseOutcome, CaseStatus, ReplayCase
from aether._experiments.preloading import list_new_libraries
from aether._experiments.turns import TurnPlayer
from aether._replay.case_playback import CasePlayback
from aether._replay.child_process import exit_process
from aether._replay.handler import resolve_result
from aether._runtime import runtime
from aether._serialization.redaction import MAX_RUN_BYTES
from aether._serialization.serializer import describe_error, snapshot_value
from aether._tracing.api import create_run, open_run
from aether._tracing.context import scope_variable
from aether._tracing.run import list_open_runs
from aether._tracing.step import Step

_WORKFLOW_ID = "replay"
_FINAL_STEP_FIELD = "replay_status"
"""Marks the step at which the case diverged or was stopped."""


class CaseExecution:
    def __init__(self, index: int, case: ReplayCase, connection: Connection) -> None:
        self._index, self._case, self._connection = index, case, connection
        self._recorder: CaseRecorder = runtime.replay.worker
        self._started_at = time.time()
        self._exit_lock = threading.RLock()
        self._inherited_modules = set(sys.modules)

    def execute_task(self, load_task: Callable[[], Callable[[Any], Any]], timeout_seconds: float) -> NoReturn:
        playback: CasePlayback = runtime.replay.active_playback
        playback.terminate_case = self._terminate_at_step
        timeout_reason = describe_timeout(timeout_seconds)
        threading.Timer(timeout_seconds, self._send_and_exit, ("timed_out", timeout_reason)).start()
        try:
            self._recorder.runs.clear()
            playback.load_recording(self._case.recording)
            output = self._play_turns(load_task())
        except BaseException as error:
            self._send_and_exit("failed", describe_error(error), error=error)
        self._send_and_exit("completed", None, output)

    def _play_turns(self, task: Callable[[Any], Any]) -> Any:
        player = sys.stdin = TurnPlayer(self._case)
        runner, output = asyncio.Runner(), None  # Turns share a loop, as an async client's connections must.
        self._started_at = time.time()
        for turn_input in player.iterate_inputs(self._recorder.runs):
            scope_variable.set(None)
            run = open_run(_WORKFLOW_ID, None, {})  # In production, the task's caller may open the run.
            try:
                output = _call_task(task, copy.deepcopy(turn_input), runner)
            except EOFError:
                if not player.has_been_read:
                    raise
            run.close()
        return output

    def _terminate_at_step(self, status: CaseStatus, reason: str, step: Step | None) -> NoReturn:
        with self._exit_lock:
            if step is None or step.closed:
                step = create_run(_WORKFLOW_ID).open_step(status, "system")
            step.set(**{_FINAL_STEP_FIELD: status})
            self._send_and_exit(status, reason)

    def _send_and_exit(
        self, status: CaseStatus, reason: str | None, output: Any = None, error: BaseException | None = None
    ) -> NoReturn:
        with self._exit_lock:  # It is never released, so only the first thread reports.
            try:
                for run in [*runtime.abandoned_runs, *list_open_runs()]:
                    run.close(error)
                outcome = build_outcome(self._index, self._case, status, reason, output, self._started_at)
                self._connection.send((encode_outcome(outcome), list_new_libraries(self._inherited_modules)))
            finally:
                exit_process()


def describe_timeout(timeout_seconds: float) -> str:
    return f"the case exceeded its timeout of {timeout_seconds:g} seconds"


def build_outcome(
    index: int, case: ReplayCase, status: CaseStatus, reason: str | None, output: Any, started_at: float
) -> CaseOutcome:
    """Return the outcome with the runs that this process has recorded."""
    recorder: CaseRecorder = runtime.replay.worker
    reason = reason and " ".join(reason.split())
    content = {"input_payload": case.input, "output_payload": output, "error": reason}
    run = merge_runs(recorder.runs, started_at)
    run["status"] = "success" if status == "completed" else "failed"
    run |= {name: recorder.redact_content(value) for name, value in content.items() if value is not None}
    outcome = CaseOutcome(index, case.case_id, status, output, reason and str(run["error"]), None, None, run)
    for number, step in enumerate(run["steps"], 1):
        if _FINAL_STEP_FIELD in step:
            step |= {"status": "failed", "error": run["error"]}
            return outcome._replace(step_id=step["step_id"], step_number=number)
    return outcome


def encode_outcome(outcome: CaseOutcome) -> bytes:
    """The output is sent both pickled and as JSON, because the host may be unable to unpickle it."""
    pickled_output = None
    with suppress(Exception):
        pickled_output = pickle.dumps(outcome.output)
    return pickle.dumps(
        (outcome._replace(output=snapshot_value(outcome.output, MAX_RUN_BYTES)), pickled_output)
    )


def _call_task(task: Callable[[Any], Any], turn_input: Any, runner: asyncio.Runner) -> Any:
    """The text that a streaming task yields is concatenated."""
    result = task(turn_input)
    is_stream = inspect.isgenerator(result) or inspect.isasyncgen(result)
    output = resolve_result(result, runner)
    return "".join(output) if is_stream and all(isinstance(item, str) for item in output) else output
