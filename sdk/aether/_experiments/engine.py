"""Executes an experiment's task on each of its cases, in contained child processes."""

import io
import os
import pickle
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

from aether._experiments.case_supervisor import CaseSupervisor, ExecutionOptions
from aether._experiments.outcome import CaseOutcome, ReplayCase
from aether._replay.child_process import ChildProcess, raise_if_cannot_fork
from aether._replay.handler import EXIT_TIMEOUT_SECONDS
from aether._replay.network_guard import NetworkGuard
from aether.exceptions import ReplayError
from aether.settings import load_settings

MAX_CONCURRENCY = 128
MAX_TIMEOUT_SECONDS = 86_400
MIN_IMPORT_TIMEOUT_SECONDS = 120


def execute_cases(
    task: Callable[[Any], Any] | str,
    cases: Sequence[ReplayCase],
    *,
    concurrency: int = 8,
    timeout_seconds: float = 300,
    recorded_model: bool = False,
    allowed_hosts: Iterable[str] = (),
) -> Generator[CaseOutcome]:
    """Yield the outcome of each case as it finishes. Closing the generator kills the remaining cases.

    `task` is a function, or a "FILE.py:FUNCTION" that only the child processes import. Raises ReplayError if
    it cannot be imported, an option is invalid, or the platform cannot fork.
    """
    raise_if_cannot_fork()
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise ReplayError(f"concurrency must be from 1 to {MAX_CONCURRENCY}, not {concurrency}")
    if not 0 < timeout_seconds <= MAX_TIMEOUT_SECONDS:
        raise ReplayError(
            f"timeout must be above 0, up to {MAX_TIMEOUT_SECONDS} seconds, not {timeout_seconds}"
        )
    guard = NetworkGuard(allowed_hosts)
    options = ExecutionOptions(concurrency, timeout_seconds, recorded_model, guard, load_settings())
    supervisor = ChildProcess(CaseSupervisor(task, cases, options).execute_cases)
    try:
        import_timeout_seconds = max(timeout_seconds, MIN_IMPORT_TIMEOUT_SECONDS)
        if not supervisor.connection.poll(import_timeout_seconds):
            raise ReplayError(f"the import of the task exceeded {import_timeout_seconds:g} seconds")
        _receive_message(supervisor)
        for _ in cases:
            outcome, pickled_output = _receive_message(supervisor)
            with suppress(Exception):
                outcome = outcome._replace(output=_ImportFreeUnpickler(io.BytesIO(pickled_output)).load())
            yield outcome
    finally:
        try:
            supervisor.ensure_exit(EXIT_TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(supervisor.pid, signal.SIGKILL)


def _receive_message(supervisor: ChildProcess) -> Any:
    try:
        message = supervisor.connection.recv()
    except EOFError, OSError:
        raise ReplayError(
            f"the task could not be run: {supervisor.ensure_exit(EXIT_TIMEOUT_SECONDS)}"
        ) from None
    if isinstance(message, ReplayError):
        raise message
    return message


class _ImportFreeUnpickler(pickle.Unpickler):
    """Importing the task's module in the host would execute its top-level code without containment."""

    def find_class(self, module_name: str, name: str) -> Any:
        if module_name not in sys.modules and module_name.partition(".")[0] not in sys.stdlib_module_names:
            raise pickle.UnpicklingError(f"{module_name} is not imported")
        return super().find_class(module_name, name)
