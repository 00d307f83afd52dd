"""Decisions, their replays, and opportunity costs."""

from typing import Annotated, Any, TypedDict
from uuid import uuid4

from fastapi import Depends, Query
from pydantic import ValidationError

from aether.decision_diff import AlternativeNotFoundError, attach_tool_calls, diff_decision
from aether.wire.decision import DecisionRecord, HandlerReplay, ReplayDiff
from aether.wire.error_codes import ErrorCode
from aether.wire.fields import describe_unknown_name, format_validation_error, normalize_id
from aether.wire.response import CountedPage, Page
from aether.wire.stored_decisions import (
    DecisionDetail,
    DecisionListItem,
    DecisionReceipt,
    OpportunityCost,
    ReplayReceipt,
    StoredReplay,
)
from aether_ingest.api.auth import Agent, AgentOrOperator, Viewer
from aether_ingest.api.dependencies import Db, Paging, PathId, RawBody, TimeRange
from aether_ingest.api.openapi import describe_json_body, register_schema
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.api.time_zones import TimeZone
from aether_ingest.archive.reading import resolve_body
from aether_ingest.database import Operation
from aether_ingest.errors import ApiException
from aether_ingest.ingestion import decisions
from aether_ingest.json_parsing import parse_json
from aether_ingest.operations import (
    ActorArgument,
    PageArguments,
    TenantScope,
    TimeRangeArguments,
    WorkflowScopePageArguments,
)

router = create_router("decisions")


class _RangeArguments(WorkflowScopePageArguments, TimeRangeArguments):
    pass


class _RankingArguments(_RangeArguments):
    time_zone: str


class _ListArguments(_RangeArguments):
    run_id: str | None
    name: str | None
    action: str | None


class _DecisionKey(TenantScope):
    decision_id: str


class _DecisionRow(TypedDict):
    decision: dict[str, Any]
    steps: list[dict[str, Any]] | None
    """The steps of the decision's run, if that is stored."""
    archived_run: dict[str, Any] | None
    replays: list[dict[str, Any]]


class _ReplayArguments(_DecisionKey, ActorArgument):
    replay: HandlerReplay


class _ReplayListArguments(_DecisionKey, PageArguments):
    index: int | None


LIST_DECISIONS = Operation[_ListArguments, Page[DecisionListItem]]("decisions")
GET_DECISION = Operation[_DecisionKey, _DecisionRow]("decision")
STORE_REPLAY = Operation[_ReplayArguments, ReplayReceipt]("store_replay")
LIST_REPLAYS = Operation[_ReplayListArguments, CountedPage[StoredReplay]]("replays")
LIST_OPPORTUNITY_COSTS = Operation[_RankingArguments, CountedPage[OpportunityCost]]("opportunity_costs")


@router.post("/decisions", openapi_extra=describe_json_body(register_schema(DecisionRecord)))
def record_decision(caller: Agent, db: Db, body: RawBody) -> JsonResponse[DecisionReceipt]:
    """Commit one decision, in the format that the `nexusobserve` package sends."""
    decision = parse_json(body)
    if not isinstance(decision, dict):
        raise ApiException(422, ErrorCode.INVALID_REQUEST, "body: expected one decision, as an object")
    caller.authorize_tenant(str(decision["tenant_id"]) if decision.get("tenant_id") else None)
    decision.setdefault("decision_id", str(uuid4()))
    result = decisions.store_decisions(db, caller, [decision])
    for rejection in result.rejected:
        status = 409 if rejection.code == ErrorCode.ALREADY_EXISTS else 422
        raise ApiException(status, rejection.code or ErrorCode.INVALID_REQUEST, rejection.reason)
    return JsonResponse(
        {"decision_id": normalize_id(str(decision["decision_id"])), "duplicate": bool(result.duplicates)}
    )


@router.get("/decisions")
def list_decisions(
    caller: Viewer,
    db: Db,
    paging: Paging,
    time_range: TimeRange,
    tenant_id: str | None = None,
    workflow_id: Annotated[str | None, Query(description="Empty for decisions without one")] = None,
    run_id: str | None = None,
    name: str | None = None,
    action: Annotated[str | None, Query(description="The chosen action")] = None,
) -> JsonResponse[Page[DecisionListItem]]:
    """Decisions, newest first, without their replay payloads."""
    arguments: _ListArguments = {
        "tenant_id": caller.authorize_tenant(tenant_id),
        "workflow_id": workflow_id,
        **time_range,
        "run_id": run_id,
        "name": name,
        "action": action,
        **paging,
    }
    return respond_with(db, LIST_DECISIONS, arguments)


def _fetch_decision_row(
    caller: Viewer, db: Db, decision_id: PathId, tenant_id: str | None = None
) -> _DecisionRow:
    row = db.execute(
        GET_DECISION, {"tenant_id": caller.authorize_tenant(tenant_id), "decision_id": decision_id}
    )
    if row["archived_run"]:
        row["steps"] = resolve_body(db, row["archived_run"]).get("steps")
    return row


DecisionRow = Annotated[_DecisionRow, Depends(_fetch_decision_row)]


def _build_decision(row: _DecisionRow) -> DecisionRecord:
    decision = DecisionRecord.model_validate(row["decision"] | {"replays": row["replays"]})
    return attach_tool_calls(decision, row["steps"] or [])


@router.get("/decisions/{decision_id}")
def get_decision(row: DecisionRow) -> JsonResponse[DecisionDetail]:
    """A decision with the tool calls that replay uses, and its latest 20 handler replays."""
    try:
        return JsonResponse(_build_decision(row).model_dump(mode="json"))
    except ValidationError:  # stored under earlier constraints
        return JsonResponse(row["decision"] | {"replays": row["replays"]})


@router.get("/decisions/{decision_id}/replay")
def get_replay_diff(row: DecisionRow, action: str | None = None, index: int | None = None) -> ReplayDiff:
    """Diff the chosen option and a discarded one, from the record. Nothing is executed."""
    decision = _build_decision(row)
    # In a query string that is not percent-encoded, `deny+coupon` is decoded as `deny coupon`.
    action_by_decoded_name = {
        option["action"].replace("+", " "): option["action"] for option in decision.alternatives
    }
    if action is not None and action not in action_by_decoded_name.values():
        action = action_by_decoded_name.get(action, action)
    try:
        return diff_decision(decision, action, index)
    except AlternativeNotFoundError as error:
        if action is None:
            raise ApiException(422, ErrorCode.INVALID_REQUEST, str(error)) from None
        raise ApiException(404, ErrorCode.NOT_FOUND, str(error)) from None


@router.post(
    "/decisions/{decision_id}/replays", openapi_extra=describe_json_body(register_schema(HandlerReplay))
)
def store_replay(
    caller: AgentOrOperator, db: Db, decision_id: PathId, body: RawBody, tenant_id: str | None = None
) -> JsonResponse[ReplayReceipt]:
    """Store a handler's replay of an alternative. It is shown with the decision and affects no baseline."""
    fields = parse_json(body)
    for name in fields if isinstance(fields, dict) else ():
        if name not in HandlerReplay.model_fields:
            message = describe_unknown_name("key", name, HandlerReplay.model_fields)
            raise ApiException(422, ErrorCode.INVALID_REQUEST, message)
    try:
        replay = HandlerReplay.model_validate_json(decisions.encode_and_mask_record(fields))
    except ValidationError as error:
        raise ApiException(422, ErrorCode.INVALID_REQUEST, format_validation_error(error)) from None
    arguments: _ReplayArguments = {
        "tenant_id": caller.authorize_tenant(tenant_id),
        "decision_id": decision_id,
        "replay": replay,
        "actor": caller.actor,
    }
    return respond_with(db, STORE_REPLAY, arguments)


@router.get("/decisions/{decision_id}/replays")
def list_replays(
    caller: Viewer,
    db: Db,
    paging: Paging,
    decision_id: PathId,
    tenant_id: str | None = None,
    index: Annotated[int | None, Query(description="Only the replays of this alternative")] = None,
) -> JsonResponse[CountedPage[StoredReplay]]:
    """A decision's handler replays, newest first."""
    arguments: _ReplayListArguments = {
        "tenant_id": caller.authorize_tenant(tenant_id),
        "decision_id": decision_id,
        "index": index,
        **paging,
    }
    return respond_with(db, LIST_REPLAYS, arguments)


@router.get("/opportunity-costs")
def list_opportunity_costs(
    caller: Viewer,
    db: Db,
    paging: Paging,
    time_range: TimeRange,
    tenant_id: str | None = None,
    workflow_id: str | None = None,
    time_zone: TimeZone = "UTC",
) -> JsonResponse[CountedPage[OpportunityCost]]:
    """The chosen actions, by descending total opportunity cost."""
    arguments: _RankingArguments = {
        "time_zone": time_zone,
        "tenant_id": caller.authorize_tenant(tenant_id),
        "workflow_id": workflow_id,
        **time_range,
        **paging,
    }
    return respond_with(db, LIST_OPPORTUNITY_COSTS, arguments)
