"""Converts records that the SDK did not record, such as uploaded files, to shapes-only form."""

import json
from typing import Any

from aether._serialization import redaction
from aether._tracing.decision_redaction import redact_decision, redact_replay
from aether.wire.decision import DecisionRecord
from aether.wire.imports import ExportedReplay

__all__ = [
    "convert_approval_to_shapes",
    "convert_decision_to_shapes",
    "convert_replay_to_shapes",
    "convert_run_to_shapes",
]


def convert_run_to_shapes(fields: Any) -> Any:
    """Return a run or step as the SDK sends it in shapes-only mode. A malformed value is converted too."""
    if not isinstance(fields, dict):
        return redaction.redact_value(fields, shapes_only=True)
    converted = json.loads(redaction.encode_redacted_fields(fields | {"steps": None}, shapes_only=True))
    if steps := fields.get("steps"):
        is_list = isinstance(steps, list)
        converted["steps"] = (
            list(map(convert_run_to_shapes, steps)) if is_list else convert_run_to_shapes(steps)
        )
    return converted


def convert_decision_to_shapes(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a decision as the SDK sends it. Call this only when `AETHER_MONITORING_CONTENT` is `shapes`.

    Raises pydantic's ValidationError if `fields` is not a valid decision.
    """
    return redact_decision(DecisionRecord.model_validate(fields))


def convert_approval_to_shapes(fields: dict[str, Any]) -> dict[str, Any]:
    """Return an exported approval with its arguments as a check sends them in shapes-only mode."""
    names = [name for name in ("arguments", "used_arguments") if fields.get(name)]
    return fields | {name: redaction.redact_value(fields[name], shapes_only=True) for name in names}


def convert_replay_to_shapes(fields: dict[str, Any]) -> dict[str, Any]:
    """Like `convert_decision_to_shapes`, for an exported replay."""
    return fields | {
        "replay": redact_replay(ExportedReplay.model_validate(fields).replay).model_dump(mode="json")
    }
