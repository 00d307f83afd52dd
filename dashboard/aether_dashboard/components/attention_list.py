"""The "Needs attention" list of the Overview page."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from aether.wire.alerts import Alert
from aether.wire.guardrails import ApprovalRequest, Incident
from aether.wire.workflows import WorkflowSummary
from aether_dashboard.components.formatting import format_count
from aether_dashboard.components.markup import (
    build_badge,
    build_collapsible_list,
    build_heading,
    build_link,
    build_row_link,
    build_tag,
)
from aether_dashboard.components.pagination import slice_page
from aether_dashboard.components.shift_changes import build_alert_summary
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url

MAX_ATTENTION_ITEMS = 50
VISIBLE_ITEM_COUNT = 5
MAX_LISTED_BLOCKS = 3
MAX_COUNTED_BLOCKS = 100
MAX_BLOCK_AGE = timedelta(days=1)
# A pending approval has the highest priority, because an agent is blocked until it is decided.
_KINDS_BY_PRIORITY = (
    "approval",
    "critical",
    "not stopped",
    "stopped",
    "blocks",
    "monitor",
    "shift",
    "silence",
    "high",
    "lost",
    "set aside",
    "medium",
    "low",
    "info",
)
_DROP_REASON_LABELS = {
    "no_run": "no run was open",
    "forked": "a forked process logged on its parent's run",
    "too_many_steps": "a run reached the step limit",
    "rejected": "the server rejected the data",
    "spool_full": "its spool was full",
    "spool_unwritable": "its spool was not writable",
    "sdk_fault": "it had an internal error",
}
_KIND_TONES = {
    "approval": "warning",
    "lost": "warning",
    "set aside": "warning",
    "stopped": "accent",
    "monitor": "danger",
    "shift": "danger",
    "silence": "danger",
}


class AttentionItem(NamedTuple):
    kind: str
    """The badge's text. For an alert about one run, this is its severity."""
    workflow_id: str
    content: str | list[str]
    url: str
    is_imported_run: bool = False


def _convert_alert(alert: Alert) -> AttentionItem:
    is_run_alert = alert.type == "run"
    return AttentionItem(
        kind=alert.severity if is_run_alert else alert.type,
        workflow_id=alert.workflow_id,
        content=build_alert_summary(alert),
        url=build_url("alerts", alert, alert=alert.id),
        is_imported_run=alert.imported and is_run_alert,
    )


def _collect_ingestion_items(workflow: WorkflowSummary) -> Iterator[AttentionItem]:
    url = build_url("runs", workflow)
    for reason, record_count in workflow.lost_records.items():
        explanation = _DROP_REASON_LABELS.get(reason, reason)
        text = f"An SDK could not deliver {format_count(record_count, 'record')}: {explanation}"
        yield AttentionItem("lost", workflow.workflow_id, text, url)
    if workflow.set_aside_runs:
        text = f"{format_count(workflow.set_aside_runs, 'run')} could not be assessed"
        yield AttentionItem("set aside", workflow.workflow_id, text, url)


def _collect_block_items(incidents: list[Incident]) -> Iterator[AttentionItem]:
    """Yield the latest blocks one by one, and then a count of each workflow's others."""
    of_last_day = [item for item in incidents if datetime.now(UTC) - item.created_at < MAX_BLOCK_AGE]
    recent = [incident for incident in of_last_day if not incident.accepted_at]
    targets = [
        (incident.workflow_id, build_url("guardrails", incident, tab="incidents")) for incident in recent
    ]
    for incident, (workflow_id, url) in zip(recent[:MAX_LISTED_BLOCKS], targets, strict=False):
        yield AttentionItem(
            "stopped" if incident.stopped else "not stopped", workflow_id, incident.summary, url
        )
    qualifier = "At least " if len(of_last_day) >= MAX_COUNTED_BLOCKS else ""
    for (workflow_id, url), run_count in Counter(targets[MAX_LISTED_BLOCKS:]).items():
        text = f"{qualifier}{format_count(run_count, 'other run')} broke a block rule in the last day"
        yield AttentionItem("blocks", workflow_id, text, url)


def collect_attention_items(
    workflows: list[WorkflowSummary],
    open_alerts: list[Alert],
    pending_approvals: list[ApprovalRequest],
    block_incidents: list[Incident],
) -> list[AttentionItem]:
    """Return the items in priority order, with alerts about imported runs last."""
    items = []
    for request in pending_approvals:
        text, url = (
            f"{request.action} is waiting for a decision",
            build_url("guardrails", request, tab="approvals"),
        )
        items.append(AttentionItem("approval", request.workflow_id, text, url))
    items += _collect_block_items(block_incidents)
    items += map(_convert_alert, open_alerts)
    for workflow in workflows:
        items += _collect_ingestion_items(workflow)
    return sorted(items, key=lambda item: (item.is_imported_run, _KINDS_BY_PRIORITY.index(item.kind)))


def build_attention_list(
    context: PageContext, items: list[AttentionItem], omitted_alert_count: int
) -> list[object]:
    """`omitted_alert_count` is the number of open alerts that are not in `items`."""
    if not items:
        return []
    page = slice_page(context, items, MAX_ATTENTION_ITEMS, "attention")
    rows = [
        build_tag(
            "div.list-item.flex-row",
            build_badge(item.kind, _KIND_TONES.get(item.kind)),
            build_tag("span.truncate.name.fixed-width", build_row_link(item.workflow_id, item.url)),
            build_tag("span.grow.line-clamp", item.content),
        )
        for item in page.items
    ]
    heading = build_heading("Needs attention", build_link("All alerts", build_url("alerts")))
    omitted_link = build_link(
        format_count(omitted_alert_count, "older open alert"), build_url("alerts", state="open")
    )
    return [
        heading,
        build_collapsible_list(rows, VISIBLE_ITEM_COUNT if page.is_first else len(rows)),
        len(items) > len(rows) and page.links,
        omitted_alert_count > 0 and build_tag("p.muted", "Not listed here: ", omitted_link, "."),
    ]
