"""Facts and the transition graph of a workflow."""

from typing import Annotated, Literal

from pydantic import Field

from aether.wire.response import Page, ResponseModel, Timestamp

FactState = Literal["new", "established", "vanished"]
GraphDimension = Literal["tool", "action"]
CountedInRange = Annotated[
    bool, Field(description="Each `run_count` covers the time range, which has at most 10,000 runs.")
]


class FactHistory(ResponseModel):
    run_count: int
    first_seen: Timestamp
    last_seen: Timestamp
    valid_until: Timestamp | None = Field(description="`last_seen` once the state is `vanished`.")
    state: FactState
    first_run_id: str | None


class Fact(FactHistory):
    tenant_id: str
    workflow_id: str
    environment: str
    fact_id: str
    dimension: str
    subject: str
    value: str
    fact: str = Field(description="The fact as a sentence.")
    step_id: str | None
    cursor: str
    similarity: float | None = Field(None, description="Only for a fact that matched by meaning, not words.")


class FactPage(Page[Fact]):
    counted_in_range: CountedInRange = False
    embedding_error: str | None = Field(None, description="Why only words were matched, if the model failed.")


class GraphNode(FactHistory):
    id: str


class GraphEdge(FactHistory):
    source: str
    target: str


class Graph(ResponseModel):
    environment: str | None
    of: GraphDimension
    runs: int
    counted_in_range: CountedInRange = False
    truncated: bool = Field(description="The graph has more edges than `limit`.")
    nodes: list[GraphNode]
    edges: list[GraphEdge]
