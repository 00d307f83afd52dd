"""The title of a page that belongs to one workflow."""

from aether.wire.workflows import WorkflowSummary
from aether_dashboard.components.markup import build_badge, build_link, render_title
from aether_dashboard.urls import build_url


def render_workflow_title(workflow: WorkflowSummary, title: str, subtitle: str | None = None) -> None:
    breadcrumbs = [
        workflow.tenant_id,
        " / ",
        build_link(workflow.workflow_id, build_url("workflow", workflow)),
    ]
    render_title(
        title, workflow.simulated and build_badge("simulated"), breadcrumbs=breadcrumbs, subtitle=subtitle
    )
