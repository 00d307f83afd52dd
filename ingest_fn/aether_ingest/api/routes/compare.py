"""Comparing two variants of a workflow, and an experiment with its baseline."""

from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import BaseModel

from aether.wire.comparison import (
    Comparison,
    ComparisonQuery,
    GateOptions,
    GateResult,
    MetricComparison,
    VariantList,
)
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import Time
from aether_ingest.api.auth import Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, PathId, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.gate_result import build_gate_result
from aether_ingest.operations import WorkflowKey

router = create_router("experiments")


class _RangedComparisonQuery(ComparisonQuery):
    since: Time | None = None
    until: Time | None = None


class _ExperimentKey(WorkflowKey):
    name: str


class _ExperimentArguments(_ExperimentKey):
    options: GateOptions


class _ExperimentComparison(BaseModel):
    baseline: str | None
    pending_count: int
    metrics: list[MetricComparison]


GET_GATE_OPTIONS = Operation[_ExperimentKey, GateOptions]("gate_options")
COMPARE_EXPERIMENT = Operation[_ExperimentArguments, _ExperimentComparison]("compare_experiment")
COMPARE_VARIANTS = Operation[dict[str, Any], list[MetricComparison]]("compare")
"""The argument has the fields of WorkflowKey and _RangedComparisonQuery."""
LIST_VARIANTS = Operation[WorkflowKey, VariantList]("variants")


@router.get(WORKFLOW_PATH + "/compare")
def compare_variants(
    _: Viewer, db: Db, workflow: Workflow, query: Annotated[_RangedComparisonQuery, Query()]
) -> Comparison:
    """Compare variant b with variant a on outcomes and behaviour, and decide whether b passes the gate."""
    metrics = db.execute(COMPARE_VARIANTS, {**workflow, **query.model_dump()})
    result = build_gate_result(query.a, query.b, query, metrics)
    for parameter, variant, run_count in (("a", query.a, result.runs_a), ("b", query.b, result.runs_b)):
        if not run_count:
            message = f"{parameter}: no run has the {query.by} {variant!r} and not the other"
            message += " in this time range" if query.since or query.until else ""
            raise ApiException(404, ErrorCode.NOT_FOUND, message)
    return Comparison.model_validate(query.model_dump(exclude={"since", "until"}) | dict(result))


@router.get(WORKFLOW_PATH + "/experiments/{name}/comparison")
def compare_experiment(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    name: PathId,
    query: Annotated[GateOptions, Query()],
    request: Request,
) -> GateResult:
    """Decide whether an experiment passes the gate. An absent option is that in its `gate_options`."""
    overrides = query.model_dump(include=set(request.query_params))
    options = db.execute(GET_GATE_OPTIONS, {**workflow, "name": name}).model_copy(update=overrides)
    comparison = db.execute(COMPARE_EXPERIMENT, {**workflow, "name": name, "options": options})
    return build_gate_result(comparison.baseline, name, options, comparison.metrics, comparison.pending_count)


@router.get(WORKFLOW_PATH + "/variants")
def list_variants(_: Viewer, db: Db, workflow: Workflow) -> JsonResponse[VariantList]:
    """The versions, models, prompts, environments and tags among the newest 5,000 runs."""
    return respond_with(db, LIST_VARIANTS, workflow)
