"""Retention, deletion and export of a tenant's data."""

from typing import Annotated, Any, Literal

from pydantic import Field

from aether.wire.decision import DecisionRecord
from aether.wire.experiments import ExportedCase, ExportedDataset, ExportedExperiment, ExportedResult
from aether.wire.feedback import ExportedFeedback
from aether.wire.imports import ExportedApproval, ExportedReplay, ExportedWaivedRules
from aether.wire.response import DocumentedAs, ResponseModel, Timestamp
from aether.wire.run import Run, Score

MAX_RETENTION_DAYS = 36_500

ExportList = Literal[
    "runs",
    "scores",
    "feedback",
    "decisions",
    "approvals",
    "waived_rules",
    "replays",
    "datasets",
    "dataset_cases",
    "experiments",
    "experiment_cases",
    "experiment_results",
]
ExportedRecord = Annotated[
    dict[str, Any],
    DocumentedAs(
        Run
        | Score
        | ExportedFeedback
        | DecisionRecord
        | ExportedApproval
        | ExportedWaivedRules
        | ExportedReplay
        | ExportedDataset
        | ExportedExperiment
        | ExportedCase
        | ExportedResult
    ),
]
"""A record exactly as stored. It is not validated, so that importing it again produces a duplicate."""


class Retention(ResponseModel):
    tenant_id: str
    days: int | None = Field(description="null keeps everything.")


class RetentionPreview(ResponseModel):
    cutoff: Timestamp
    run_count: int = Field(description="Stored runs, earlier attempts included, that began before `cutoff`.")
    is_count_capped: bool
    first_deletion_at: Timestamp | None = Field(description="null if the tenant has no run.")


class DeletionProgress(ResponseModel):
    deleted: int = Field(description="Runs deleted so far.")
    remaining: int = Field(description="1 if the jobs have more to delete, else 0.")
