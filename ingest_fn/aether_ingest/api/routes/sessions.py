"""Listing a workflow's sessions."""

from datetime import datetime

from aether.wire.fields import Time, normalize_id
from aether.wire.sessions import SessionPage
from aether_ingest.api.auth import Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import PageArguments, WorkflowKey

router = create_router("runs")


class _SessionArguments(WorkflowKey, PageArguments):
    since: datetime | None
    until: datetime | None
    user_id: str | None
    session_id: str | None


LIST_SESSIONS = Operation[_SessionArguments, SessionPage]("workflow_sessions")


@router.get(WORKFLOW_PATH + "/sessions")
def list_sessions(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    paging: Paging,
    since: Time | None = None,
    until: Time | None = None,
    user_id: str = "",
    session_id: str = "",
) -> JsonResponse[SessionPage]:
    """The sessions that have a matching run, by the start of the latest. Figures cover the whole session."""
    arguments: _SessionArguments = {
        **workflow,
        **paging,
        "since": since,
        "until": until,
        "user_id": normalize_id(user_id) or None,
        "session_id": normalize_id(session_id) or None,
    }
    return respond_with(db, LIST_SESSIONS, arguments)
