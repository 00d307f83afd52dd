"""Guardrail policies: their versions, backtests and suggestions."""

from datetime import datetime
from typing import Annotated

from fastapi import Query

from aether.policy_merge import merge_suggestion
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import Time
from aether.wire.guardrails import Backtest, PolicyDocument, PolicyMode, PolicyRule, StoredPolicy
from aether.wire.policy import Policy, parse_policy_json
from aether.wire.response import Page
from aether_ingest.api.auth import AnyCaller, Operator, Viewer
from aether_ingest.api.dependencies import GUARDRAILS_PATH, Db, Paging, RawBody, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.operations import ActorArgument, WorkflowKey, WorkflowPageArguments

router = create_router("guardrails")


class _PutArguments(WorkflowKey, ActorArgument):
    policy: PolicyDocument
    expected_version: int | None


class _GetArguments(WorkflowKey):
    version: int | None


class _SuggestionArguments(WorkflowKey):
    environment: str | None
    until: datetime | None


class _BacktestArguments(_SuggestionArguments):
    policy: PolicyDocument
    since: datetime | None
    runs: int


PUT_POLICY = Operation[_PutArguments, StoredPolicy]("put_policy")
GET_POLICY = Operation[_GetArguments, StoredPolicy]("policy")
LIST_POLICY_VERSIONS = Operation[WorkflowPageArguments, Page[StoredPolicy]]("policy_versions")
LIST_POLICY_RULES = Operation[WorkflowKey, Page[PolicyRule]]("policy_rules")
GET_POLICY_MODE = Operation[WorkflowKey, PolicyMode]("policy_mode")
BACKTEST_POLICY = Operation[_BacktestArguments, Backtest]("backtest")
SUGGEST_POLICY = Operation[_SuggestionArguments, PolicyDocument]("suggest_policy")


def _build_policy_document(policy: Policy, body: bytes, workflow: WorkflowKey) -> PolicyDocument:
    """The policy as it is stored. Raises 422 if `body` repeats a key or names another workflow."""
    try:
        parse_policy_json(body)
    except ValueError as error:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, f"body: {error}") from None
    document = policy.model_dump(mode="json", exclude_none=True)
    for name, path_value in workflow.items():
        if document.setdefault(name, path_value) != path_value:
            message = f"{name}: the policy is for {document[name]!r}, but the path names {path_value!r}"
            raise ApiException(422, ErrorCode.INVALID_REQUEST, message)
    return {"policy_id": workflow["workflow_id"]} | document


@router.put(GUARDRAILS_PATH + "/policy")
def put_policy(
    caller: Operator,
    db: Db,
    workflow: Workflow,
    policy: Policy,
    body: RawBody,
    expected_version: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
) -> JsonResponse[StoredPolicy]:
    """Store a policy as the workflow's next version.

    With `expected_version`, responds with 409 if that is not the current version. 0 means no policy.
    """
    arguments: _PutArguments = {
        **workflow,
        "policy": _build_policy_document(policy, body, workflow),
        "expected_version": expected_version,
        "actor": caller.actor,
    }
    return respond_with(db, PUT_POLICY, arguments)


@router.get(GUARDRAILS_PATH + "/policy")
def get_policy(
    _: Viewer, db: Db, workflow: Workflow, version: int | None = None
) -> JsonResponse[StoredPolicy]:
    """The current policy, or an earlier version, with who stored it and when."""
    return respond_with(db, GET_POLICY, {**workflow, "version": version})


@router.get(GUARDRAILS_PATH + "/versions")
def list_policy_versions(
    _: Viewer, db: Db, workflow: Workflow, paging: Paging
) -> JsonResponse[Page[StoredPolicy]]:
    return respond_with(db, LIST_POLICY_VERSIONS, {**workflow, **paging})


@router.get(GUARDRAILS_PATH + "/rules")
def list_policy_rules(_: Viewer, db: Db, workflow: Workflow) -> JsonResponse[Page[PolicyRule]]:
    """The current policy's rules, by the names that waivers use, with the values that each has learned."""
    return respond_with(db, LIST_POLICY_RULES, workflow)


@router.get(GUARDRAILS_PATH + "/mode")
def get_policy_mode(_: AnyCaller, db: Db, workflow: Workflow) -> JsonResponse[PolicyMode]:
    """The stored policy's mode, or `none`."""
    return respond_with(db, GET_POLICY_MODE, workflow)


@router.post(GUARDRAILS_PATH + "/backtest")
def backtest_policy(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    policy: Policy,
    body: RawBody,
    environment: str | None = None,
    since: Time | None = None,
    until: Time | None = None,
    runs: Annotated[int, Query(ge=1, le=1_000_000)] = 100_000,
) -> JsonResponse[Backtest]:
    """Evaluate a draft policy against the newest stored runs. Nothing is stored."""
    arguments: _BacktestArguments = {
        **workflow,
        "policy": _build_policy_document(policy, body, workflow),
        "environment": environment,
        "since": since,
        "until": until,
        "runs": runs,
    }
    return respond_with(db, BACKTEST_POLICY, arguments)


@router.get(GUARDRAILS_PATH + "/suggestion")
def suggest_policy(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    environment: str | None = None,
    until: Time | None = None,
    fresh: bool = False,
) -> JsonResponse[PolicyDocument]:
    """The stored policy, with rules derived from stable history for what it does not cover.

    With `fresh`, or without a stored policy, only the derived rules, in `warn` mode.
    """
    suggestion = db.execute(SUGGEST_POLICY, {**workflow, "environment": environment, "until": until})
    versions = (
        [] if fresh else db.execute(LIST_POLICY_VERSIONS, {**workflow, "limit": 1, "cursor": None}).items
    )
    return JsonResponse(merge_suggestion(versions[0].to_document(), suggestion) if versions else suggestion)
