"""The direction of each score of a workflow."""

from aether.wire.response import Page
from aether.wire.scores import Direction, ScoreDirection, ScoreDirectionRequest
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, PathId, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.operations import ActorArgument, WorkflowKey

router = create_router("experiments")


class _ScoreKey(WorkflowKey, ActorArgument):
    name: str


class _DirectionArguments(_ScoreKey):
    direction: Direction
    good_labels: list[str]
    bad_labels: list[str]


LIST_DIRECTIONS = Operation[WorkflowKey, Page[ScoreDirection]]("score_directions")
PUT_DIRECTION = Operation[_DirectionArguments, ScoreDirection]("put_score_direction")
DELETE_DIRECTION = Operation[_ScoreKey, ScoreDirection]("delete_score_direction")


@router.get(WORKFLOW_PATH + "/scores")
def list_score_directions(_: Viewer, db: Db, workflow: Workflow) -> JsonResponse[Page[ScoreDirection]]:
    """The direction of each score that has a stored one or is in the newest 1,000 runs, in one page."""
    return respond_with(db, LIST_DIRECTIONS, workflow)


@router.put(WORKFLOW_PATH + "/scores/{name}")
def put_score_direction(
    caller: Operator, db: Db, workflow: Workflow, name: PathId, body: ScoreDirectionRequest
) -> JsonResponse[ScoreDirection]:
    """Say which values of a score are better, for comparisons, experiments and alerts."""
    arguments: _DirectionArguments = {
        **workflow,
        "actor": caller.actor,
        "name": name,
        "direction": body.direction,
        "good_labels": body.good_labels,
        "bad_labels": body.bad_labels,
    }
    return respond_with(db, PUT_DIRECTION, arguments)


@router.delete(WORKFLOW_PATH + "/scores/{name}")
def delete_score_direction(
    caller: Operator, db: Db, workflow: Workflow, name: PathId
) -> JsonResponse[ScoreDirection]:
    """Restore the direction that the score's name implies."""
    return respond_with(db, DELETE_DIRECTION, {**workflow, "actor": caller.actor, "name": name})
