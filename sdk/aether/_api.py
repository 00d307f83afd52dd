"""`aether.init`, `aether.run` and `aether.arun`, which install the integrations and open a run."""

import sys
from types import FrameType
from typing import Any
lazy import asyncio

from aether._integrations import registry
from aether._tracing import context
from aether._tracing.api import open_run
from aether._tracing.delivery import wait_if_serverless
from aether._tracing.run import Run
from aether._tracing.shared_run_detector import SharedRunDetector, warn_about_shared_run


def init(workflow_id: str, tenant_id: str | None = None, **fields: Any) -> Run:
    """Open a run in the current context. `finish` or `guardrail` ends it.

    `fields` are fields of a run, such as `environment`, `input_payload` or `guardrail_policy`.
    """
    registry.install_if_enabled()
    new_run = open_run(workflow_id, tenant_id, fields)
    caller_frame = sys._getframe(1)
    if new_run.worker and caller_frame.f_code.co_name == "<module>":
        new_run.shared_run_detector = SharedRunDetector()
        if _is_imported_module(caller_frame):
            warn_about_shared_run()
    new_run.owner_id = context.get_execution_id()
    _abandon_superseded_run(new_run)
    return new_run


def run(workflow_id: str, tenant_id: str | None = None, **fields: Any) -> RunBlock:
    """Return a run for a `with` block. It ends with the block and is delivered in the background."""
    return RunBlock(workflow_id, tenant_id, fields)


def arun(workflow_id: str, tenant_id: str | None = None, **fields: Any) -> RunBlock:
    """Return a run for an `async with` block."""
    return RunBlock(workflow_id, tenant_id, fields)


class RunBlock:
    """The context manager that `run` and `arun` return."""

    def __init__(self, workflow_id: str, tenant_id: str | None, fields: dict[str, Any]) -> None:
        self._arguments = (workflow_id, tenant_id, fields)

    def __enter__(self) -> Run:
        registry.install_if_enabled()
        self._run = open_run(*self._arguments)
        return self._run

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._exit_scope()
        self._run.close(error)

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._exit_scope()
        self._run.close(error, wait=False)
        worker = self._run.worker
        if worker and worker.settings.serverless and not isinstance(error, GeneratorExit):
            await asyncio.to_thread(wait_if_serverless, worker)

    def _exit_scope(self) -> None:
        if context.exit_scope(self._run):
            self._run.outer_scope = None  # A task that outlives this run must not record into the outer run.


def _is_imported_module(frame: FrameType) -> bool:
    is_main = frame.f_globals.get("__name__") in ("__main__", "__mp_main__")
    return bool(frame.f_globals.get("__spec__")) and not is_main


def _abandon_superseded_run(new_run: Run) -> None:
    """A second `init` of one workflow by one task means that an exception skipped the first `finish`."""
    scope = new_run.outer_scope
    while scope is not None:
        outer_run = scope.run
        is_same_caller = outer_run.owner_id == new_run.owner_id
        if is_same_caller and outer_run.workflow_id == new_run.workflow_id and not outer_run.closed:
            outer_run.abandon()
            new_run.outer_scope = outer_run.outer_scope
            return
        scope = outer_run.outer_scope
