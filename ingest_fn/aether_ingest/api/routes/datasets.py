"""Datasets, and the routes by which datasets and experiments get and list their cases."""

from typing import Annotated

from pydantic import AfterValidator, TypeAdapter

from aether.wire.datasets import (
    MAX_BATCH_CASES,
    CaseAddition,
    CaseBatch,
    CaseChange,
    CasePage,
    DatasetDefinition,
    DatasetPage,
    DatasetSummary,
    RunSelection,
    StoredCase,
)
from aether.wire.fields import Id
from aether.wire.response import EmptyResponse
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, PathId, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.api.routes.runs import LIST_RUNS, Filters
from aether_ingest.database import Operation
from aether_ingest.experiments import cases, run_cases
from aether_ingest.experiments.cases import CaseKey
from aether_ingest.experiments.collections import (
    CREATE_DATASET,
    CollectionKey,
    CollectionType,
    DeletionArguments,
    NamedKey,
)
from aether_ingest.operations import PageArguments, WorkflowKey

router = create_router("experiments")

DATASETS_PATH = WORKFLOW_PATH + "/datasets"
CASE_PATH = DATASETS_PATH + "/{name}/cases/{case_id}"

_NewName = Annotated[PathId, AfterValidator(TypeAdapter(Id).validate_python)]
"""The name of a collection that the request may create."""


class _ListArguments(WorkflowKey, PageArguments):
    pass


class _CaseListArguments(CollectionKey, PageArguments):
    recordings: bool


LIST_DATASETS = Operation[_ListArguments, DatasetPage]("datasets")
GET_DATASET = Operation[NamedKey, DatasetSummary]("dataset")
DELETE_DATASET = Operation[DeletionArguments, EmptyResponse]("delete_dataset")
LIST_CASES = Operation[_CaseListArguments, CasePage]("cases")
DELETE_CASE = Operation[CaseKey, EmptyResponse]("delete_case")


@router.get(DATASETS_PATH)
def list_datasets(_: Viewer, db: Db, workflow: Workflow, paging: Paging) -> JsonResponse[DatasetPage]:
    """The workflow's datasets, by name."""
    return respond_with(db, LIST_DATASETS, {**workflow, **paging})


@router.post(DATASETS_PATH)
def create_dataset(
    _: Operator, db: Db, workflow: Workflow, body: DatasetDefinition
) -> JsonResponse[DatasetSummary]:
    """Create a dataset, or set the description of the one with this name."""
    return respond_with(db, CREATE_DATASET, {**workflow, "name": body.name, "description": body.description})


@router.get(DATASETS_PATH + "/{name}")
def get_dataset(_: Viewer, db: Db, workflow: Workflow, name: PathId) -> JsonResponse[DatasetSummary]:
    return respond_with(db, GET_DATASET, {**workflow, "name": name})


@router.delete(DATASETS_PATH + "/{name}")
def delete_dataset(caller: Operator, db: Db, workflow: Workflow, name: PathId) -> JsonResponse[EmptyResponse]:
    """Delete a dataset. Experiments keep the cases that they ran."""
    return respond_with(db, DELETE_DATASET, {**workflow, "name": name, "actor": caller.actor})


@router.get(CASE_PATH)
def get_case(
    _: Viewer, db: Db, workflow: Workflow, name: PathId, case_id: PathId
) -> JsonResponse[StoredCase]:
    """One case, with its recording."""
    key: CaseKey = {**workflow, "collection": "dataset", "name": name, "case_id": case_id}
    return respond_with(db, cases.GET_CASE, key)


@router.put(CASE_PATH)
def update_case(
    caller: Operator, db: Db, workflow: Workflow, name: PathId, case_id: PathId, change: CaseChange
) -> JsonResponse[StoredCase]:
    """Change the given keys of a case. Experiments keep the version that they ran."""
    cases.update_case(db, {**workflow, "collection": "dataset", "name": name}, case_id, change)
    return get_case(caller, db, workflow, name, case_id)


@router.delete(CASE_PATH)
def delete_case(
    _: Operator, db: Db, workflow: Workflow, name: PathId, case_id: PathId
) -> JsonResponse[EmptyResponse]:
    return respond_with(
        db, DELETE_CASE, {**workflow, "collection": "dataset", "name": name, "case_id": case_id}
    )


def _add_collection_routes(collection: CollectionType) -> None:
    path = f"{WORKFLOW_PATH}/{collection}s/{{name}}"

    def build_key(workflow: WorkflowKey, name: str) -> CollectionKey:
        return {**workflow, "collection": collection, "name": name}

    @router.get(path + "/cases", name=f"list_{collection}_cases")
    def list_cases(
        _: Viewer, db: Db, workflow: Workflow, name: PathId, paging: Paging, recordings: bool = False
    ) -> JsonResponse[CasePage]:
        """Cases in the order in which they were added. A page of large cases is shorter than `limit`."""
        return respond_with(db, LIST_CASES, {**build_key(workflow, name), **paging, "recordings": recordings})

    @router.post(path + "/cases", name=f"add_{collection}_cases")
    def add_cases(_: Operator, db: Db, workflow: Workflow, name: _NewName, batch: CaseBatch) -> CaseAddition:
        """Add cases, or replace those with the same `case_id`. A dataset is created if necessary."""
        return cases.store_cases(db, build_key(workflow, name), batch.cases)

    @router.post(path + "/runs", name=f"add_{collection}_runs")
    def add_runs(
        _: Operator,
        db: Db,
        workflow: Workflow,
        name: _NewName,
        paging: Paging,
        filters: Filters,
        selection: RunSelection,
    ) -> CaseAddition:
        """Copy runs into cases: `run_ids`, or else one page of the history with these filters."""
        key = build_key(workflow, name)
        if selection.run_ids is not None:
            return run_cases.add_runs(db, key, selection.run_ids, selection)
        paging["limit"] = min(paging["limit"], MAX_BATCH_CASES)
        page = db.execute(LIST_RUNS, {**workflow, **paging, **filters})
        addition = run_cases.add_runs(
            db, key, [run.attempt_id or run.run_id for run in page.items], selection
        )
        addition.next = page.next
        return addition


_add_collection_routes("dataset")
_add_collection_routes("experiment")
