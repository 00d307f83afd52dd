"""Importing the datasets and experiments of an export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic import ValidationError

from aether.wire.assessment import IngestResult, Rejection
from aether.wire.datasets import SkippedCase
from aether.wire.experiments import (
    ExportedCase,
    ExportedCollection,
    ExportedDataset,
    ExportedExperiment,
    ExportedResult,
)
from aether_ingest.caller import Caller
from aether_ingest.database import Database
from aether_ingest.errors import ApiException
from aether_ingest.experiments import cases, collections, recordings, results
from aether_ingest.experiments.collections import CollectionType, NamedKey

type _Importer = Callable[[Database, NamedKey, Any], list[SkippedCase]]


def _import_dataset(db: Database, key: NamedKey, record: ExportedDataset) -> list[SkippedCase]:
    db.execute(collections.CREATE_DATASET, {**key, "description": record.description})
    return []


def _import_experiment(db: Database, key: NamedKey, record: ExportedExperiment) -> list[SkippedCase]:
    collections.create_experiment(db, key, record, record.created_by, imported_created_at=record.created_at)
    return []


def _import_case(
    collection: CollectionType, db: Database, key: NamedKey, record: ExportedCase
) -> list[SkippedCase]:
    return cases.store_cases(db, {**key, "collection": collection}, [record.case]).skipped


def _import_result(db: Database, key: NamedKey, record: ExportedResult) -> list[SkippedCase]:
    record.result.recorded_scores = record.recorded_scores or {}
    return results.store_results(db, key, [record.result]).skipped


def _import_records(
    list_name: str,
    model: type[ExportedCollection],
    importer: _Importer,
    db: Database,
    caller: Caller,
    records: Sequence[Any],
) -> IngestResult:
    rejected = []
    for index, document in enumerate(records):
        try:
            if isinstance(document, ApiException):
                raise document
            caller.require_role("operator")
            record = model.model_validate(document)
            caller.authorize_tenant(record.tenant_id)
            key: NamedKey = {
                "tenant_id": record.tenant_id,
                "workflow_id": record.workflow_id,
                "name": record.name,
            }
            skipped = importer(db, key, record)
        except (ApiException, ValidationError) as error:
            if isinstance(error, ApiException) and error.status_code >= 500:
                raise
            skipped = [recordings.describe_skipped_case("", error)]
        rejected += [
            Rejection(
                list=list_name, index=index, id=item.case_id or None, reason=item.reason, code=item.code
            )
            for item in skipped
        ]
    return IngestResult(accepted=len(records) - len(rejected), duplicates=0, rejected=rejected)


_IMPORTERS: dict[str, tuple[type[ExportedCollection], _Importer]] = {
    "datasets": (ExportedDataset, _import_dataset),
    "dataset_cases": (ExportedCase, partial(_import_case, "dataset")),
    "experiments": (ExportedExperiment, _import_experiment),
    "experiment_cases": (ExportedCase, partial(_import_case, "experiment")),
    "experiment_results": (ExportedResult, _import_result),
}
COLLECTION_LISTS = {
    name: (model, partial(_import_records, name, model, importer))
    for name, (model, importer) in _IMPORTERS.items()
}
"""The model and the storing function of each list of `/api/ingest`, in storage order."""
