"""Collects the runs that a case records, and merges them into one."""

import os
import time
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json, to_json

from aether._serialization.redaction import redact_value
from aether._transport.worker import DeliveryWorker
from aether.limits import MAX_STEPS
from aether.masking import mask_json
from aether.normalization.sharing.expansion import expand_run
from aether.settings import Settings

_MERGED_FIELDS = ("scores", "score_comments", "metadata")
_COPIED_FIELDS = ("agent_name", "workflow_version", "tags", "incomplete")


class CaseRecorder(DeliveryWorker):
    """Takes the place of the delivery worker, and sends nothing."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings._replace(serverless=False))
        self.runs: list[dict[str, Any]] = []

    def start(self) -> None:
        """There is no thread to start."""

    def enqueue_line(self, line: bytes) -> None:
        kind, _, record = line.partition(b"\t")
        if kind == b"runs":
            self.runs.append(expand_run(from_json(record)))

    def redact_content(self, value: Any) -> Any:
        return from_json(mask_json(to_json(redact_value(value, self.settings.shapes_only))))


def merge_runs(runs: Sequence[dict[str, Any]], started_at: float) -> dict[str, Any]:
    """Return one run with the steps of `runs`, in the order in which they started."""
    merged: dict[str, Any] = {"run_id": os.urandom(16).hex(), "started_at": started_at}
    for run in runs:
        merged |= {name: run[name] for name in _COPIED_FIELDS if name in run}
        for name in _MERGED_FIELDS:
            if isinstance(run.get(name), dict):
                merged[name] = merged.get(name, {}) | run[name]
    step_lists = [run["steps"] for run in runs if run["steps"]]
    steps = step_lists[0] if len(step_lists) == 1 else _interleave_steps(step_lists)
    if len(steps) > MAX_STEPS:
        merged["incomplete"] = True
    return merged | {"finished_at": time.time(), "steps": steps[:MAX_STEPS]}


def _interleave_steps(step_lists: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    steps = [
        step | {name: f"r{number}-{step[name]}" for name in ("step_id", "parent_step_id") if step.get(name)}
        for number, step_list in enumerate(step_lists, 1)
        for step in step_list
    ]
    if all(isinstance(step.get("started_at"), float) for step in steps):
        steps.sort(key=lambda step: step["started_at"])
    return steps
