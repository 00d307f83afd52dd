"""What the pages of datasets and experiments share: API clients, titles, navigation and a case's fields."""

from collections.abc import Iterator
from contextlib import contextmanager

from markupsafe import Markup

from aether.client import ApiError
from aether.typed_client import DatasetApi, ExperimentApi
from aether.wire.datasets import StoredCase
from aether.wire.error_codes import ErrorCode
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import (
    build_empty_state,
    build_link,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.payloads import MAX_CHARACTERS, build_labeled_value
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_run_url, build_url, open_query

RETENTION_NOTE = "A case is a copy: retention does not delete it, but deleting its run or its user does."
_LIST_LABELS = {"datasets": "Datasets", "experiment_list": "Experiments"}


def create_dataset_api(context: PageContext) -> DatasetApi:
    return DatasetApi(context.api.client, context.workflow.tenant_id, context.workflow.workflow_id)


def create_experiment_api(context: PageContext) -> ExperimentApi:
    return ExperimentApi(context.api.client, context.workflow.tenant_id, context.workflow.workflow_id)


def render_item_title(
    context: PageContext, list_view: str, title: str, *parents: Markup, subtitle: object = None
) -> None:
    workflow = context.workflow
    links = [build_link(_LIST_LABELS[list_view], build_url(list_view, workflow)), *parents]
    breadcrumbs = [
        build_link(workflow.workflow_id, build_url("workflow", workflow)),
        [(" / ", link) for link in links],
    ]
    render_title(title, breadcrumbs=breadcrumbs, subtitle=subtitle)


@contextmanager
def report_missing_item(context: PageContext, noun: str, list_view: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code != ErrorCode.NOT_FOUND:
            raise
        link = build_link(f"Go to {_LIST_LABELS[list_view]}", build_url(list_view, context.workflow))
        render_html(build_empty_state(f"There is no such {noun}", "It may have been deleted. ", link))


def open_view(context: PageContext, view: str, **query: str) -> None:
    workflow = context.workflow
    open_query({"view": view, "tenant_id": workflow.tenant_id, "workflow_id": workflow.workflow_id, **query})


def build_case_origin(context: PageContext, case: StoredCase) -> Markup:
    if case.source is None:
        return build_tag("span", "This case has no recording.")
    run_id, earlier_count = case.source.run_ids[-1], len(case.source.run_ids) - 1
    return build_tag(
        "span",
        "Copied from run ",
        build_link(run_id, build_run_url(context.workflow, run_id)),
        earlier_count > 0 and f" and {format_count(earlier_count, 'earlier run')} of its session",
        f", started {format_datetime(case.source.started_at)}.",
    )


def build_case_fields(case: StoredCase) -> Markup:
    fields = {"Input": case.input, "Expected output": case.expected_output, "Metadata": case.metadata or None}
    panels = [
        build_labeled_value(label, value, MAX_CHARACTERS)
        for label, value in fields.items()
        if value is not None
    ]
    return build_tag("div.side-by-side", panels)
