"""Index the runs that were stored without previews and a text index, newest first."""

import logging
from typing import Any, TypedDict

from aether.normalization.messages import build_transcript
from aether.normalization.sharing.expansion import expand_run
from aether.wire.history import parse_stored_run
from aether.wire.run import Run
from aether_ingest.archive.reading import resolve_body
from aether_ingest.database import Database, Operation
from aether_ingest.extraction.search_terms import extract_search_terms
from aether_ingest.extraction.text_index import TextIndex, build_text_index
from aether_ingest.operations import NoArguments

log = logging.getLogger("aether.ingest")


class _RunVersion(TypedDict):
    workflow: int
    run_id: str
    version: str


class _UnindexedRun(_RunVersion):
    content: Any


class _IndexedRun(_RunVersion):
    text_index: TextIndex
    terms: list[str]
    """Search terms to add, because earlier versions did not split unsegmented scripts."""


LIST_UNINDEXED_RUNS = Operation[NoArguments, list[_UnindexedRun]]("unindexed_runs")
STORE_RUN_TEXTS = Operation[list[_IndexedRun], int]("store_run_texts")


def _extract_unsegmented_terms(run: Run) -> list[str]:
    return [term for term in extract_search_terms(run) if not term.isascii()]


def _index_run(item: _UnindexedRun) -> _IndexedRun:
    text_index, terms = build_text_index([]), list[str]()
    try:
        if item["content"] is not None:
            run = parse_stored_run(expand_run(item["content"], is_stored=True))
            text_index, terms = build_text_index(build_transcript(run)), _extract_unsegmented_terms(run)
    except Exception:  # The run gets an empty index, so that it does not block the others.
        log.exception("run %s could not be indexed for text search", item["run_id"])
    version: _RunVersion = {
        "workflow": item["workflow"],
        "run_id": item["run_id"],
        "version": item["version"],
    }
    return {**version, "text_index": text_index, "terms": terms}


def process_batch(db: Database) -> int:
    items = db.execute(LIST_UNINDEXED_RUNS, {})
    for item in items:
        item["content"] = resolve_body(db, item["content"])
    return db.execute(STORE_RUN_TEXTS, [_index_run(item) for item in items]) if items else 0
