"""Repairs a run that was rejected for a few invalid fields, such as an unknown step kind.

Runs are not validated while they are recorded, because validation would cost more than the recording.
"""

from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from aether.normalization.sharing.references import is_shared_run
from aether.settings import DEFAULT_TENANT
from aether.wire.run import Run

INVALID_FIELDS_KEY = "refused_fields"


def repair_run(encoded_run: bytes) -> bytes | None:
    """Return the run with its invalid fields moved to its metadata, or None if it is still invalid."""
    try:
        run = from_json(encoded_run)
        invalid_fields: dict[str, Any] = {}
        for location in _find_error_locations(run):
            if not location:  # The model's own validator rejects a misspelled `guardrail_policy`.
                names = [name for name in run if name.lower().startswith("guardrail")]
                invalid_fields |= {name: run.pop(name) for name in names}
            elif location[0] == "steps" and len(location) > 2:
                _move_field(
                    _get_steps(run)[location[1]], location[2], f"steps[{location[1]}].", invalid_fields
                )
            else:
                _move_field(run, location[0], "", invalid_fields)
    except ValueError:
        return None
    if not invalid_fields:
        return None
    run["metadata"] = {**run.get("metadata", {}), INVALID_FIELDS_KEY: invalid_fields}
    return None if _find_error_locations(run) else to_json(run)


def _get_steps(run: dict[str, Any]) -> Any:
    """A reference is a string in a field that accepts one, so the shared form is validated unexpanded."""
    return run["steps"]["items"] if is_shared_run(run) else run.get("steps")


def _find_error_locations(run: dict[str, Any]) -> list[tuple[Any, ...]]:
    try:
        tenant_id = run.get("tenant_id") or DEFAULT_TENANT
        Run.model_validate(run | {"tenant_id": tenant_id, "steps": _get_steps(run)})
    except ValidationError as error:
        return [details["loc"] for details in error.errors()]
    return []


def _move_field(source: dict[str, Any], name: str, key_prefix: str, destination: dict[str, Any]) -> None:
    value = destination.setdefault(key_prefix + name, source.pop(name, None))
    if name == "name":  # A step's name is required.
        source[name] = str(value)
