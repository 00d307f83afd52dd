"""Experiments and their results. Their runs are stored apart from production runs."""

from typing import Annotated

from fastapi import Query

from aether.wire.experiments import (
    MAX_TRIALS,
    CaseComparisonPage,
    CaseDetail,
    ChangeKind,
    Experiment,
    ExperimentDefinition,
    ExperimentPage,
    ResultAddition,
    ResultBatch,
    StoredResult,
)
from aether.wire.fields import Id
from aether.wire.response import EmptyResponse, Page
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, PathId, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.experiments import collections, results
from aether_ingest.experiments.collections import DeletionArguments, NamedKey
from aether_ingest.operations import PageArguments, TimeRangeArguments, WorkflowKey

router = create_router("experiments")

EXPERIMENTS_PATH = WORKFLOW_PATH + "/experiments"


class _ListArguments(WorkflowKey, PageArguments, TimeRangeArguments):
    dataset: str | None


class _ResultListArguments(NamedKey, PageArguments):
    pass


class _ChangeListArguments(_ResultListArguments):
    outcome: ChangeKind | None


class _CaseDetailArguments(NamedKey):
    case_id: str
    trial: int


LIST_EXPERIMENTS = Operation[_ListArguments, ExperimentPage]("experiments")
GET_EXPERIMENT = Operation[NamedKey, Experiment]("experiment")
DELETE_EXPERIMENT = Operation[DeletionArguments, EmptyResponse]("delete_experiment")
LIST_RESULTS = Operation[_ResultListArguments, Page[StoredResult]]("results")
LIST_CASE_CHANGES = Operation[_ChangeListArguments, CaseComparisonPage]("case_changes")
GET_CASE_DETAIL = Operation[_CaseDetailArguments, CaseDetail]("case_detail")


@router.get(EXPERIMENTS_PATH)
def list_experiments(
    _: Viewer, db: Db, workflow: Workflow, paging: Paging, time_range: TimeRange, dataset: str | None = None
) -> JsonResponse[ExperimentPage]:
    return respond_with(db, LIST_EXPERIMENTS, {**workflow, **paging, **time_range, "dataset": dataset})


@router.post(EXPERIMENTS_PATH)
def create_experiment(
    caller: Operator,
    db: Db,
    workflow: Workflow,
    definition: ExperimentDefinition,
    restart: bool = False,
    staged_name: Id | None = None,
) -> Experiment:
    """Create an experiment. An existing one keeps its cases and results, unless `restart` is true.

    The experiment `staged_name` replaces an existing one atomically, and takes its name.
    """
    return collections.create_experiment(
        db, workflow, definition, caller.actor, restart=restart, staged_name=staged_name
    )


@router.get(EXPERIMENTS_PATH + "/{name}")
def get_experiment(_: Viewer, db: Db, workflow: Workflow, name: PathId) -> JsonResponse[Experiment]:
    return respond_with(db, GET_EXPERIMENT, {**workflow, "name": name})


@router.delete(EXPERIMENTS_PATH + "/{name}")
def delete_experiment(
    caller: Operator, db: Db, workflow: Workflow, name: PathId
) -> JsonResponse[EmptyResponse]:
    """Delete an experiment, unless it is the baseline of another."""
    return respond_with(db, DELETE_EXPERIMENT, {**workflow, "name": name, "actor": caller.actor})


@router.post(EXPERIMENTS_PATH + "/{name}/results")
def add_results(_: Operator, db: Db, workflow: Workflow, name: PathId, batch: ResultBatch) -> ResultAddition:
    """Store results. Each replaces the one with the same `case_id` and `trial`."""
    return results.store_results(db, {**workflow, "name": name}, batch.results)


@router.get(EXPERIMENTS_PATH + "/{name}/results")
def list_results(
    _: Viewer, db: Db, workflow: Workflow, name: PathId, paging: Paging
) -> JsonResponse[Page[StoredResult]]:
    """Results by case and trial, without their recordings."""
    return respond_with(db, LIST_RESULTS, {**workflow, "name": name, **paging})


@router.get(EXPERIMENTS_PATH + "/{name}/changes")
def list_case_comparisons(
    _: Viewer, db: Db, workflow: Workflow, name: PathId, paging: Paging, outcome: ChangeKind | None = None
) -> JsonResponse[CaseComparisonPage]:
    """Each case against the baseline, with the largest regression first."""
    return respond_with(db, LIST_CASE_CHANGES, {**workflow, "name": name, **paging, "outcome": outcome})


@router.get(EXPERIMENTS_PATH + "/{name}/cases/{case_id}")
def get_case_detail(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    name: PathId,
    case_id: PathId,
    trial: Annotated[int, Query(ge=0, lt=MAX_TRIALS)] = 0,
) -> JsonResponse[CaseDetail]:
    """A case as the experiment ran it, with both sides' results. Those of `trial` have their recordings."""
    return respond_with(db, GET_CASE_DETAIL, {**workflow, "name": name, "case_id": case_id, "trial": trial})
