"""The process that imports the task once, and forks a process from it for each case."""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn

from aether._experiments.case_process import CaseExecution, build_outcome, describe_timeout, encode_outcome
from aether._experiments.case_recorder import CaseRecorder
from aether._experiments.outcome import CaseStatus, ReplayCase
from aether._experiments.preloading import import_libraries
from aether._integrations.instrumentation import instrument
from aether._integrations.session import bind_context_variable
from aether._replay.case_playback import CasePlayback
from aether._replay.child_process import ChildProcess, exit_process
from aether._replay.function_loader import import_function
from aether._replay.handler import EXIT_TIMEOUT_SECONDS
from aether._replay.libraries.installation import install_library_patches
from aether._replay.network_guard import NetworkGuard, is_exempt_variable
from aether._runtime import runtime
from aether.exceptions import ReplayError
from aether.settings import Settings

KILL_DELAY_SECONDS = 1.0
"""After its timeout a case reports its steps itself, unless native code is holding the interpreter lock."""


class ExecutionOptions(NamedTuple):
    concurrency: int
    timeout_seconds: float
    has_recorded_model: bool
    guard: NetworkGuard
    settings: Settings


class _RunningCase(NamedTuple):
    case_index: int
    process: ChildProcess
    started_at: float
    deadline: float


class CaseSupervisor:
    """Sends the host a ReplayError or None after the import, and then the outcome of each case."""

    def __init__(
        self, task: Callable[[Any], Any] | str, cases: Sequence[ReplayCase], options: ExecutionOptions
    ) -> None:
        self._task, self._cases, self._options = task, cases, options
        self._pending_indexes = deque(range(len(cases)))
        self._running_cases: dict[Any, _RunningCase] = {}
        self._send_lock = threading.RLock()
        self._is_task_loaded = self._has_import_threads = False

    def execute_cases(self, host: Connection) -> None:
        os.setsid()  # Ctrl-C reaches only the host, which can then kill this process group.
        self._host, options = host, self._options
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        runtime.replay.worker = CaseRecorder(options.settings)
        playback = CasePlayback(options.guard, options.has_recorded_model, self._terminate_all_cases)
        runtime.replay.active_playback = playback
        with options.guard.activate_checks(playback.stop_case):
            try:
                install_library_patches(playback)
                instrument()
                self._prepare_task()
                self._schedule_cases()
            except ReplayError as error:
                host.send(ReplayError(str(error)))
            except OSError:
                pass  # The host has closed its connection.
            finally:
                self._kill_descendants()

    def _prepare_task(self) -> None:
        self._load_task()
        self._has_import_threads = any(
            not thread.name.startswith(("ThreadPoolExecutor", "Otel")) for thread in threading.enumerate()[1:]
        )
        import_libraries(())
        with self._send_lock:
            self._is_task_loaded = True
            self._host.send(None)

    def _load_task(self) -> Callable[[Any], Any]:
        if not isinstance(self._task, str):
            return self._task
        task = import_function(self._task)
        if self._has_import_threads:  # They do not survive a fork, so the case imports the module again.
            sys.modules.pop(getattr(task, "__module__", ""), None)
            return import_function(self._task)
        return task

    def _schedule_cases(self) -> None:
        while self._pending_indexes or self._running_cases:
            while self._pending_indexes and len(self._running_cases) < self._options.concurrency:
                self._start_case(self._pending_indexes[0])
            deadline = min(running.deadline for running in self._running_cases.values())
            ready = wait([self._host, *self._running_cases], deadline - time.monotonic())
            if self._host in ready:  # The host sends nothing, so it has closed the connection or died.
                return
            now = time.monotonic()
            for connection, running in list(self._running_cases.items()):
                if connection in ready or now >= running.deadline:
                    self._finish_case(running, has_timed_out=connection not in ready)

    def _start_case(self, index: int) -> None:
        def execute_case(connection: Connection) -> None:
            is_exempt_variable.set(False)
            execution = CaseExecution(index, self._cases[index], connection)
            execution.execute_task(self._load_task, self._options.timeout_seconds)

        with self._send_lock, bind_context_variable(is_exempt_variable, True):
            process = ChildProcess(execute_case)
            deadline = time.monotonic() + self._options.timeout_seconds + KILL_DELAY_SECONDS
            self._running_cases[process.connection] = _RunningCase(index, process, time.time(), deadline)
            self._pending_indexes.popleft()

    def _finish_case(self, running: _RunningCase, has_timed_out: bool) -> None:
        process, message, module_names = running.process, None, []
        if has_timed_out:
            process.ensure_exit()
            reason = describe_timeout(self._options.timeout_seconds)
            message = self._encode_failure(running.case_index, "timed_out", reason, running.started_at)
        else:
            with suppress(EOFError, OSError):
                message, module_names = process.connection.recv()
            reason = process.ensure_exit(EXIT_TIMEOUT_SECONDS)
            message = message or self._encode_failure(
                running.case_index, "failed", reason, running.started_at
            )
        with self._send_lock:
            del self._running_cases[process.connection]
            self._host.send_bytes(message)
        if self._pending_indexes:
            import_libraries(module_names)

    def _encode_failure(self, index: int, status: CaseStatus, reason: str, started_at: float) -> bytes:
        runtime.replay.worker.runs.clear()
        return encode_outcome(build_outcome(index, self._cases[index], status, reason, None, started_at))

    def _terminate_all_cases(self, status: CaseStatus, reason: str, _step: object) -> NoReturn:
        """Called for the import of the task, or for a thread that it started."""
        with self._send_lock:
            try:
                if not self._is_task_loaded:
                    self._host.send(None)
                running_indexes = [running.case_index for running in self._running_cases.values()]
                for index in [*running_indexes, *self._pending_indexes]:
                    message = self._encode_failure(
                        index, status, f"importing the task: {reason}", time.time()
                    )
                    self._host.send_bytes(message)
            finally:
                self._kill_descendants()

    def _kill_descendants(self) -> NoReturn:
        try:
            for running in list(self._running_cases.values()):
                running.process.ensure_exit()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(0, signal.SIGTERM)
        finally:
            exit_process()
