"""The audit log, with its actions and details in words."""

from contextlib import suppress
from datetime import datetime
from functools import partial

from aether.wire.access import AuditEntry
from aether.wire.webhooks import EVENT_LABELS
from aether_dashboard.components.formatting import format_datetime, format_duration, format_label
from aether_dashboard.components.markup import (
    build_collapsible,
    build_empty_state,
    build_table,
    build_tag,
    build_two_line_cell,
    render_html,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.payloads import build_value_view, format_preview
from aether_dashboard.components.policy_summary import describe_rule_name
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import PageContext

PAGE_SIZE = 50
_IRREGULAR_PAST_TENSES = {
    "put": "saved",
    "set": "set",
    "reset": "reset",
    "deny": "denied",
    "retry": "retried",
    "pin": "pinned",
    "unpin": "unpinned",
}
_FIELDS_IN_OTHER_COLUMNS = ("tenant_id", "workflow_id")


def describe_action(action: str) -> str:
    """Convert an action such as `score_direction.reset` to "Score direction reset"."""
    noun, _, verb = action.partition(".")
    return f"{format_label(noun)} {_IRREGULAR_PAST_TENSES.get(verb, verb.removesuffix('e') + 'ed')}"


def _format_field_value(name: str, value: object) -> object:
    match value:
        case bool():
            return "yes" if value else "no"
        case int() | float() if name.endswith("_seconds"):
            return format_duration(value * 1000)
        case list() if name == "events":
            return ", ".join(EVENT_LABELS.get(event, str(event)) for event in value)
        case list():
            return ", ".join(map(format_preview, value))
        case str() if name == "rule":
            return describe_rule_name(value)
        case str() if name == "metric" and ":" not in value:
            return format_label(value)
        case str() if name.endswith(("_at", "since", "until")):
            with suppress(ValueError):
                return format_datetime(datetime.fromisoformat(value))
    return value


def describe_detail(entry: AuditEntry) -> dict[str, object]:
    """Map the label of each non-empty field of `entry.detail` to its display value."""
    return {
        format_label(name.removesuffix("_seconds")): _format_field_value(name, value)
        for name, value in entry.detail.items()
        if value not in (None, []) and name not in _FIELDS_IN_OTHER_COLUMNS
    }


def _build_row(entry: AuditEntry) -> tuple[object, ...]:
    scope = " / ".join(filter(None, (entry.tenant_id, entry.workflow_id)))
    detail = describe_detail(entry)
    detail_preview = build_tag("span.truncate.muted", format_preview(detail))
    return (
        format_datetime(entry.created_at),
        build_tag("div.truncate.name", entry.actor, title=entry.actor),
        build_tag("div.name", build_two_line_cell(describe_action(entry.action), scope), title=entry.action),
        build_collapsible(detail_preview, build_value_view(detail)) if detail else None,
    )


def render_audit_log(context: PageContext) -> None:
    time_range = render_time_range(context)
    page = fetch_page(context, partial(context.api.list_audit_entries, **time_range.bounds), PAGE_SIZE)
    rows = [_build_row(entry) for entry in page.items]
    columns = {"When": "", "Who": "", "What": "", "Detail": "main.wrap"}
    empty_title = (
        "Nothing was changed in this time" if time_range.is_bounded else "Nothing has been changed yet"
    )
    render_html(build_table(columns, rows) if rows else build_empty_state(empty_title), page.links)
