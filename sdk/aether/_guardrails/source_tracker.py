"""Traces the arguments of a check in an open run."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from aether._tracing.run import Run
from aether.limits import MAX_STEPS
from aether.masking import mask_json
from aether.normalization.messages import TranscriptBuilder
from aether.normalization.provenance.call_sources import CallSources, trace_arguments
from aether.normalization.provenance.tracing import TranscriptIndex
from aether.wire.run import Step


@dataclass
class _RunIncrement:
    """What a run has recorded since the previous check."""

    steps: list[Any]
    input_payload: Any
    output_payload: Any = None
    run_id: str = "open"
    resumes_run_id: str | None = None


class SourceTracker:
    """Reads each finished step once, so that the cost of a check does not grow with the run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builder, self._index = TranscriptBuilder(), TranscriptIndex()
        self._seen_step_count = 0
        self._open_steps: dict[str, bytes] = {}
        """By step id, the JSON at the previous check."""
        self._run_json = b""

    def trace_calls(self, run: Run, calls: list[dict[str, Any]]) -> list[CallSources]:
        """Return the sources of each of `calls`, which are arguments as a check sends them."""
        with self._lock:
            run_json, input_payload = run.json, None
            if run_json != self._run_json:
                self._run_json, input_payload = run_json, _decode_fields(run, run_json).get("input_payload")
            steps = self._read_new_steps(run)
            self._index.add_steps(steps)
            # An open tool step has no result yet. Any other open step can already hold the user's messages.
            steps = [step for step in steps if step.kind != "tool" or step.step_id not in self._open_steps]
            self._builder.add_run(_RunIncrement(steps, input_payload))
            for message in self._builder.messages[self._index.message_count :]:
                self._index.add_message(message)
            return [trace_arguments(self._index, arguments) for arguments in calls]

    def _read_new_steps(self, run: Run) -> list[Step]:
        """Return the steps that have started, changed or finished since the previous check."""
        entries, previous_steps = run.step_entries, self._open_steps
        new_step_ids = list(entries)[self._seen_step_count : MAX_STEPS]
        self._seen_step_count += len(new_step_ids)
        self._open_steps, steps = {}, []
        for step_id in [*previous_steps, *new_step_ids]:
            entry = entries.get(step_id, b"{}")
            encoded = entry if isinstance(entry, bytes) else entry.json
            if not isinstance(entry, bytes) or encoded == b"{}":
                self._open_steps[step_id] = encoded
                if encoded == previous_steps.get(step_id):
                    continue
            with suppress(ValueError):  # An invalid step is no source.
                steps.append(Step.model_validate(_decode_fields(run, encoded)))
        return steps


def _decode_fields(run: Run, encoded: bytes) -> dict[str, Any]:
    table = run.message_table
    fields: dict[str, Any] = from_json(mask_json(table.expand_json(encoded) if table else encoded))
    return fields
