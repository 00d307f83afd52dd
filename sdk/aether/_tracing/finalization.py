"""The functions that end the current run and wait for its assessment."""

from contextlib import suppress
from typing import Any
lazy import asyncio

from aether._import_lock import hold_import_lock
from aether._tracing.api import record_missing_run
from aether._tracing.delivery import get_active_worker
from aether._tracing.replay_state import is_contained
from aether._tracing.run import Run, current_run
from aether._transport.spool import Batch
from aether.exceptions import WorkflowGuardrailStop
lazy from aether.wire.assessment import Assessment

ASSESSMENT_TIMEOUT_SECONDS = 10.0


def finish(
    *, open_browser: bool | None = None, timeout: float = ASSESSMENT_TIMEOUT_SECONDS, **fields: Any
) -> Assessment:
    """Set `fields` on the current run, end it, and return its assessment.

    If no assessment is available, `assessed` is false, `reason` says why, and the run is delivered later.
    """
    return RunFinalizer(current_run(), fields).request_assessment(timeout, open_browser)


async def afinish(
    *, open_browser: bool | None = None, timeout: float = ASSESSMENT_TIMEOUT_SECONDS, **fields: Any
) -> Assessment:
    """Like `finish`, but does not block the event loop."""
    return await RunFinalizer(current_run(), fields).arequest_assessment(timeout, open_browser)


def guardrail(**options: Any) -> Assessment:
    """Like `finish`, but a `block` verdict raises WorkflowGuardrailStop."""
    return enforce_verdict(finish(**options))


async def aguardrail(**options: Any) -> Assessment:
    """Like `guardrail`, but does not block the event loop."""
    return enforce_verdict(await afinish(**options))


def enforce_verdict(assessment: Assessment) -> Assessment:
    if assessment.guardrail_result and assessment.guardrail_result.verdict == "block":
        raise WorkflowGuardrailStop.from_assessment(assessment)
    return assessment


class RunFinalizer:
    """Closes a run and writes it to the spool, where it stays until the server has accepted it."""

    def __init__(self, run: Run | None, fields: dict[str, Any]) -> None:
        self._run = run
        self._batch: Batch | None = None
        if run is None:
            self._is_disabled = get_active_worker() is None
            record_missing_run()
            return
        self._is_disabled = run.worker is None
        line = run.close_and_serialize(fields.pop("error", None), **fields)
        if run.configuration_error:
            raise run.configuration_error
        if line and run.worker and is_contained():
            run.worker.enqueue_line(line)
            self._is_disabled = True
        elif line and run.worker:
            self._batch = run.worker.spool.write_locked_batch([line])

    async def arequest_assessment(self, timeout: float, open_browser: bool | None) -> Assessment:
        # Shielded, so that the run is sent even if the task is cancelled before the thread starts.
        future = asyncio.get_running_loop().run_in_executor(
            None, self.request_assessment, timeout, open_browser
        )
        return await asyncio.shield(future)

    def request_assessment(
        self, timeout: float = ASSESSMENT_TIMEOUT_SECONDS, open_browser: bool | None = None
    ) -> Assessment:
        # Imported after the run has closed, so that the import time is not part of the first run's latency.
        with hold_import_lock():
            import webbrowser

            from aether._transport.assessment_request import send_for_assessment

        run = self._run
        if not (run and run.worker and self._batch):
            reason = (
                "monitoring is off" if self._is_disabled else "no run is open; see aether.run and aether.arun"
            )
            return Assessment(run_id=run.run_id if run else None, reason=reason)
        run.assessment = assessment = send_for_assessment(run.worker, self._batch, timeout)
        assessment.run_id, assessment.dashboard_url = run.run_id, run.url
        if run.url and (run.open_browser if open_browser is None else open_browser):
            with suppress(webbrowser.Error):
                webbrowser.open(run.url)
        return assessment
