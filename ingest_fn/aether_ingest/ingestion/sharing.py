"""Replaces the repeated values of a run with references. The result depends only on the run's content."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from pydantic_core import from_json, to_json

from aether.message_shapes import (
    MIN_SHARED_LENGTH,
    WORKFLOW_KEYS,
    is_message_object,
    is_system_message,
    iterate_contents,
)
from aether.normalization.sharing.references import DEFAULT_MARKER, MEMBER, PARSED_MEMBER, TEXT, VALUES
from aether.normalization.sharing.table import Reference, order_values
from aether.wire.run import Run, StepKind
from aether_ingest.extraction.metrics import measure_payload_bytes
from aether_ingest.ingestion.history_text import is_workflow_piece, split_history_text
from aether_ingest.ingestion.shared_values import SESSION_SCOPE, WORKFLOW_SCOPE, SharedValues

MAX_DEPTH = 5
MAX_WRAPPER_ITEMS = 8
"""A longer list that is not a history is not searched for one."""
MIN_TEXT_LENGTH = 256
MIN_TEXT_PIECES = 3
MIN_REPEATED_TEXT_LENGTH = 500


class EncodedRun(NamedTuple):
    body: bytes
    shared: SharedValues | None
    payload_bytes: int
    """The size of the full payloads."""
    split_texts: list[str]
    """The strings that are stored in pieces."""


def encode_run(run: Run) -> EncodedRun:
    """Serialize `run` with references. Equal messages in its histories become the same object."""
    sharer = _Sharer()
    with sharer.replace_payloads(run):
        if not sharer.slots:
            return EncodedRun(_serialize_run(run), None, measure_payload_bytes(run), [])
        values = order_values(slot.reference for slot in sharer.slots)
        marker, body = DEFAULT_MARKER, sharer.serialize_skeleton(run, DEFAULT_MARKER)
        if body.count(marker.encode()) != len(sharer.slots):
            marker = f"@shared{sha256(body).hexdigest()[:32]}:"  # A body cannot contain its own digest.
            body = sharer.serialize_skeleton(run, marker)
        payload_bytes = measure_payload_bytes(run) + sharer.count_omitted_bytes()
    scopes = [WORKFLOW_SCOPE if value in sharer.workflow_values else SESSION_SCOPE for value in values]
    return EncodedRun(body, SharedValues(marker, values, "".join(scopes)), payload_bytes, sharer.split_texts)


def _serialize_run(run: Run) -> bytes:
    return run.__pydantic_serializer__.to_json(run, exclude_defaults=True, warnings=False)


def _encode_value(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="strings")


def _measure_value(value: Any) -> int:
    """In the encoding of `measure_payload_bytes`, which spells some numbers differently."""
    return len(msgspec.json.encode(value))


class _Replacement(NamedTuple):
    reference: Reference
    expanded_bytes: int


class _Slot(NamedTuple):
    """The position of a reference."""

    container: Any
    key: str | int
    reference: Reference
    expanded_bytes: int


class _Sharer:
    def __init__(self) -> None:
        self.slots: list[_Slot] = []
        self.workflow_values: set[bytes] = set()
        self.split_texts: list[str] = []
        self._payload_slot_count = 0
        self._originals: list[tuple[dict[str, Any], str, Any]] = []
        self._values: dict[bytes, Any] = {}
        self._sizes: dict[bytes, int] = {}
        # Holds only the objects in `_values`, so that no id is reused.
        self._encoded_by_id: dict[int, bytes] = {}
        # By the ids of the items, which the entry keeps in use.
        self._encoded_lists: dict[tuple[int, ...], tuple[bytes, list[Any]]] = {}
        self._encoded_texts: dict[str, bytes] = {}
        self._previous_pieces: list[str] = []
        self._seen_texts: set[str] = set()
        self._contents: dict[str, tuple[bytes, str]] = {}

    @contextmanager
    def replace_payloads(self, run: Run) -> Iterator[None]:
        """Give `run` and its steps copies of their payloads that have slots, until the block ends."""
        # Guardrails read the arguments of a tool from the stored body, without expanding it.
        steps = [vars(step) for step in run.steps if step.kind is not StepKind.TOOL and not step.tool_name]
        for fields in (vars(run), *steps):
            self._replace_field(fields, "input_payload")
        if self.slots:
            self._replace_outputs(run)
        else:
            for fields in steps:
                self._replace_field(fields, "output_payload")
        self._payload_slot_count = len(self.slots)
        for fields in steps:
            if fields["prompt_text"]:
                self._replace_field(fields, "prompt_text")
            if fields["metadata"]:
                self._replace_field(fields, "metadata")
        yield
        for fields, name, original in self._originals:
            fields[name] = original

    def serialize_skeleton(self, run: Run, marker: str) -> bytes:
        for container, key, reference, _ in self.slots:
            container[key] = reference.format_text(marker)
        return _serialize_run(run)

    def count_omitted_bytes(self) -> int:
        slots = self.slots[: self._payload_slot_count]
        return sum([size - len(container[key]) - len('""') for container, key, _, size in slots])

    def _replace_outputs(self, run: Run) -> None:
        # The last answer is in no history of this run, but the session's next run repeats it.
        answer = next(
            (step.output_payload for step in reversed(run.steps) if step.kind is StepKind.LLM), None
        )
        if type(answer) is dict and is_message_object(answer):
            self._add_value(answer)
        for encoded, value in self._values.items():
            if encoded not in self.workflow_values and type(value) is dict:
                for path, text in iterate_contents(value):
                    self._contents.setdefault(text, (encoded, path))
        for step in run.steps:
            is_structured_result = step.kind is StepKind.TOOL and type(step.output_payload) in (dict, list)
            replacement = self._share_result(step.output_payload) if is_structured_result else None
            self._replace_field(vars(step), "output_payload", replacement)
        self._replace_field(vars(run), "output_payload")
        if type(run.input_payload) is str:
            self._replace_field(vars(run), "input_payload")

    def _replace_field(self, fields: dict[str, Any], name: str, replacement: Any = None) -> None:
        if (replacement := replacement or self._share_value(fields[name], name, MAX_DEPTH)) is not None:
            self._originals.append((fields, name, fields[name]))
            self._set_item(fields, name, replacement)

    def _set_item(self, container: Any, key: str | int, replacement: Any) -> None:
        container[key] = replacement
        if type(replacement) is _Replacement:
            self.slots.append(_Slot(container, key, *replacement))

    def _share_value(self, value: Any, key: str | int, remaining_depth: int) -> Any:
        """Return a _Replacement for `value`, or a copy of it that has slots, or None to leave it as it is."""
        value_type = type(value)
        if value_type is not dict and value_type is not list and value_type is not str:
            return None
        if key in WORKFLOW_KEYS and (replacement := self._share_workflow_value(value)):
            return replacement
        if value_type is str:
            return self._share_text(value)
        if value_type is dict:
            if (
                self._contents
                and is_message_object(value)
                and (encoded := _encode_value(value)) in self._values
            ):
                return _Replacement(Reference(VALUES, [encoded]), self._sizes[encoded])
            entries = value.items()
        elif value and (is_message_object(value[0]) or is_message_object(value[-1])):
            return self._share_history(value)
        else:
            entries = enumerate(value) if len(value) <= MAX_WRAPPER_ITEMS else ()
        copy = None
        for name, item in entries if remaining_depth else ():
            item_type = type(item)
            if (
                item_type is dict
                or item_type is list
                or (item_type is str and len(item) >= MIN_SHARED_LENGTH)
            ) and (replacement := self._share_value(item, name, remaining_depth - 1)) is not None:
                copy = copy or value.copy()
                self._set_item(copy, name, replacement)
        return copy

    def _encode_once(self, value: Any) -> bytes:
        if type(value) is not list:
            return self._encoded_by_id.get(id(value)) or _encode_value(value)
        # Expansion gives each step its own list of the same tool definitions.
        if (item_ids := tuple(map(id, value))) not in self._encoded_lists:
            self._encoded_lists[item_ids] = _encode_value(value), value.copy()
        return self._encoded_lists[item_ids][0]

    def _add_value(self, value: Any, encoded: bytes | None = None) -> bytes:
        """Return the table's own bytes object, which compares by identity and has its hash cached."""
        encoded = encoded or _encode_value(value)
        if encoded not in self._values:
            self._values[encoded], self._sizes[encoded] = value, _measure_value(value)
            self._encoded_by_id[id(value)] = encoded
        return self._encoded_by_id[id(self._values[encoded])]

    def _add_text(self, text: str) -> bytes:
        return self._encoded_texts.get(text) or self._encoded_texts.setdefault(text, self._add_value(text))

    def _share_workflow_value(self, value: Any) -> _Replacement | None:
        if type(value) is str and len(value) >= MIN_SHARED_LENGTH:
            encoded = self._add_text(value)
        elif type(value) is not str and len(encoded := self._encode_once(value)) >= MIN_SHARED_LENGTH:
            encoded = self._add_value(value, encoded)
        else:
            return None
        self.workflow_values.add(encoded)
        return _Replacement(Reference(VALUES, [encoded]), self._sizes[encoded])

    def _share_history(self, history: list[Any]) -> list[Any]:
        """An item that is not an object stays in the body, since it can name a secret that follows it."""
        items: list[Any] = []
        start = 0
        for item_type, group in groupby(history, type):
            messages = list(group)
            if item_type is dict:
                items.append(None)
                self._set_item(items, len(items) - 1, self._share_messages(messages))
                history[start : start + len(messages)] = messages
            else:
                items += messages
            start += len(messages)
        return items

    def _share_messages(self, messages: list[dict[str, Any]]) -> _Replacement:
        """Also replace each of `messages` with the first equal message of the run."""
        get_encoded = self._encoded_by_id.get
        sequence = [get_encoded(id(message)) or self._add_value(message) for message in messages]
        messages[:] = map(self._values.__getitem__, sequence)
        for encoded, message in zip(sequence, messages, strict=True):
            if not is_system_message(message):
                break
            self.workflow_values.add(encoded)
        expanded_bytes = sum(map(self._sizes.__getitem__, sequence)) + len(sequence) - 1
        return _Replacement(Reference(VALUES, sequence), expanded_bytes)

    def _share_text(self, text: str) -> _Replacement | None:
        if self._contents and (location := self._contents.get(text)):
            return _Replacement(Reference(MEMBER, [location[0]], location[1]), _measure_value(text))
        if len(text) < MIN_TEXT_LENGTH:
            return None
        if len(pieces := split_history_text(text, self._previous_pieces)) < MIN_TEXT_PIECES:
            return self._share_repeated_text(text)
        self._previous_pieces = pieces
        self.split_texts.append(text)
        get_encoded = self._encoded_texts.get
        sequence = [get_encoded(piece) or self._add_piece(piece) for piece in pieces]
        expanded_bytes = sum(map(self._sizes.__getitem__, sequence)) - len('""') * (len(sequence) - 1)
        return _Replacement(Reference(TEXT, sequence), expanded_bytes)

    def _share_repeated_text(self, text: str) -> _Replacement | None:
        """The first occurrence stays in the body, since most long strings do not repeat."""
        if len(text) < MIN_REPEATED_TEXT_LENGTH or text not in self._seen_texts:
            self._seen_texts.add(text)
            return None
        return _Replacement(Reference(VALUES, [encoded := self._add_text(text)]), self._sizes[encoded])

    def _add_piece(self, piece: str) -> bytes:
        encoded = self._add_text(piece)
        if is_workflow_piece(piece):
            self.workflow_values.add(encoded)
        return encoded

    def _share_result(self, result: Any) -> _Replacement | None:
        """A tool's result is recorded as an object, and sent to the model as JSON text."""
        if result and (location := self._parsed_contents.get(_encode_value(result))):
            return _Replacement(Reference(PARSED_MEMBER, [location[0]], location[1]), _measure_value(result))
        return None

    @cached_property
    def _parsed_contents(self) -> dict[bytes, tuple[bytes, str]]:
        locations = {}
        for text, location in self._contents.items():
            if text.startswith(("{", "[")) and "\n" not in text and "\\u0000" not in text:
                with suppress(ValueError):
                    locations[to_json(from_json(text, allow_inf_nan=False))] = location
        return locations
