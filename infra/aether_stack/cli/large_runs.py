"""Converts a run that is too large to upload, such as a long exported conversation, to the shared form."""

import secrets
from typing import Any

from pydantic_core import from_json, to_json

from aether.normalization.sharing.references import STEP_PAYLOAD_FIELDS, VALUES
from aether.normalization.sharing.table import Reference, order_values

MIN_SHARED_TEXT_LENGTH = 256


def _insert_references(value: Any, references: list[Reference], encoded_values: dict[bytes, bytes]) -> Any:
    """Return a copy of `value` with a Reference for each list of objects and each long string."""

    def create_reference(items: list[Any]) -> Reference:
        encoded_items = [to_json(item, inf_nan_mode="constants") for item in items]
        references.append(
            Reference(VALUES, [encoded_values.setdefault(item, item) for item in encoded_items])
        )
        return references[-1]

    match value:
        case dict():
            return {key: _insert_references(item, references, encoded_values) for key, item in value.items()}
        case [dict(), *_]:
            return [create_reference(value)]
        case list():
            return [_insert_references(item, references, encoded_values) for item in value]
        case str() if len(value) >= MIN_SHARED_TEXT_LENGTH:
            return create_reference([value])
    return value


def convert_to_shared_form(run_json: bytes) -> bytes:
    """Return `run_json` itself if it has no list of steps. The API reports what is invalid."""
    try:
        run = from_json(run_json)
    except ValueError:
        return run_json
    if not isinstance(steps := run.get("steps"), list):
        return run_json
    references: list[Reference] = []
    encoded_values: dict[bytes, bytes] = {}
    for step in steps:
        for name in step.keys() & STEP_PAYLOAD_FIELDS if isinstance(step, dict) else ():
            step[name] = _insert_references(step[name], references, encoded_values)
    marker = f"@shared{secrets.token_hex(16)}:"
    values = from_json(b"[%b]" % b",".join(order_values(references)))
    run["steps"] = {"marker": marker, "values": values, "items": steps}
    return to_json(run, inf_nan_mode="constants", fallback=lambda reference: reference.format_text(marker))
