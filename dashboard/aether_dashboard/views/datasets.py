"""The Datasets page: a workflow's datasets."""

from markupsafe import Markup

from aether.wire.datasets import DatasetSummary
from aether_dashboard.components import collections, controls, dataset_forms
from aether_dashboard.components.formatting import format_count, format_relative_time
from aether_dashboard.components.markup import (
    build_empty_state,
    build_link,
    build_row_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.workflow_title import render_workflow_title
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

PAGE_SIZE = 50


def _build_item(context: PageContext, dataset: DatasetSummary) -> Markup:
    header = build_tag(
        "div.flex-row.wrapping",
        build_row_link(dataset.name, build_url("dataset", context.workflow, name=dataset.name)),
        build_tag("span.muted", format_count(dataset.case_count, "case")),
        build_tag("span.end.muted.small", f"Changed {format_relative_time(dataset.updated_at)}"),
    )
    return build_tag("div.list-item.session", header, dataset.description)


def render_page(context: PageContext) -> None:
    render_workflow_title(context.workflow, "Datasets", collections.RETENTION_NOTE)
    if context.has_role("operator"):
        with controls.create_row():
            dataset_forms.render_import_form(context)
            dataset_forms.render_new_case_form(context)
    page = collections.create_dataset_api(context).list_datasets(limit=PAGE_SIZE, cursor=context.cursor)
    if page.items:
        render_html(build_tag("div.list-group", [_build_item(context, dataset) for dataset in page.items]))
        render_page_links(context, page, PAGE_SIZE, f"{page.total:,}")
    else:
        runs_link = build_link("Runs", build_url("runs", context.workflow))
        description = [
            "An operator can add a run from its page, from an alert, or from a search in ",
            runs_link,
            ".",
        ]
        render_html(build_empty_state("No datasets", description))
