"""Masks the values that spans repeat, once each, also when the spans arrive in separate requests."""

from hashlib import sha256

from msgspec import Raw
from pydantic_core import from_json, to_json

from aether.json_text import sanitize_json
from aether.limits import MAX_NESTING
from aether.masking import mask_json, may_contain_secret
from aether_ingest.history_parsing import parse_with_nesting_limit
from aether_ingest.ingestion.history_text import split_history_text
from aether_ingest.json_parsing import parse_json

DIGEST_LENGTH = 16
"""In hexadecimal digits. A digest has to be unique only within one trace."""
MAX_CACHED_HASHES = 20_000

# The tenant and SHA-256 of recent documents that are valid and have no secret. With the tenant in the key,
# response times reveal nothing about another tenant's content.
_unmasked_hashes: set[tuple[str, str]] = set()


class MaskedValues:
    """The values of one trace part. Each method returns the concatenated digests of what it added."""

    def __init__(self, tenant_id: str) -> None:
        self.encoded_values: dict[str, Raw] = {}
        self._tenant_id = tenant_id
        self._digests: dict[bytes | str, str] = {}
        self._previous_pieces: list[str] = []

    def add_documents(self, documents: list[bytes]) -> str:
        """Raises ValueError or ApiException if a document is invalid JSON, or nested too deeply."""
        get_digest = self._digests.get
        return "".join([get_digest(document) or self._add_document(document) for document in documents])

    def add_text(self, text: str) -> str:
        """Add the pieces of `text`. It is masked before it is split, because a secret can span two pieces."""
        if (digests := self._digests.get(text)) is None:
            masked_text = _mask_value(text) if may_contain_secret(text.encode()) else text
            if pieces := split_history_text(masked_text, self._previous_pieces):
                self._previous_pieces = pieces
            digests = "".join([self._add_masked(to_json(piece)) for piece in pieces or [masked_text]])
            self._digests[text] = digests
        return digests

    def _add_document(self, document: bytes) -> str:
        masked, key = document, (self._tenant_id, sha256(document).hexdigest())
        if key not in _unmasked_hashes and (masked := _mask_document(document)) is document:
            if len(_unmasked_hashes) >= MAX_CACHED_HASHES:
                _unmasked_hashes.clear()
            _unmasked_hashes.add(key)
        digest = self._digests[document] = self._add_masked(masked, key[1] if masked is document else None)
        return digest

    def _add_masked(self, encoded: bytes, known_hash: str | None = None) -> str:
        digest = (known_hash or sha256(encoded).hexdigest())[:DIGEST_LENGTH]
        self.encoded_values[digest] = Raw(encoded)
        return digest


def _mask_value[Value](value: Value) -> Value:
    """`mask_json` exempts some keys of a top-level object, so `value` is wrapped in another."""
    encoded = to_json({"v": value}, inf_nan_mode="strings")
    masked = mask_json(encoded)
    return value if masked is encoded else from_json(sanitize_json(masked))["v"]


def _mask_document(document: bytes) -> bytes:
    """Return `document` itself if it has no secret."""
    try:
        value = parse_with_nesting_limit(document, MAX_NESTING)
    except ValueError:  # a lone surrogate
        value = parse_json(sanitize_json(document))
    if not may_contain_secret(document) or (masked := _mask_value(value)) is value:
        return document
    return to_json(masked, inf_nan_mode="strings")
