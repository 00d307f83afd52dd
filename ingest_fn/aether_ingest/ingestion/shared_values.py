"""The values that a run's body refers to."""

from typing import Any, NamedTuple

from pydantic_core import from_json

from aether.normalization.sharing.expansion import expand_run

WORKFLOW_SCOPE, SESSION_SCOPE = "w", "s"


class SharedValues(NamedTuple):
    marker: str
    """The prefix of each reference. The body contains it nowhere else."""
    values: list[bytes]
    """Masked, compact JSON. A short message that a history repeats occurs more than once."""
    scopes: str
    """For each value, WORKFLOW_SCOPE if it is a system prompt or tool definitions, else SESSION_SCOPE."""


def parse_body(body: bytes, shared: SharedValues) -> dict[str, Any]:
    """Return the run with its full payloads, in which a repeated value is the same object."""
    record = from_json(body)
    values = from_json(b"[%b]" % b",".join(shared.values))
    steps = {"marker": shared.marker, "values": values, "items": record.get("steps", [])}
    run: dict[str, Any] = expand_run(record | {"steps": steps})
    if "steps" not in record:
        del run["steps"]
    return run


def encode_body_line(body: bytes, shared: SharedValues) -> bytes:
    """Return the line that `aether.store_contents` reads. JSON cannot contain its separator."""
    return b"\x1e".join([shared.marker.encode(), shared.scopes.encode(), body, *shared.values])
