"""Judge the runs that evaluators have sampled. A batch takes at most one model timeout."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, TypedDict

from aether.wire.evaluators import EvaluatorDefinition
from aether.wire.response import EmptyResponse
from aether_ingest.archive.storage import ArchiveError
from aether_ingest.database import Database, Operation
from aether_ingest.evaluators.budget import BudgetError
from aether_ingest.evaluators.endpoint import ModelError
from aether_ingest.evaluators.judge import judge_run
from aether_ingest.evaluators.run_summary import fetch_run
from aether_ingest.operations import WorkflowKey

BATCH_SIZE = 4
_LEASE_MARGIN_SECONDS = 60  # for the database calls around a model call


class _ClaimArguments(TypedDict):
    limit: int
    lease_seconds: float


class _Lease(WorkflowKey):
    id: int
    lease: str
    run_id: str
    definition: EvaluatorDefinition


class _Claim(TypedDict):
    items: list[_Lease]
    has_remaining: bool


class _Outcome(TypedDict, total=False):
    outcome: Literal["scored", "failed", "retryable", "over_budget"]
    value: bool | float | str
    reason: str
    error: str


class _FinishArguments(WorkflowKey, _Outcome):
    name: str
    id: int
    lease: str


CLAIM_EVALUATIONS = Operation[_ClaimArguments, _Claim]("claim_evaluations")
FINISH_EVALUATION = Operation[_FinishArguments, EmptyResponse]("finish_evaluation")


def _compute_outcome(db: Database, workflow: WorkflowKey, item: _Lease, deadline: float) -> _Outcome:
    try:
        if (run := fetch_run(db, workflow, item["run_id"])) is None:
            return {"outcome": "failed", "error": "the run is not stored"}
        judgment = judge_run(db, workflow, item["definition"], run, deadline)
    except ArchiveError as error:
        return {"outcome": "retryable", "error": error.detail}
    except BudgetError as error:
        return {"outcome": "over_budget" if error.is_exhausted else "retryable", "error": error.detail}
    except ModelError as error:
        return {"outcome": "retryable" if error.is_retryable else "failed", "error": error.detail}
    return {"outcome": "scored", "value": judgment.value, "reason": judgment.reason}


def _evaluate_run(db: Database, deadline: float, item: _Lease) -> None:
    workflow = WorkflowKey(tenant_id=item["tenant_id"], workflow_id=item["workflow_id"])
    outcome = _compute_outcome(db, workflow, item, deadline)
    name = item["definition"].name
    db.execute(
        FINISH_EVALUATION, {**workflow, **outcome, "name": name, "id": item["id"], "lease": item["lease"]}
    )


def process_batch(db: Database) -> int:
    """After any model call the result is positive, so that `run_jobs` checks its deadline."""
    if not (db.settings.llm_base_url and db.settings.llm_model):
        return 0
    timeout = db.settings.llm_timeout_seconds
    claim = db.execute(
        CLAIM_EVALUATIONS, {"limit": BATCH_SIZE, "lease_seconds": timeout + _LEASE_MARGIN_SECONDS}
    )
    if claim["items"]:
        with ThreadPoolExecutor(BATCH_SIZE) as pool:
            list(pool.map(partial(_evaluate_run, db, time.monotonic() + timeout), claim["items"]))
    return len(claim["items"]) + claim["has_remaining"]
