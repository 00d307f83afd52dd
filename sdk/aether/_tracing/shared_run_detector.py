"""Detects a run that was opened once, at module level, and is shared by concurrent requests."""

from typing import Any

from aether._logging import warn_once
from aether._tracing.context import get_current_task


def warn_about_shared_run() -> None:
    # The same mistake causes `no_run` drops in later requests, so both use one topic and warn once in total.
    warn_once(
        "no_run",
        "init() was called once, at module level, so concurrent requests are recorded in the same run. "
        "Open a run for each request, with `async with aether.arun(...)` or `with aether.run(...)`",
    )


class SharedRunDetector:
    """Concurrent requests log steps with the same name, whereas the tasks of one request usually do not."""

    def __init__(self) -> None:
        self._tasks_by_step_name: dict[str, Any] = {}

    def observe_step(self, step_name: object) -> None:
        if isinstance(step_name, str) and (task := get_current_task()):
            previous_task = self._tasks_by_step_name.get(step_name, task)
            self._tasks_by_step_name[step_name] = task
            if previous_task is not task and not previous_task.done():
                warn_about_shared_run()
