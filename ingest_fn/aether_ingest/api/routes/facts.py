"""Reading the knowledge graph."""

from datetime import datetime
from typing import Annotated

from fastapi import Query

from aether.wire.facts import FactPage, Graph, GraphDimension
from aether.wire.fields import Id, Time
from aether_ingest.api.auth import Viewer
from aether_ingest.api.dependencies import WORKFLOW_PATH, Db, Paging, TimeRange, Workflow
from aether_ingest.api.responses import JsonResponse, create_router, respond_with
from aether_ingest.database import Operation
from aether_ingest.evaluators.endpoint import ModelError
from aether_ingest.evaluators.fact_search import find_similar_facts
from aether_ingest.operations import PageArguments, TimeRangeArguments, WorkflowKey

router = create_router("facts")

AsOf = Annotated[Time | None, Query(description="Only facts that were valid at this time")]


class _FactScope(WorkflowKey, TimeRangeArguments):
    environment: str | None
    as_of: datetime | None


class _ListArguments(_FactScope, PageArguments):
    query: str
    dimensions: tuple[str, ...] | None


class _GraphArguments(_FactScope):
    of: GraphDimension
    limit: int


LIST_FACTS = Operation[_ListArguments, FactPage]("facts")
GET_GRAPH = Operation[_GraphArguments, Graph]("graph")


@router.get("/facts")
def list_facts(
    _: Viewer,
    db: Db,
    paging: Paging,
    time_range: TimeRange,
    tenant_id: Id,
    workflow_id: Id,
    query: Annotated[str, Query(max_length=500, description="Words or word prefixes")] = "",
    as_of: AsOf = None,
    environment: Id | None = None,
    dimension: Annotated[tuple[str, ...], Query(max_length=50)] = (),
) -> JsonResponse[FactPage]:
    """The facts extracted from a workflow's runs, ordered by when each first appeared.

    With an embedding model, the facts nearest in meaning to `query` follow, if the first page has room.
    """
    arguments: _ListArguments = {
        "tenant_id": tenant_id,
        "workflow_id": workflow_id,
        "environment": environment,
        "as_of": as_of,
        "query": query.strip(),
        "dimensions": dimension or None,
        **paging,
        **time_range,
    }
    page = db.execute_unvalidated(LIST_FACTS, arguments)
    has_room = not paging["cursor"] and len(page["items"]) < paging["limit"]
    if db.settings.llm_base_url and db.settings.embedding_model and arguments["query"] and has_room:
        listed_ids = {fact["fact_id"] for fact in page["items"]}
        try:
            matches = find_similar_facts(db, arguments, arguments["query"])
            page["items"] += [fact for fact in matches if fact["fact_id"] not in listed_ids]
            del page["items"][paging["limit"] :]
        except ModelError as error:
            page["embedding_error"] = error.detail
    return JsonResponse(page)


@router.get(WORKFLOW_PATH + "/graph")
def get_graph(
    _: Viewer,
    db: Db,
    workflow: Workflow,
    time_range: TimeRange,
    of: GraphDimension = "tool",
    as_of: AsOf = None,
    environment: Annotated[Id | None, Query(description="Defaults to the one with most runs")] = None,
    limit: Annotated[int, Query(ge=1, le=2000, description="The maximum number of edges")] = 500,
) -> JsonResponse[Graph]:
    """The transitions between tools or between actions, with new and vanished ones marked."""
    return respond_with(
        db,
        GET_GRAPH,
        {**workflow, **time_range, "of": of, "as_of": as_of, "environment": environment, "limit": limit},
    )
