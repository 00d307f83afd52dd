"""A run or a session as one conversation."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, TypedDict

from aether.normalization.messages import Message, TranscriptBuilder
from aether.normalization.sharing.expansion import expand_run
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import Time
from aether.wire.history import parse_stored_run
from aether.wire.run import Run
from aether.wire.transcript import TranscriptMessage
from aether_ingest.api.auth import Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, PathId, Workflow
from aether_ingest.api.responses import JsonResponse, create_router
from aether_ingest.archive.reading import resolve_bodies
from aether_ingest.database import Database, Operation
from aether_ingest.errors import ApiException
from aether_ingest.operations import WorkflowKey

router = create_router("runs")

MAX_SESSION_RUNS = 1_000


class _SessionArguments(WorkflowKey):
    session_id: str
    since: datetime | None
    until: datetime | None
    limit: int


class _ContentArguments(WorkflowKey):
    attempt_ids: list[str]


class _StoredAttempt(TypedDict):
    attempt_id: str
    body: dict[str, Any] | None
    """None if the attempt is not stored."""
    marker: str | None
    block_ids: list[int] | None
    slice_starts: list[int] | None
    slice_ends: list[int] | None


class _Contents(TypedDict):
    runs: list[_StoredAttempt]
    blocks: dict[str, list[Any]]


LIST_SESSION_ATTEMPTS = Operation[_SessionArguments, list[str]]("session_attempts")
GET_ATTEMPT_CONTENTS = Operation[_ContentArguments, _Contents]("attempt_contents")


@router.get(WORKFLOW_PATH + "/runs/{run_id}/transcript")
def get_run_transcript(
    _: Viewer, db: Db, workflow: Workflow, run_id: PathId
) -> JsonResponse[list[TranscriptMessage]]:
    """Each message of the run once, oldest first."""
    if not (runs := list(_iterate_runs(db, workflow, [run_id]))):
        raise ApiException(404, ErrorCode.NOT_FOUND, f'run_id: this workflow has no run "{run_id}"')
    return JsonResponse(_build_messages(runs))


@router.get(WORKFLOW_PATH + "/sessions/{session_id}/transcript")
def get_session_transcript(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    session_id: PathId,
    since: Time | None = None,
    until: Time | None = None,
) -> JsonResponse[list[TranscriptMessage]]:
    """Each message of the session's runs once, oldest first. At most 1,000 runs may be in the period."""
    attempt_ids = db.execute(
        LIST_SESSION_ATTEMPTS,
        {**workflow, "session_id": session_id, "since": since, "until": until, "limit": MAX_SESSION_RUNS + 1},
    )
    if len(attempt_ids) > MAX_SESSION_RUNS:
        detail = f"the session has more than {MAX_SESSION_RUNS:,} runs; select a period with since and until"
        raise ApiException(422, ErrorCode.INVALID_REQUEST, detail)
    return JsonResponse(_build_messages(_iterate_runs(db, workflow, attempt_ids)))


def _iterate_runs(db: Database, workflow: WorkflowKey, attempt_ids: list[str]) -> Iterator[tuple[str, Run]]:
    """Yield each attempt that is stored, with its id."""
    while attempt_ids:
        contents = db.execute(GET_ATTEMPT_CONTENTS, {**workflow, "attempt_ids": attempt_ids})
        attempt_ids = attempt_ids[len(contents["runs"]) :]
        bodies = resolve_bodies(db, [attempt["body"] for attempt in contents["runs"]])
        for attempt, body in zip(contents["runs"], bodies, strict=True):
            if body is None:
                continue
            if marker := attempt["marker"]:
                values = _select_values(attempt, contents["blocks"])
                body["steps"] = {"marker": marker, "values": values, "items": body.get("steps", [])}
            yield attempt["attempt_id"], parse_stored_run(expand_run(body, is_stored=True))


def _select_values(attempt: _StoredAttempt, blocks: dict[str, list[Any]]) -> list[Any]:
    """A slice is 1-based and inclusive, as in SQL."""
    slices = zip(
        attempt["block_ids"] or (), attempt["slice_starts"] or (), attempt["slice_ends"] or (), strict=True
    )
    return [value for block_id, start, end in slices for value in blocks[str(block_id)][start - 1 : end]]


def _build_messages(runs: Iterable[tuple[str, Run]]) -> list[Message]:
    builder = TranscriptBuilder()
    for attempt_id, run in runs:
        builder.add_run(run, attempt_id)
    return builder.messages
