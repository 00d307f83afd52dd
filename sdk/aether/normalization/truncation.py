"""The SDK's limits on the size and depth of recorded values, for records from other sources."""

from typing import Any

from aether._serialization.serializer import encode_if_plain_json, snapshot_value


def truncate_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` if it is within the limits, or else a copy with each oversized value truncated."""
    if encode_if_plain_json(fields):
        return fields
    return {name: snapshot_value(value) for name, value in fields.items()}
