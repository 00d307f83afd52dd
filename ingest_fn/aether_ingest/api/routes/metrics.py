"""The endpoint that Prometheus scrapes."""

from fastapi.responses import PlainTextResponse

from aether_ingest import prometheus
from aether_ingest.api.auth import Viewer
from aether_ingest.api.dependencies import Db
from aether_ingest.api.responses import create_router
from aether_ingest.database import Operation
from aether_ingest.operations import WorkflowScope

router = create_router("system")

GET_METRICS = Operation[WorkflowScope, list[prometheus.WorkflowMetrics]]("metrics")


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(
    caller: Viewer, db: Db, tenant_id: str | None = None, workflow_id: str | None = None
) -> PlainTextResponse:
    """Counters and gauges of every workflow that the key may access, in the Prometheus text format."""
    scope: WorkflowScope = {"tenant_id": caller.authorize_tenant(tenant_id), "workflow_id": workflow_id}
    text = prometheus.format_metrics(db.execute(GET_METRICS, scope))
    return PlainTextResponse(text, media_type=prometheus.CONTENT_TYPE)
