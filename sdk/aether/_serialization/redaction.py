"""Applies the user's mask function, shapes-only mode and the size limits to a run's content."""

import hmac
import json
import zlib
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json, to_json

from aether import settings
from aether._logging import warn_once
from aether._runtime import runtime
from aether._serialization.markers import MASKED, TRUNCATED
from aether._serialization.serializer import MAX_VALUE_CHARS, drop_null_fields, snapshot_value
from aether.limits import MAX_BODY_BYTES, MAX_INFLATED_BYTES

SHAPES_KEY_VARIABLE = "AETHER_MONITORING_SHAPES_KEY"
MAX_RUN_BYTES = MAX_INFLATED_BYTES // 2
WITHHELD = f"{MASKED} withheld"
TRUNCATION_LIMITS = (32_000, 4_000, 500, 0)
"""The characters that each value of an oversized run keeps, tried in turn."""

# Names, ids, times and counts. Every other field is content, so an unknown field is redacted too.
_STRUCTURAL_FIELD_NAMES = """
    tenant_id workflow_id run_id agent_name environment workflow_version session_id user_id resumes_run_id
    scores simulated incomplete guardrail_policy observations_before_guardrails max_observations
    sliding_window_days status started_at finished_at latency_ms datasets tags measure_status steps
    name step_id parent_step_id kind model provider prompt_name prompt_version tool_name tool_type
    decision_name decision_value selected_action candidate_actions input_tokens output_tokens
    cached_input_tokens cache_write_tokens cost_usd event_id check_id unchecked returned_none user_masked
    finish_reason time_to_first_token_ms standalone trace_ids
    requested_model service_tier cache_write_1h_tokens reasoning_tokens input_audio_tokens output_audio_tokens
"""
STRUCTURAL_FIELDS = frozenset(_STRUCTURAL_FIELD_NAMES.split())

_REPLAYED_FIELDS = ("function_calls", "output_payload")
_MAX_REQUEST_BYTES = MAX_BODY_BYTES * 0.95

type _Converter = Callable[[Any], Any]


def set_mask(mask: Callable[[Any], Any] | None) -> None:
    """Pass a JSON copy of every payload, prompt, error, metadata object and argument set through `mask`.

    Its result is recorded. If it raises, the value is withheld. The built-in masking is applied afterwards.
    """
    runtime.user_mask = mask


def encode_redacted_fields(
    fields: dict[str, Any], shapes_only: bool, max_characters: int = MAX_VALUE_CHARS
) -> bytes:
    """Encode the fields of a run or step as JSON, with content redacted. Secrets are masked later."""
    redacted = _convert_fields(
        drop_null_fields(fields),
        lambda value: redact_value(value, shapes_only, max_characters),
        snapshot_value,
    )
    # A replay must not treat a call or output that the mask function changed as the original.
    if runtime.user_mask and any(
        redacted.get(name) != snapshot_value(fields.get(name), max_characters) for name in _REPLAYED_FIELDS
    ):
        redacted["user_masked"] = True
        _mark_changed_arguments(fields.get("function_calls"), redacted.get("function_calls"))
    return to_json(redacted)


def redact_value(value: Any, shapes_only: bool, max_characters: int = MAX_VALUE_CHARS) -> Any:
    """Return a JSON copy of `value`, after the user's mask function and shapes-only mode."""
    value = snapshot_value(value, max_characters)
    if runtime.user_mask:
        value, is_withheld = apply_user_mask(value)
        if is_withheld:
            return value
        value = snapshot_value(value, max_characters * 2)
    return convert_to_shape(value) if shapes_only else value


def apply_user_mask(value: Any) -> tuple[Any, bool]:
    """Return the mask function's result for the JSON copy `value`, and whether it is withheld instead."""
    user_mask = runtime.user_mask
    try:
        return user_mask(value) if user_mask else value, False
    except Exception as error:
        warn_once("mask", "the mask function raised %s, so values are withheld", type(error).__name__)
        return dict.fromkeys(value, WITHHELD) if isinstance(value, dict) else WITHHELD, True


def convert_to_shape(value: Any, marker: str | None = None) -> Any:
    """Return the shapes-only form of a JSON value. A string that starts with `marker` is kept."""
    return _convert_to_shape(value, _get_shapes_key(), marker)


def truncate_run(encoded_run: bytes) -> bytes:
    """Truncate a run's content, longest values first, until the run fits in one request."""
    for max_characters in TRUNCATION_LIMITS:
        if fits_in_request(encoded_run):
            break
        fields = truncate_content(from_json(encoded_run), max_characters)
        steps = [truncate_content(step, max_characters) for step in fields["steps"]]
        encoded_run = to_json(fields | {"steps": steps})
    return encoded_run


def mark_masked_arguments(original: dict[str, Any], masked: Any) -> dict[str, Any]:
    """Return `masked`, the output of a user's mask function, with MASKED on each changed or removed value.

    Without the marker, a rule would evaluate the replacement as if it were the original value.
    """
    masked = masked if isinstance(masked, dict) else {}
    return {name: _mark_masked_value(value, masked.get(name, MASKED)) for name, value in original.items()}


def _mark_masked_value(original: Any, masked: Any) -> Any:
    if type(original) is type(masked) and original == masked:
        return masked
    if isinstance(original, dict) and isinstance(masked, dict) and original.keys() == masked.keys():
        return mark_masked_arguments(original, masked)
    if isinstance(original, list) and isinstance(masked, list) and len(original) == len(masked):
        return list(map(_mark_masked_value, original, masked, strict=True))
    text = masked if isinstance(masked, str) else json.dumps(masked, ensure_ascii=False)
    return text if MASKED in text else f"{MASKED} {text}"


def _mark_changed_arguments(original_calls: Any, redacted_calls: Any) -> None:
    """A policy must not evaluate an argument that the mask function changed as if it were the original."""
    if not isinstance(original_calls, (list, tuple)):
        return
    for call, redacted_call in zip(original_calls, redacted_calls, strict=True):
        call = snapshot_value(call)
        if isinstance(call, dict) and isinstance(arguments := _parse_if_json(call.get("arguments")), dict):
            redacted_call["arguments"] = mark_masked_arguments(arguments, redacted_call["arguments"])


def fits_in_request(encoded_run: bytes) -> bool:
    if len(encoded_run) < _MAX_REQUEST_BYTES:
        return True
    return len(encoded_run) < MAX_RUN_BYTES and len(zlib.compress(encoded_run, 1)) < _MAX_REQUEST_BYTES


def truncate_content(fields: dict[str, Any], max_characters: int) -> dict[str, Any]:
    def truncate_value(value: Any) -> Any:
        if max_characters:
            return snapshot_value(value, max_characters)
        return {TRUNCATED: TRUNCATED} if isinstance(value, dict) else TRUNCATED

    return _convert_fields(fields, truncate_value, lambda value: value)


def _convert_fields(
    fields: dict[str, Any], convert_content: _Converter, convert_structural: _Converter
) -> dict[str, Any]:
    converted = {}
    for name, value in fields.items():
        if name == "function_calls" and isinstance(value, (list, tuple)):
            converted[name] = [_convert_function_call(call, convert_content) for call in value]
        else:
            convert = convert_structural if name in STRUCTURAL_FIELDS else convert_content
            converted[snapshot_value(name)] = convert(value)
    return converted


def _convert_function_call(call: Any, convert_content: _Converter) -> Any:
    call = call if isinstance(call, dict) else snapshot_value(call)
    if not isinstance(call, dict):
        return convert_content(call)
    return {
        str(name): snapshot_value(value)
        if name == "function_name"
        else convert_content(_parse_if_json(value))
        for name, value in call.items()
    }


def _parse_if_json(arguments: Any) -> Any:
    """Arguments given as JSON text would lose their names if they were masked or truncated as one string."""
    try:
        return from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError, TypeError:
        return arguments


def _get_shapes_key() -> bytes:
    """Without a key, anyone who can read a digest could recover a short value by brute force."""
    key = (
        settings.get_variable(SHAPES_KEY_VARIABLE) or settings.get_variable(settings.PASSWORD_VARIABLE) or ""
    )
    return key.encode()


def _convert_to_shape(value: Any, key: bytes, marker: str | None) -> Any:
    """Replace scalars with digests, keeping keys, types, lengths and word counts. Equal values stay equal."""
    if isinstance(value, dict):
        return {name: _convert_to_shape(item, key, marker) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_to_shape(item, key, marker) for item in value]
    if value is None or value == "" or (marker and isinstance(value, str) and value.startswith(marker)):
        return value
    encoded = to_json(value)
    digest = hmac.digest(key, encoded, "sha256").hex()[:10]
    if isinstance(value, str):
        return f"{MASKED}#{digest}{' ' * value.count(' ')}".ljust(len(encoded) - 2, ".")
    # The placeholder is a string, because a policy would evaluate a numeric one as the real amount.
    return f"{MASKED}{'boolean' if isinstance(value, bool) else 'number'}#{digest}"
