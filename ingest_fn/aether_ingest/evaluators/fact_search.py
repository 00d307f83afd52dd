"""Finds facts by meaning, with the endpoint's embedding model."""

import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import batched
from typing import Any, TypedDict

from aether.wire.facts import Fact
from aether.wire.response import EmptyResponse
from aether_ingest.database import Database, Operation
from aether_ingest.evaluators.endpoint import ModelError, request_embeddings

MAX_MATCHES = 10
TIMEOUT_SECONDS = 5
_BATCH_SIZE = 32  # the default limit of Text Embeddings Inference, the lowest among common servers
_MAX_TEXT_LENGTH = 300


class _UnembeddedFact(TypedDict):
    fact_id: str
    text: str


LIST_UNEMBEDDED_FACTS = Operation[Mapping[str, object], list[_UnembeddedFact]]("unembedded_facts")
STORE_EMBEDDINGS = Operation[Mapping[str, object], EmptyResponse]("store_fact_embeddings")
FIND_SIMILAR_FACTS = Operation[Mapping[str, object], list[Fact]]("similar_facts")


def _prepare_text(text: str) -> str:
    """Embedding models understand `issue refund` better than the identifier `issue_refund`."""
    return text[:_MAX_TEXT_LENGTH].replace("_", " ").replace("`", "")


def find_similar_facts(db: Database, filters: Mapping[str, object], query: str) -> list[dict[str, Any]]:
    """`filters` are those of the search by words. Raises ModelError if `query` cannot be embedded."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    scope = {**filters, "model": db.settings.embedding_model}
    (query_vector,) = request_embeddings(db.settings, [_prepare_text(query)], deadline)
    with suppress(ModelError):  # The next search continues with the facts that remain.
        for facts in batched(db.execute(LIST_UNEMBEDDED_FACTS, scope), _BATCH_SIZE, strict=False):
            vectors = request_embeddings(
                db.settings, [_prepare_text(fact["text"]) for fact in facts], deadline
            )
            vectors_by_id = {fact["fact_id"]: vector for fact, vector in zip(facts, vectors, strict=True)}
            db.execute(STORE_EMBEDDINGS, {**scope, "vectors": vectors_by_id})
    matches: list[dict[str, Any]] = db.execute_unvalidated(
        FIND_SIMILAR_FACTS, {**scope, "vector": query_vector, "limit": MAX_MATCHES}
    )
    return matches
