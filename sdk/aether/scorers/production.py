"""Applies scorers to stored production runs."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import islice
from typing import Unpack

from aether.client import ApiError, Client
from aether.normalization.messages import build_transcript, get_opening_and_answer
from aether.scorers.execution import apply_scorers, resolve_scorers
from aether.scorers.protocols import Scorer
from aether.scorers.results import Scoring
from aether.typed_client import DeploymentApi, HistoryFilters, WorkflowApi, iterate_items
from aether.wire.datasets import StoredCase
from aether.wire.error_codes import ErrorCode
from aether.wire.run import Run, Score

_PAGE_SIZE = 200


def score_runs(
    tenant_id: str,
    workflow_id: str,
    scorers: Iterable[Scorer | str],
    *,
    max_runs: int = 100,
    client: Client | None = None,
    **filters: Unpack[HistoryFilters],
) -> dict[str, Scoring]:
    """Score the newest runs that match the filters of `/history`, and store the scores. Needs an admin key.

    Returns each run's scores and errors by attempt id. A run that is deleted meanwhile is omitted.
    """
    scorers_by_name, scorings = resolve_scorers(scorers), {}
    with nullcontext(client) if client else Client() as active_client:
        workflow = WorkflowApi(active_client, tenant_id, workflow_id)
        summaries = iterate_items(workflow.list_runs, limit=min(max_runs, _PAGE_SIZE), **filters)
        for summary in islice(summaries, max_runs):
            attempt_id = summary.attempt_id or summary.run_id
            try:
                run = workflow.get_run(attempt_id).run
            except ApiError as error:
                if error.code != ErrorCode.NOT_FOUND:
                    raise
                continue
            opening, answer = get_opening_and_answer(build_transcript(run))
            case_input = opening if run.input_payload is None else run.input_payload
            case = StoredCase.model_construct(case_id=attempt_id, input=case_input)
            output = (answer or None) if run.output_payload is None else run.output_payload
            scoring = apply_scorers(scorers_by_name, case, output, run=run, client=active_client)
            if _store_scores(active_client, run, scoring):
                scorings[attempt_id] = scoring
    return scorings


def _store_scores(client: Client, run: Run, scoring: Scoring) -> bool:
    """Return false if the run has been deleted."""
    run_key = run.model_dump(include={"tenant_id", "workflow_id", "run_id"})
    scores = [
        Score(
            **run_key,
            run_started_at=run.started_at,
            name=name,
            value=value,
            comment=scoring.reasons.get(name),
        )
        for name, value in scoring.scores.items()
    ]
    rejections = DeploymentApi(client).ingest_batch({"scores": scores}).rejected if scores else []
    for rejection in rejections:
        if rejection.code != ErrorCode.RECORD_DELETED:
            raise ApiError(422, f"a score of run {run.run_id!r}: {rejection.reason}", code=rejection.code)
    return not rejections
