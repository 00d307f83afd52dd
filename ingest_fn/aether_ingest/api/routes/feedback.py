"""People's feedback on runs. The author is always the authenticated caller."""

from pydantic_core import from_json, to_json

from aether.masking import mask_json
from aether.wire.feedback import Feedback, FeedbackRequest
from aether.wire.response import EmptyResponse, Page
from aether.wire.run import ScoreValue
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, PathId, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import RunKey

router = create_router("runs")

FEEDBACK_PATH = WORKFLOW_PATH + "/runs/{run_id}/feedback"


class _FeedbackKey(RunKey):
    author: str


class _FeedbackArguments(_FeedbackKey):
    author_name: str
    scores: dict[str, ScoreValue]
    comment: str | None


LIST_FEEDBACK = Operation[RunKey, Page[Feedback]]("feedback")
PUT_FEEDBACK = Operation[_FeedbackArguments, Feedback]("put_feedback")
DELETE_FEEDBACK = Operation[_FeedbackKey, EmptyResponse]("delete_feedback")


@router.get(FEEDBACK_PATH)
def list_feedback(_: Viewer, db: Db, workflow: Workflow, run_id: PathId) -> JsonResponse[Page[Feedback]]:
    """Everyone's feedback on the run, in one page."""
    return respond_with(db, LIST_FEEDBACK, {**workflow, "run_id": run_id})


@router.put(FEEDBACK_PATH)
def put_feedback(
    caller: Operator, db: Db, workflow: Workflow, run_id: PathId, body: FeedbackRequest
) -> JsonResponse[Feedback]:
    """Give feedback. It replaces the caller's previous feedback on the run, and no one else's."""
    # With a run_id it is masked as a record, in which a score's name does not denote a secret.
    masked = from_json(mask_json(to_json({"run_id": run_id, **body.model_dump()})))
    arguments: _FeedbackArguments = {
        **workflow,
        "run_id": run_id,
        "author": caller.username,
        "author_name": caller.name,
        "scores": masked["scores"],
        "comment": masked["comment"],
    }
    return respond_with(db, PUT_FEEDBACK, arguments)


@router.delete(FEEDBACK_PATH)
def delete_feedback(
    caller: Operator, db: Db, workflow: Workflow, run_id: PathId
) -> JsonResponse[EmptyResponse]:
    """Withdraw the caller's feedback on the run."""
    return respond_with(db, DELETE_FEEDBACK, {**workflow, "run_id": run_id, "author": caller.username})
