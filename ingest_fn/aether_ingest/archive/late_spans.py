"""Reads the archived runs that late spans extend. Storing such a run returns its content to Postgres."""

import logging
from collections.abc import Iterator

from aether.wire.response import EmptyResponse
from aether_ingest.archive.reading import is_pointer, resolve_body
from aether_ingest.archive.storage import ArchiveError
from aether_ingest.database import Database, Operation
from aether_ingest.operations import ClaimedTrace, TraceLease

log = logging.getLogger("aether.ingest")


class _Postponement(TraceLease):
    delay_seconds: int


POSTPONE_TRACE = Operation[_Postponement, EmptyResponse]("postpone_trace")


def has_archived_run(trace: ClaimedTrace) -> bool:
    return is_pointer(trace["stored"]) or is_pointer(trace["sdk_run"] and trace["sdk_run"]["body"])


def resolve_traces(db: Database, traces: list[ClaimedTrace]) -> Iterator[ClaimedTrace]:
    """Yield each trace with its runs' bodies. After an ArchiveError, the remaining ones are postponed."""
    for index, trace in enumerate(traces):
        try:
            resolved: ClaimedTrace = {**trace, "stored": resolve_body(db, trace["stored"])}
            if sdk_run := trace["sdk_run"]:
                resolved["sdk_run"] = {**sdk_run, "body": resolve_body(db, sdk_run["body"])}
        except ArchiveError as error:
            log.warning("trace %s was postponed: %s", trace["run_id"], error.detail)
            for item in traces[index:]:
                delay_seconds = 60 if item is trace else 10  # one damaged run must not block the others
                lease: TraceLease = {"home": item["home"], "run_id": item["run_id"], "lease": item["lease"]}
                db.execute(POSTPONE_TRACE, {**lease, "delay_seconds": delay_seconds})
            return
        yield resolved
