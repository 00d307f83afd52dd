"""The fields of each step that the view `aether_steps` reads, so that it need not parse a run's body."""

from operator import attrgetter
from typing import Any

from msgspec import defstruct

from aether.wire.run import Run

_FIELD_NAMES = (
    *("step_id", "parent_step_id", "name", "kind", "status", "model", "prompt_name", "prompt_version"),
    *("tool_name", "decision_name", "decision_value", "selected_action", "started_at", "finished_at"),
    *("latency_ms", "input_tokens", "output_tokens", "error"),
)
_get_fields = attrgetter(*_FIELD_NAMES)
_StepFields = defstruct(
    "_StepFields", [(name, Any, None) for name in (*_FIELD_NAMES, "measure_status")], omit_defaults=True
)


def extract_step_fields(run: Run) -> list[Any]:
    return [_StepFields(*_get_fields(step), step.measure_status or None) for step in run.steps]
