"""Naming and creating collections. A collection of cases is a dataset or an experiment."""

from datetime import datetime
from typing import Any, Literal

from aether.wire.datasets import DatasetSummary
from aether.wire.experiments import Experiment, ExperimentDefinition
from aether_ingest.database import Database, Operation
from aether_ingest.experiments.recordings import mask_fields
from aether_ingest.operations import ActorArgument, WorkflowKey

type CollectionType = Literal["dataset", "experiment"]


class NamedKey(WorkflowKey):
    name: str


class CollectionKey(NamedKey):
    collection: CollectionType


class DeletionArguments(NamedKey, ActorArgument):
    pass


class _DatasetArguments(NamedKey):
    description: str | None


class _ExperimentArguments(NamedKey):
    dataset: str | None
    baseline: str | None
    trials: int
    metadata: dict[str, Any]
    gate_options: dict[str, Any]
    restart: bool
    staged_name: str | None
    created_by: str | None
    created_at: datetime | None


CREATE_DATASET = Operation[_DatasetArguments, DatasetSummary]("create_dataset")
CREATE_EXPERIMENT = Operation[_ExperimentArguments, Experiment]("create_experiment")


def create_experiment(
    db: Database,
    workflow: WorkflowKey,
    definition: ExperimentDefinition,
    created_by: str | None,
    *,
    restart: bool = False,
    staged_name: str | None = None,
    imported_created_at: datetime | None = None,
) -> Experiment:
    """With `imported_created_at`, the dataset's cases are not copied: the import has the experiment's own."""
    arguments: _ExperimentArguments = {
        **workflow,
        "name": definition.name,
        "dataset": definition.dataset,
        "baseline": definition.baseline,
        "trials": definition.trials,
        "metadata": mask_fields({"metadata": definition.metadata})["metadata"],
        "gate_options": definition.gate_options.model_dump(exclude_defaults=True),
        "restart": restart,
        "staged_name": staged_name,
        "created_by": created_by,
        "created_at": imported_created_at,
    }
    return db.execute(CREATE_EXPERIMENT, arguments)
