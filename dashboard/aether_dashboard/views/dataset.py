"""The page of one dataset: its cases, with import and export."""

from markupsafe import Markup

from aether.wire.datasets import DatasetSummary, StoredCase
from aether_dashboard.components import collections, controls, dataset_forms, forms
from aether_dashboard.components.formatting import format_count
from aether_dashboard.components.markup import (
    build_empty_state,
    build_link,
    build_row_link,
    build_tag,
    render_html,
)
from aether_dashboard.components.pagination import render_page_links
from aether_dashboard.components.payloads import format_preview
from aether_dashboard.dataset_export import DATASET_EXPORT_PATH
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

PAGE_SIZE = 50


def _build_case_item(context: PageContext, name: str, case: StoredCase) -> Markup:
    notes = [format_count(len(case.turns), "turn")] if len(case.turns) > 1 else []
    header = build_tag(
        "div.flex-row.wrapping",
        build_row_link(
            case.case_id, build_url("dataset_case", context.workflow, name=name, case=case.case_id)
        ),
        build_tag(
            "span.end.muted.small", " · ".join([*notes, "recorded" if case.has_recording else "no recording"])
        ),
    )
    expected = case.expected_output is not None and build_tag(
        "div.line-clamp.muted", "Expected: ", format_preview(case.expected_output)
    )
    preview = format_preview(case.turns[0] if case.input is None and case.turns else case.input)
    return build_tag("div.list-item.session", header, build_tag("div.line-clamp", preview), expected)


def _build_links(context: PageContext, name: str) -> Markup:
    def build_download_url(file_format: str) -> str:
        return DATASET_EXPORT_PATH + build_url(
            None, context.workflow, name=name, format=file_format
        ).removeprefix("/")

    return build_tag(
        "div.flex-row.wrapping",
        build_link("Experiments on it", build_url("experiment_list", context.workflow, dataset=name)),
        build_tag(
            "a.end", "Download JSON Lines", href=build_download_url("jsonl"), title="With the recordings"
        ),
        build_tag("a", "Download CSV", href=build_download_url("csv"), title="Without the recordings"),
    )


def _render_actions(context: PageContext, dataset: DatasetSummary) -> None:
    with controls.create_row():
        dataset_forms.render_import_form(context, dataset.name)
        dataset_forms.render_new_case_form(context, dataset.name)
        cases = format_count(dataset.case_count, "case")
        consequence = f"Delete {dataset.name} and its {cases}? Experiments keep the cases that they ran."
        forms.render_confirmation(
            "Delete dataset",
            f"{consequence} This cannot be undone.",
            lambda: collections.create_dataset_api(context).delete_dataset(dataset.name),
            f"Deleted {dataset.name}.",
            key=f"dataset-{dataset.name}",
            navigate=lambda: collections.open_view(context, "datasets"),
        )


def _render_dataset(context: PageContext, name: str) -> None:
    api = collections.create_dataset_api(context)
    dataset = api.get_dataset(name)
    collections.render_item_title(context, "datasets", name, subtitle=dataset.description)
    if context.has_role("operator"):
        _render_actions(context, dataset)
    page = api.list_cases(name, limit=PAGE_SIZE, cursor=context.cursor)
    while page.next and len(page.items) < PAGE_SIZE:  # The API shortens a page of large cases.
        rest = api.list_cases(name, limit=PAGE_SIZE - len(page.items), cursor=page.next)
        page.items, page.next = page.items + rest.items, rest.next
    items = [_build_case_item(context, name, case) for case in page.items]
    render_html(
        dataset_forms.pop_skipped_report(),
        _build_links(context, name),
        build_tag("div.list-group", items) if items else build_empty_state("No cases"),
    )
    if items:
        render_page_links(context, page, PAGE_SIZE, format_count(page.total, "case"))


def render_page(context: PageContext) -> None:
    with collections.report_missing_item(context, "dataset", "datasets"):
        _render_dataset(context, context.get_param("name") or " ")
