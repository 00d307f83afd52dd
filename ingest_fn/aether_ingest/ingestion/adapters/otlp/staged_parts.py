"""The staged form of a trace part, in which repeated content is replaced with references to masked values.

A reference is `[kind, path, digests]`. It is kept outside the spans, so no attribute can be mistaken for one.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from pydantic_core import to_json

from aether.json_text import sanitize_json
from aether.masking import mask_json, may_contain_secret
from aether.normalization.spans import conventions
from aether.normalization.spans.span import Attributes, Span
from aether_ingest.errors import ApiException
from aether_ingest.ingestion.adapters.otlp.decoding import TracePart
from aether_ingest.ingestion.adapters.otlp.masked_values import DIGEST_LENGTH, MaskedValues
from aether_ingest.ingestion.adapters.otlp.request_splitting import (
    ITEMS,
    MIN_SHARED_BYTES,
    Path,
    RequestSplitter,
)

TEXT, ATTRIBUTES = "text", "attributes"
_FLATTENED_ITEM = re.compile(r"(?:llm\.(?:input_messages|tools|request\.functions)|gen_ai\.prompt)\.[0-9]+\.")
_MIN_FLATTENED_ATTRIBUTES = 12


class StagedPart(NamedTuple):
    body: bytes
    digest: str
    value_digests: list[str]
    values: bytes
    """A JSON object of the masked values by digest, on one line."""
    expanded_bytes: int


class _FlattenedItem(NamedTuple):
    pairs: list[tuple[str, Any]]
    digest: str
    size_bytes: int


def encode_part(part: TracePart, tenant_id: str) -> StagedPart:
    """Mask and serialize `part`, whose attributes are modified. Each distinct value is masked once."""
    sharer = _AttributeSharer(tenant_id)
    for path, attributes, input_name in _iterate_attribute_sets(part):
        sharer.share_attributes(path, attributes, input_name)
    document: dict[str, Any] = dict(part)
    if sharer.references:
        # A function that predates references fails on the missing keys, and so keeps the spans staged.
        document["origin"] = {name: document.pop(name) for name in ("trace_id", "resource")}
    body = sanitize_json(mask_json(to_json(document, inf_nan_mode="strings")))
    if sharer.references:  # They are exempt from masking, because a digest can look like a card number.
        body = b'%b,"references":%b}' % (body[:-1], sanitize_json(to_json(sharer.references)))
    digest = sha256(body).hexdigest()[:32]
    values = sharer.values.encoded_values
    values_line = sanitize_json(msgspec.json.encode(values)).replace(b"\n", b" ")
    return StagedPart(body, digest, list(values), values_line, len(body) + sharer.expanded_bytes)


def expand_parts(bodies: list[Any], value_blocks: list[dict[str, Any]]) -> list[TracePart]:
    """Resolve the references of `bodies` in place. A repeated message or text becomes the same object."""
    values_by_digest = {digest: value for block in value_blocks for digest, value in block.items()}
    texts_by_digests: dict[str, str] = {}
    for body in bodies:
        body |= body.pop("origin", {})
        for kind, (*parent_path, key), digests in body.pop("references", ()):
            parent = body
            for parent_key in parent_path:
                parent = parent[parent_key]
            starts = range(0, len(digests), DIGEST_LENGTH)
            values = [values_by_digest[digests[start : start + DIGEST_LENGTH]] for start in starts]
            if kind == ATTRIBUTES:
                for attributes in values:
                    parent[key] |= attributes
            elif kind == TEXT:
                parent[key] = texts_by_digests.get(digests) or texts_by_digests.setdefault(
                    digests, "".join(values)
                )
            else:
                parent[key] = values if kind == ITEMS else values[0]
    return bodies


def _iterate_attribute_sets(part: TracePart) -> Iterator[tuple[Path, Attributes, str | None]]:
    for span_index, span in enumerate(part["spans"]):
        yield ("spans", span_index, "attributes"), span["attributes"], _find_input_name(span)
        for index, event in enumerate(span["events"]):
            yield ("spans", span_index, "events", index, "attributes"), event["attributes"], None
    for index, log_event in enumerate(part.get("log_events", ())):
        yield ("log_events", index, "attributes"), log_event["attributes"], None


def _find_input_name(span: Span) -> str | None:
    """Return the attribute that assembly parses as the step's input. Any other must keep its exact text."""
    attributes = span["attributes"]
    if not attributes.keys().isdisjoint(conventions.TOOL_ARGUMENTS) or any(
        event["name"] == conventions.DETAILS_EVENT for event in span["events"]
    ):
        return None
    return next(filter(attributes.__contains__, conventions.INPUT), None)


def _can_mask_separately(name: str) -> bool:
    """A masking rule that depends on the other keys of an object applies only to names without a dot."""
    return ("." in name or name == "content") and not may_contain_secret(to_json({name: ""}))


class _AttributeSharer:
    def __init__(self, tenant_id: str) -> None:
        self.values = MaskedValues(tenant_id)
        self.references: list[tuple[str, Path, str]] = []
        self.expanded_bytes = 0
        self._splitter = RequestSplitter()
        self._flattened_items: dict[str, _FlattenedItem] = {}
        """By the name of the first attribute."""

    def share_attributes(self, path: Path, attributes: Attributes, input_name: str | None) -> None:
        if len(attributes) >= _MIN_FLATTENED_ATTRIBUTES:
            self._share_flattened_lists(path, attributes)
        for name, value in attributes.items():
            if type(value) is str:
                if len(value) >= MIN_SHARED_BYTES and _can_mask_separately(name):
                    request = (
                        self._share_request((*path, name), value.encode()) if name == input_name else None
                    )
                    attributes[name] = request[0] if request else self._share_text((*path, name), value)
            elif type(value) is list and name in conventions.INPUT:
                encoded = to_json(value, inf_nan_mode="strings")
                if request := self._share_request((*path, name), encoded):
                    attributes[name] = request[0]

    def _share_request(self, path: Path, encoded: bytes) -> tuple[Any] | None:
        """Return what remains of a JSON document without its messages, or None if it cannot be split."""
        with suppress(ValueError, RecursionError, ApiException):
            if split := self._splitter.split_request(encoded):
                self.references += [
                    (kind, (*path, *slot_path), self.values.add_documents(documents))
                    for kind, slot_path, documents in split.slots
                ]
                self.expanded_bytes += len(encoded)
                return (split.remainder,)
        return None

    def _share_text(self, path: Path, text: str) -> str:
        """Return what remains in place of `text`."""
        self.references.append((TEXT, path, self.values.add_text(text)))
        self.expanded_bytes += len(text)
        return ""

    def _share_flattened_lists(self, path: Path, attributes: Attributes) -> None:
        """Make one value of the attributes of each list item, such as `llm.input_messages.3.`."""
        names = list(filter(_FLATTENED_ITEM.match, attributes))
        pairs = list(zip(names, map(attributes.pop, names), strict=True))
        start, digests = 0, []
        while start < len(pairs):
            item = self._flattened_items.get(names[start])
            if item is None or pairs[start : start + len(item.pairs)] != item.pairs:
                item = self._flattened_items[names[start]] = self._add_flattened_item(pairs, start)
            digests.append(item.digest)
            start += len(item.pairs)
            self.expanded_bytes += item.size_bytes
        if digests:
            self.references.append((ATTRIBUTES, path, "".join(digests)))

    def _add_flattened_item(self, pairs: list[tuple[str, Any]], start: int) -> _FlattenedItem:
        prefix, end = _FLATTENED_ITEM.findall(pairs[start][0])[0], start + 1
        while end < len(pairs) and pairs[end][0].startswith(prefix):
            end += 1
        encoded = to_json(dict(pairs[start:end]), inf_nan_mode="strings")
        return _FlattenedItem(pairs[start:end], self.values.add_documents([encoded]), len(encoded))
