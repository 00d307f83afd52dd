"""Finds the messages, system prompt and tools in a model request's JSON text, without parsing them."""

import re
from contextlib import suppress
from operator import itemgetter
from secrets import token_hex
from typing import Any, NamedTuple

import msgspec
from pydantic_core import to_json

from aether.json_text import sanitize_json
from aether.masking import may_contain_secret
from aether.message_shapes import WORKFLOW_KEYS, is_message_object
from aether_ingest.ingestion.sharing import MAX_DEPTH, MAX_WRAPPER_ITEMS
from aether_ingest.json_parsing import parse_json

ITEMS, VALUE = "items", "value"
MIN_SHARED_BYTES = 1_000
_MAX_WRAPPER_KEYS = 100
_SEARCH_BYTES = 64
_SEPARATOR = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")
_PLACEHOLDER = to_json({"role": token_hex().ljust(MIN_SHARED_BYTES)})
"""A message that no request contains, and whose array is long enough to be a slot."""

type Path = tuple[str | int, ...]

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Slot(NamedTuple):
    kind: str
    """ITEMS if `documents` are the items of the array at `path`, or VALUE for the one value at `path`."""
    path: Path
    documents: list[bytes]


class SplitRequest(NamedTuple):
    remainder: Any
    """The parsed request, with an empty string at each slot."""
    slots: list[Slot]


class RequestSplitter:
    """Splits the requests of one trace, each of which usually extends the previous one's history."""

    def __init__(self) -> None:
        self._remainders: dict[bytes, Any] = {}
        self._history: list[bytes] = []

    def split_request(self, encoded: bytes) -> SplitRequest | None:
        """Return None if there is no slot, or if a masking rule could depend on the keys around one.

        Invalid JSON raises ValueError, RecursionError or ApiException.
        """
        template, slots = self._split_after_history(encoded) or _split_document(encoded)
        if not slots:
            return None
        self._history = next((slot.documents for slot in slots if slot.kind == ITEMS), self._history)
        if (key := msgspec.json.encode(template)) not in self._remainders:
            parsed = parse_json(sanitize_json(key))
            self._remainders[key] = None if may_contain_secret(to_json(parsed)) else parsed
        return None if (remainder := self._remainders[key]) is None else SplitRequest(remainder, slots)

    def _split_after_history(self, encoded: bytes) -> tuple[Any, list[Slot]] | None:
        """Replace the previous history with a placeholder, so that only the new messages are scanned."""
        history = self._history
        if not history or (start := encoded.find(history[0][:_SEARCH_BYTES])) < 0:
            return None
        separator = _SEPARATOR.match(encoded, start + len(history[0]))
        if not separator or not encoded.startswith(repeated := separator[0].join(history), start):
            return None
        with suppress(ValueError):  # The match was inside a string.
            template, slots = _split_document(
                encoded[:start] + _PLACEHOLDER + encoded[start + len(repeated) :]
            )
            for slot in slots:
                if slot.kind == ITEMS and slot.documents[0] == _PLACEHOLDER:
                    slot.documents[:1] = history
                    return template, slots
        return None


def _split_document(encoded: bytes) -> tuple[Any, list[Slot]]:
    slots: list[Slot] = []
    return _extract_slots(encoded, (), slots), slots


def _extract_slots(encoded: bytes, path: Path, slots: list[Slot]) -> Any:
    """Append the slots of `encoded` to `slots`, and return the rest of it for msgspec to encode."""
    if len(encoded) < MIN_SHARED_BYTES or len(path) > MAX_DEPTH:
        return msgspec.Raw(encoded)
    if path and path[-1] in WORKFLOW_KEYS:
        slots.append(Slot(VALUE, path, [encoded]))
        return ""
    if encoded.startswith(b"{"):
        members = _decode_object(encoded)
        if len(members) <= _MAX_WRAPPER_KEYS:
            return {
                key: raw if len(raw) < MIN_SHARED_BYTES else _extract_slots(bytes(raw), (*path, key), slots)
                for key, raw in members.items()
            }
    elif encoded.startswith(b"["):
        items = list(map(bytes, _decode_array(encoded)))
        if _is_history(items):
            slots.append(Slot(ITEMS, path, items))
            return ""
        if len(items) <= MAX_WRAPPER_ITEMS:
            return [_extract_slots(item, (*path, index), slots) for index, item in enumerate(items)]
    return msgspec.Raw(encoded)


def _is_history(items: list[bytes]) -> bool:
    """Masking treats each item separately only in an array of objects."""
    return set(map(itemgetter(0), items)) == {ord("{")} and (
        is_message_object(_decode_object(items[-1])) or is_message_object(_decode_object(items[0]))
    )
