"""Validating, masking and encoding the content of cases and results."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from aether.json_text import sanitize_json
from aether.masking import mask_json
from aether.normalization.sharing.expansion import ExpansionError
from aether.normalization.sharing.pooling import pack_runs, unpack_runs
from aether.normalization.sharing.references import is_shared_run
from aether.wire.datasets import MAX_CASE_BYTES, Recording, SkippedCase
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import format_validation_error
from aether.wire.history import parse_stored_run
from aether.wire.run import Run
from aether_ingest.errors import ApiException
from aether_ingest.ingestion.rows import validate_and_mask_run
from aether_ingest.ingestion.shared_values import SharedValues
from aether_ingest.ingestion.sharing import encode_run
from aether_ingest.json_parsing import parse_json
from aether_ingest.operations import WorkflowKey

CONTENT_ERRORS = (ApiException, ValidationError, ExpansionError)
"""The errors for which one case or result is skipped, and the rest of its batch is stored."""


def describe_skipped_case(case_id: str, error: Exception) -> SkippedCase:
    if isinstance(error, ApiException):
        return SkippedCase(case_id=case_id, code=error.code, reason=error.detail)
    reason = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
    return SkippedCase(case_id=case_id, code=ErrorCode.INVALID_REQUEST, reason=reason)


def encode_value(value: Any) -> bytes:
    """Encode as JSON that Postgres can parse."""
    return sanitize_json(to_json(value, inf_nan_mode="strings"))


def mask_fields(fields: dict[str, Any]) -> dict[str, Any]:
    # With a run_id it is masked as a record, in which a score's name does not denote a secret.
    masked: dict[str, Any] = parse_json(mask_json(encode_value({"run_id": "", **fields})))
    del masked["run_id"]
    return masked


def encode_json_columns(fields: dict[str, Any]) -> dict[str, str | None]:
    """Encode each value as JSON text, and enforce MAX_CASE_BYTES on their sum."""
    encoded = {name: None if value is None else encode_value(value) for name, value in fields.items()}
    if (byte_count := sum(len(value or b"") for value in encoded.values())) > MAX_CASE_BYTES:
        message = f"it has {byte_count:,} bytes, and the limit is {MAX_CASE_BYTES:,}"
        raise ApiException(413, ErrorCode.PAYLOAD_TOO_LARGE, message)
    return {name: None if value is None else value.decode() for name, value in encoded.items()}


def _build_shared_run(encoded_body: bytes, shared: SharedValues | None) -> dict[str, Any]:
    body: dict[str, Any] = from_json(encoded_body)
    if shared:
        values = from_json(b"[%b]" % b",".join(shared.values))
        body["steps"] = {"marker": shared.marker, "values": values, "items": body.get("steps", [])}
    return body


def share_messages(content: dict[str, Any]) -> dict[str, Any]:
    """Return a stored run with each message once. The archive has the full form, which repeats them."""
    if is_shared_run(content):
        return content
    encoded = encode_run(parse_stored_run(content.copy()))
    return _build_shared_run(encoded.body, encoded.shared) if encoded.shared else content


def build_recording(shared_runs: Iterable[dict[str, Any]]) -> Recording:
    values, runs = pack_runs(shared_runs)
    return Recording(values=values, runs=runs)


def list_recorded_runs(recording: Recording) -> list[dict[str, Any]]:
    return unpack_runs(recording.values, recording.runs)


def record_runs(workflow: WorkflowKey, records: Sequence[dict[str, Any]]) -> tuple[list[Run], Recording]:
    """Validate and mask runs that a caller sent, and assign them to `workflow`."""
    runs, shared_runs = [], []
    for record in records:
        run, row = validate_and_mask_run(parse_json(encode_value(record)) | workflow)
        runs.append(run)
        shared_runs.append(_build_shared_run(row.body or b"{}", row.shared))
    return runs, build_recording(shared_runs)
