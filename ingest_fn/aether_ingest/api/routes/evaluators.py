"""Evaluators: LLM judges that score a sample of production runs."""

import time
from concurrent.futures import ThreadPoolExecutor

from pydantic_core import from_json, to_json

from aether.masking import mask_json
from aether.wire.error_codes import ErrorCode
from aether.wire.evaluators import (
    TRIAL_RUN_COUNT,
    Evaluation,
    EvaluationState,
    Evaluator,
    EvaluatorDefinition,
    EvaluatorList,
    JudgedRun,
    JudgeModel,
    Judgment,
    JudgmentRequest,
    RetryResult,
)
from aether.wire.history import parse_stored_run
from aether.wire.response import EmptyResponse, Page
from aether_ingest.api.admission import wrap_with_model_admission
from aether_ingest.api.auth import Operator, Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, PathId, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.caller import Caller
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.evaluators.budget import BudgetError, compute_listed_cost
from aether_ingest.evaluators.endpoint import ModelError, require_chat_model
from aether_ingest.evaluators.judge import judge_run
from aether_ingest.evaluators.run_summary import fetch_run
from aether_ingest.operations import PageArguments, TimeRangeArguments, WorkflowKey

router = create_router("evaluators")

EVALUATORS_PATH = WORKFLOW_PATH + "/evaluators"
EVALUATOR_PATH = EVALUATORS_PATH + "/{name}"
TRIAL_CONCURRENCY = 5


class _EvaluatorKey(WorkflowKey):
    name: str


class _ChangeArguments(_EvaluatorKey):
    actor: str


class _DefinitionArguments(_ChangeArguments):
    definition: EvaluatorDefinition


class _SummaryArguments(WorkflowKey, TimeRangeArguments):
    pass


class _ListArguments(_EvaluatorKey, PageArguments, TimeRangeArguments):
    state: EvaluationState | None


class _TrialArguments(WorkflowKey):
    environment: str | None
    limit: int


LIST_EVALUATORS = Operation[_SummaryArguments, EvaluatorList]("evaluators")
GET_EVALUATOR = Operation[_EvaluatorKey, Evaluator]("evaluator")
GET_DEFINITION = Operation[_EvaluatorKey, EvaluatorDefinition]("evaluator_definition")
CREATE_EVALUATOR = Operation[_DefinitionArguments, Evaluator]("create_evaluator")
UPDATE_EVALUATOR = Operation[_DefinitionArguments, Evaluator]("update_evaluator")
DELETE_EVALUATOR = Operation[_ChangeArguments, EmptyResponse]("delete_evaluator")
LIST_EVALUATIONS = Operation[_ListArguments, Page[Evaluation]]("evaluations")
RETRY_EVALUATIONS = Operation[_ChangeArguments, RetryResult]("retry_evaluations")
LIST_TRIAL_RUNS = Operation[_TrialArguments, list[JudgedRun]]("trial_runs")


def _build_change(caller: Caller, workflow: WorkflowKey, name: str) -> _ChangeArguments:
    return {**workflow, "name": name, "actor": caller.actor}


@router.get(EVALUATORS_PATH)
def list_evaluators(_: Viewer, db: Db, workflow: Workflow, time_range: TimeRange) -> EvaluatorList:
    """All of the workflow's evaluators in one page, and the model that they use."""
    evaluators = db.execute(LIST_EVALUATORS, {**workflow, **time_range})
    if model := db.settings.llm_base_url and db.settings.llm_model:
        evaluators.model = JudgeModel(name=model, is_priced=compute_listed_cost(model, 1, 1) is not None)
    return evaluators


@router.post(EVALUATORS_PATH)
def create_evaluator(
    caller: Operator, db: Db, workflow: Workflow, body: EvaluatorDefinition
) -> JsonResponse[Evaluator]:
    """Start scoring a sample of the runs that are assessed from now on."""
    return respond_with(
        db, CREATE_EVALUATOR, {**_build_change(caller, workflow, body.name), "definition": body}
    )


@router.get(EVALUATOR_PATH)
def get_evaluator(_: Viewer, db: Db, workflow: Workflow, name: PathId) -> JsonResponse[Evaluator]:
    """An evaluator with today's spending and its agreement with people's feedback."""
    return respond_with(db, GET_EVALUATOR, {**workflow, "name": name})


@router.put(EVALUATOR_PATH)
def update_evaluator(
    caller: Operator, db: Db, workflow: Workflow, name: PathId, body: EvaluatorDefinition
) -> JsonResponse[Evaluator]:
    """Replace the definition. A new prompt or output type restarts the measurement of agreement."""
    if body.name != name:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, "name: an evaluator cannot be renamed")
    return respond_with(db, UPDATE_EVALUATOR, {**_build_change(caller, workflow, name), "definition": body})


@router.delete(EVALUATOR_PATH)
def delete_evaluator(
    caller: Operator, db: Db, workflow: Workflow, name: PathId
) -> JsonResponse[EmptyResponse]:
    """The scores that it gave stay with their runs."""
    return respond_with(db, DELETE_EVALUATOR, _build_change(caller, workflow, name))


@router.get(EVALUATOR_PATH + "/evaluations")
def list_evaluations(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    name: PathId,
    paging: Paging,
    time_range: TimeRange,
    state: EvaluationState | None = None,
) -> JsonResponse[Page[Evaluation]]:
    """The runs that it sampled, each with its score or its error."""
    return respond_with(
        db, LIST_EVALUATIONS, {**workflow, **paging, **time_range, "name": name, "state": state}
    )


@router.post(EVALUATOR_PATH + "/retries")
def retry_evaluations(
    caller: Operator, db: Db, workflow: Workflow, name: PathId
) -> JsonResponse[RetryResult]:
    """Queue its latest 1,000 failed and skipped runs again."""
    return respond_with(db, RETRY_EVALUATIONS, _build_change(caller, workflow, name))


@router.post(EVALUATOR_PATH + "/judgments")
@wrap_with_model_admission
def create_judgment(_: Operator, db: Db, workflow: Workflow, name: PathId, body: JudgmentRequest) -> Judgment:
    """Apply a saved judge to a run, such as an experiment's. It uses the budget, and stores no score."""
    definition = db.execute(GET_DEFINITION, {**workflow, "name": name})
    deadline = time.monotonic() + db.settings.llm_timeout_seconds
    # As at ingest, because the sender may not be the SDK.
    run = parse_stored_run(from_json(mask_json(body.run.model_dump_json(exclude_unset=True).encode())))
    expected_output = from_json(mask_json(to_json({"output": body.expected_output})))["output"]
    return judge_run(db, workflow, definition, run, deadline, expected_output)


@router.post(WORKFLOW_PATH + "/evaluator-trials")
@wrap_with_model_admission
def try_evaluator(_: Operator, db: Db, workflow: Workflow, body: EvaluatorDefinition) -> Page[JudgedRun]:
    """Judge ten stored runs, first those with feedback. It uses the budget, and stores no score."""
    require_chat_model(db.settings)
    deadline = time.monotonic() + db.settings.llm_timeout_seconds

    def add_judgment(item: JudgedRun) -> None:
        if (run := fetch_run(db, workflow, item.run_id)) is None:
            item.error = "the run was deleted"
            return
        try:
            judgment = judge_run(db, workflow, body, run, deadline)
            item.value, item.reason = judgment.value, judgment.reason
        except (BudgetError, ModelError) as error:
            item.error = error.detail

    items = db.execute(
        LIST_TRIAL_RUNS, {**workflow, "environment": body.environment, "limit": TRIAL_RUN_COUNT}
    )
    with ThreadPoolExecutor(TRIAL_CONCURRENCY) as pool:
        list(pool.map(add_judgment, items))
    return Page[JudgedRun](items=items)
