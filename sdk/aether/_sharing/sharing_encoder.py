"""Encodes the fields of a run or step with placeholders for the values that a conversation repeats."""

from collections import deque
from functools import lru_cache
from operator import is_not
from typing import Any

from pydantic_core import from_json, to_json

from aether._runtime import runtime
from aether._serialization import redaction
from aether._serialization.secret_hints import may_contain_secret
from aether._serialization.serializer import (
    MAX_VALUE_CHARS,
    encode_if_plain_json,
    encode_value,
    get_declared_fields,
    snapshot_value,
)
from aether._sharing.message_table import MessageTable
from aether._sharing.shared_form import encode_shared_run
from aether.masking import mask_json
from aether.message_shapes import MIN_TEXT_CHARS, PROMPT_KEYS, is_message, is_message_json
from aether.normalization.sharing.references import STEP_PAYLOAD_FIELDS

_MAX_SEARCH_DEPTH = 5
_MAX_SEARCHED_KEYS = 10_000
_MAX_SEARCHED_ITEMS = 8
"""A list that is not itself a list of messages is searched only if it is short, as a batch of prompts is."""
_MIN_RESULT_CHARS = 500
"""A shorter result costs less to send twice than to find in a message."""
_SCALAR_TYPES = frozenset((int, float, bool, type(None)))
_FLATTENED_KEY_PREFIXES = ("llm.input_messages.", "llm.tools.", "gen_ai.prompt.", "llm.request.functions.")
_ENTRY_VALUE_KEYS = frozenset(("value", "Value", "ParameterValue", "values"))


class SharingEncoder:
    """Belongs to one run. Its methods may be called from any thread."""

    def __init__(self, shapes_only: bool) -> None:
        self._shapes_only = shapes_only
        encode_table_value = (
            _encode_shape if shapes_only else _encode_masked if runtime.user_mask else encode_value
        )
        self.table = MessageTable(encode_table_value, redaction.MAX_RUN_BYTES)
        # A digest describes a whole string, so shapes-only mode cannot split one.
        self._replacer = _RepeatReplacer(self.table, splits_texts=not shapes_only, masks_texts=True)
        self._copier: _RepeatReplacer | None = None

    def encode_fields(self, fields: dict[str, Any]) -> bytes:
        """Like `redaction.encode_redacted_fields`, but the size limit of a field applies to each message."""
        if self._shapes_only or runtime.user_mask:
            return self._encode_redacted_fields(fields)
        if replaced_fields := self._replacer.replace_in_fields(fields):
            fields = fields | replaced_fields
        return encode_if_plain_json(fields) or redaction.encode_redacted_fields(fields, False)

    def encode_run(self, run_json: bytes, steps_json: bytes) -> bytes:
        """Return a run with placeholders in the shared form, masked and within the size limits."""
        if b'"metadata":' in run_json:  # Only a step's metadata may have references.
            run_json = self.table.expand_json(run_json)
        # In a record, `mask_json` skips the steps that have no hint of a secret.
        masked_record = mask_json(b'{"steps":%b}' % steps_json)
        run_json, steps_json = mask_json(run_json), masked_record[len(b'{"steps":') : -1]
        encoded = encode_shared_run(self.table, run_json, steps_json)
        for max_characters in redaction.TRUNCATION_LIMITS:
            if redaction.fits_in_request(encoded):
                break
            run_json = to_json(redaction.truncate_content(from_json(run_json), max_characters))
            steps = [redaction.truncate_content(step, max_characters) for step in from_json(steps_json)]
            steps_json = to_json(steps)
            encoded = encode_shared_run(self.table, run_json, steps_json, max_characters)
        return encoded

    def _encode_redacted_fields(self, fields: dict[str, Any]) -> bytes:
        if runtime.user_mask:
            payloads = self._mask_payloads(fields)
        else:
            replaced_fields = self._replacer.replace_in_fields(fields)
            payloads = {name: self._redact_payload(payload) for name, payload in replaced_fields.items()}
        other_fields = {name: value for name, value in fields.items() if name not in payloads}
        encoded = redaction.encode_redacted_fields(other_fields, self._shapes_only)
        return to_json(from_json(encoded) | payloads) if payloads else encoded

    def _mask_payloads(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the redacted fields that have messages, and `user_masked` if the output has changed.

        The mask function can depend on a whole payload, so it receives one for every step.
        """
        copier = self._copier = self._copier or _RepeatReplacer(
            MessageTable(encode_value, redaction.MAX_RUN_BYTES), splits_texts=True, masks_texts=False
        )
        payloads = {}
        for name, payload in copier.replace_in_fields(fields).items():
            encoded = copier.table.expand_json(to_json(snapshot_value(payload)))
            masked, is_withheld = redaction.apply_user_mask(from_json(encoded))
            if not is_withheld:
                masked = self._redact_payload(
                    self._replacer.replace_in_fields({name: masked}).get(name, masked)
                )
            payloads[name] = masked
            if name == "output_payload" and from_json(self.table.expand_json(to_json(masked))) != from_json(
                encoded
            ):
                payloads["user_masked"] = True
        return payloads

    def _redact_payload(self, payload: Any) -> Any:
        payload = snapshot_value(payload, _get_max_characters())
        return redaction.convert_to_shape(payload, self.table.marker) if self._shapes_only else payload


class _RepeatReplacer:
    """Finds the messages in a payload. It copies the containers around them, and changes none."""

    def __init__(self, table: MessageTable, splits_texts: bool, masks_texts: bool) -> None:
        self.table, self._splits_texts, self._masks_texts = table, splits_texts, masks_texts

    def replace_in_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return only the fields that now have placeholders."""
        replaced_fields = {}
        for name in STEP_PAYLOAD_FIELDS:
            if (value := fields.get(name)) is None:
                continue
            try:
                if name == "output_payload":
                    replaced = self._replace_output(value)
                elif name == "input_payload" or _has_valid_type(name, value):
                    replaced = self._replace_value(value, name, _MAX_SEARCH_DEPTH)
                else:
                    continue
            except Exception:  # An application's object raised. The copy without sharing records that.
                continue
            if replaced is not value:
                replaced_fields[name] = replaced
        return replaced_fields

    def _replace_output(self, value: Any) -> Any:
        """A model's response and a tool's result usually return in the next call's list of messages."""
        if type(value) is str:
            if len(value) < _MIN_RESULT_CHARS:
                return value
            return self._add_text(value, "") or self.table.add_result(value)
        if _is_single_message(value):
            return self.table.add_message(value)
        return self._replace_value(value, "", _MAX_SEARCH_DEPTH)

    def _replace_value(self, value: Any, key: str, depth: int) -> Any:
        if type(value) is str:
            return (len(value) >= MIN_TEXT_CHARS and self._add_text(value, key)) or value
        if not depth:
            return value
        if isinstance(value, dict):
            return self._replace_members(value, depth - 1)
        if isinstance(value, (list, tuple, deque)):
            return self._replace_items(value, depth - 1)
        if (declared_fields := get_declared_fields(value, mark_hidden=False)) is None:
            return value
        members = dict(declared_fields)
        return value if (replaced := self._replace_members(members, depth - 1)) is members else replaced

    def _replace_members(self, members: dict[Any, Any], depth: int) -> dict[Any, Any]:
        replaced_members = members
        for key, value in list(members.items()) if len(members) <= _MAX_SEARCHED_KEYS else ():
            value_type = type(value)
            if len(value) < MIN_TEXT_CHARS if value_type is str else value_type in _SCALAR_TYPES:
                continue
            if type(key) is not str or _affects_masking(key) or _is_secret_manifest(members):
                continue
            if (replaced := self._replace_value(value, key, depth)) is not value:
                if replaced_members is members:
                    replaced_members = dict(members)
                replaced_members[key] = replaced
        return replaced_members

    def _replace_items(self, items: Any, depth: int) -> Any:
        if not items:
            return items
        if is_message(items[0]):
            placeholder = self.table.add_list(tuple(items))
            return [placeholder] if placeholder else items
        # A string can name a secret that follows it, as in a header pair.
        if len(items) > _MAX_SEARCHED_ITEMS or any(isinstance(item, str) for item in items):
            return items
        replaced_items = [self._replace_value(item, "", depth) for item in items]
        return replaced_items if any(map(is_not, replaced_items, items, strict=True)) else items

    def _add_text(self, text: str, key: str) -> str | None:
        if key in PROMPT_KEYS or key.startswith(_FLATTENED_KEY_PREFIXES):
            return self.table.add_prompt(text)
        if not self._splits_texts or not is_message_json(text):
            return None
        if self._masks_texts and may_contain_secret(text.encode(errors="replace")):
            text = from_json(mask_json(to_json(text)))
        return self.table.add_json_text(text)


def _encode_masked(value: Any, is_builtin: bool) -> bytes:
    return encode_value(value, is_builtin, _get_max_characters())


def _encode_shape(value: Any, _is_builtin: bool) -> bytes:
    return to_json(redaction.convert_to_shape(snapshot_value(value, _get_max_characters())))


def _get_max_characters() -> int:
    """The output of a mask function may be longer than its input."""
    return MAX_VALUE_CHARS * 2 if runtime.user_mask else MAX_VALUE_CHARS


def _is_single_message(value: Any) -> bool:
    if isinstance(value, dict):
        return "role" in value and ("content" in value or is_message(value))
    return hasattr(type(value), "__pydantic_fields__") and is_message(value)


def _has_valid_type(name: str, value: Any) -> bool:
    """An invalid field is moved to the run's metadata, where a reference would not be expanded."""
    return type(value) is str if name == "prompt_text" else isinstance(value, dict)


@lru_cache(maxsize=4096)
def _affects_masking(key: str) -> bool:
    """Whether the value under `key` can be masked differently from the same value in the table."""
    return (
        key in _ENTRY_VALUE_KEYS
        or key.endswith(("id", "Id", "ID", "ids", "Ids", "IDs"))
        or may_contain_secret(to_json({key[-200:].encode(errors="replace").decode(): ""}))
    )


def _is_secret_manifest(members: dict[Any, Any]) -> bool:
    return type(kind := members.get("kind")) is str and kind == "Secret"
