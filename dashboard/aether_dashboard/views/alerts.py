"""The Alerts page: the feed, and one alert with its causes, changes and example runs."""

import re
from functools import partial
from typing import Literal

from markupsafe import Markup

from aether.typed_client import iterate_items
from aether.wire.alerts import Alert, AlertStateFilter, AlertType, ShiftChange
from aether_dashboard.components import controls
from aether_dashboard.components.alert_actions import build_alert_history, render_alert_actions
from aether_dashboard.components.alert_explanation import render_alert_explanation
from aether_dashboard.components.auto_refresh import render_with_refresh
from aether_dashboard.components.dataset_forms import build_add_link
from aether_dashboard.components.formatting import (
    format_clock_time,
    format_count,
    format_datetime,
    format_relative_time,
)
from aether_dashboard.components.markup import (
    build_badge,
    build_collapsible,
    build_empty_state,
    build_heading,
    build_link,
    build_notice,
    build_row_link,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.pagination import fetch_page
from aether_dashboard.components.shift_changes import build_alert_summary, build_change_item
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import PageContext, WorkflowIds
from aether_dashboard.time_range import TIME_RANGE_PARAMS, format_time_param
from aether_dashboard.urls import build_run_url, build_url

PAGE_SIZE = 20
VISIBLE_CHANGE_COUNT = 4
STATE_LABELS: dict[AlertStateFilter | Literal["all"], str] = {
    "live": "Not closed",
    "open": "Open",
    "acknowledged": "Acknowledged",
    "snoozed": "Snoozed",
    "resolved": "Resolved",
    "accepted": "Accepted",
    "all": "All",
}
TYPE_LABELS: dict[AlertType | Literal[""], str] = {
    "": "All types",
    "monitor": "Monitors",
    "shift": "Shifts",
    "run": "Single runs",
    "silence": "Silence",
}
TITLES_BY_TYPE = {
    "shift": "Behaviour shifted",
    "run": "Unusual runs",
    "silence": "Runs stopped arriving",
    "monitor": "Monitor fired",
}
PINNED_TYPES: tuple[AlertType, ...] = ("monitor", "shift", "silence")


def _build_badges(context: PageContext, alert: Alert) -> list[object]:
    return [
        build_badge(alert.severity),
        alert.state != "open" and build_badge(alert.state),
        build_badge("simulated")
        if context.is_simulated(alert)
        else alert.imported and build_badge("imported"),
    ]


def _format_subtitle(alert: Alert) -> str:
    parts = [alert.workflow_id, alert.environment, f"began {format_relative_time(alert.onset_at)}"]
    if alert.type == "monitor":  # Its onset is only the start of the window.
        parts[-1] = f"fired {format_relative_time(alert.detected_at)}"
    if alert.snoozed_until:
        parts.append(f"snoozed until {format_clock_time(alert.snoozed_until)}")
    if alert.run_count:
        parts.append(format_count(alert.run_count, "run"))
    return " · ".join(filter(None, parts))


def _build_alert_card(context: PageContext, alert: Alert) -> Markup:
    header = build_tag(
        "div.flex-row.wrapping",
        build_row_link(TITLES_BY_TYPE[alert.type], build_url("alerts", alert, alert=alert.id)),
        _build_badges(context, alert),
        build_tag("span.muted.small.end", _format_subtitle(alert)),
    )
    summary = build_tag("div", build_alert_summary(alert))
    return build_tag("div.card", header, summary, map(build_change_item, alert.changes[:1]))


def _fetch_hidden_alerts_notice(context: PageContext, scope: WorkflowIds) -> Markup | None:
    """Say how many open alerts the time range hides, so that it cannot look as if none were open."""
    if not context.time_range.is_bounded:
        return None
    page = context.api.list_all_alerts(state="open", limit=1000, **scope, **context.time_range.bounds)
    workflows = [context.workflow] if scope else context.workflows
    hidden_count = sum(workflow.open_alerts for workflow in workflows) - len(page.items)
    if page.next or hidden_count <= 0:
        return None
    url = context.build_current_url(cursor=None, **dict.fromkeys(TIME_RANGE_PARAMS))
    text = f"This time range leaves out {format_count(hidden_count, 'open alert')}. "
    return build_notice([text, build_link("Show all time", url)])


def _render_cards(
    context: PageContext, state: AlertStateFilter | None, alert_type: AlertType | None, scope: WorkflowIds
) -> None:
    list_alerts = partial(context.api.list_all_alerts, state=state, **scope, **context.time_range.bounds)
    has_pinned_types = state == "live" and not alert_type
    page = fetch_page(
        context, partial(list_alerts, type="run" if has_pinned_types else alert_type), PAGE_SIZE
    )
    cards = [_build_alert_card(context, alert) for alert in page.items]
    if has_pinned_types and page.is_first:
        # Live alerts of the other types are few. List them all first, and paginate only the run alerts.
        pinned_cards = [
            _build_alert_card(context, alert)
            for pinned_type in PINNED_TYPES
            for alert in iterate_items(list_alerts, type=pinned_type, limit=1000)
        ]
        if pinned_cards and cards:
            pinned_cards.append(build_heading(TYPE_LABELS["run"]))
        cards = pinned_cards + cards
    description = "Aether raises one when a monitor fires, behaviour shifts, a run is unusual or runs stop."
    title = "No alerts in this time" if context.time_range.is_bounded else "No alerts"
    notice = _fetch_hidden_alerts_notice(context, scope) if state in ("live", "open") else None
    render_html(notice, cards or build_empty_state(title, description), page.links)


def _render_feed(context: PageContext) -> None:
    render_title("Alerts")
    with controls.create_row():
        state = controls.render_select(context, "state", "State", STATE_LABELS, width=170)
        alert_type = controls.render_select(context, "type", "Type", TYPE_LABELS, width=170)
        scope = controls.render_scope_select(context)
        render_time_range(context)
    state_filter = None if state == "all" else state
    render_with_refresh(
        context, partial(_render_cards, state=state_filter, alert_type=alert_type or None, scope=scope)
    )


def _build_monitor_note(alert: Alert) -> Markup | None:
    if alert.type != "monitor":
        return None
    events = [f"Fired at {format_datetime(alert.detected_at)}"]
    if alert.closed_at:
        events.append(f"{alert.state} at {format_datetime(alert.closed_at)}")
    else:
        events.append(f"last past its threshold at {format_datetime(alert.last_seen_at)}")
    link = build_link("Open the monitor", build_url("monitors", alert, monitor=alert.monitor_id))
    return build_tag("p.muted", f"{', '.join(events)}. ", link)


def _build_causes_section(alert: Alert) -> list[Markup]:
    if alert.type != "shift":
        return []
    items = [
        build_tag(
            "div.list-item.flex-row",
            build_badge(cause.kind.replace("_", " "), "accent"),
            build_tag("span.grow", cause.summary),
            cause.first_run_id and build_link("First run", build_run_url(alert, cause.first_run_id)),
        )
        for cause in alert.causes
    ]
    placeholder = build_tag(
        "div.list-item", "No model, prompt, dataset, version or input mix changed at the onset."
    )
    return [build_heading("Likely cause"), build_tag("div.list-group", items or placeholder)]


def _format_count_range(counts: list[float]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _build_changes_section(changes: list[ShiftChange]) -> list[Markup]:
    if not changes:
        return []
    items = [build_change_item(change) for change in changes]
    before_text = _format_count_range([change.before_runs for change in changes])
    after_text = _format_count_range([change.after_runs for change in changes])
    section = [
        build_heading("What changed", f"{before_text} runs before, {after_text} after"),
        build_tag("div.list-group", items[:VISIBLE_CHANGE_COUNT]),
    ]
    if hidden_items := items[VISIBLE_CHANGE_COUNT:]:
        section.append(
            build_collapsible(build_tag("span.muted", f"{len(hidden_items):,} more"), hidden_items)
        )
    return section


def _build_examples_section(context: PageContext, alert: Alert) -> list[Markup]:
    if not alert.example_run_ids:
        return []
    # After a shift, a typical run has the new behaviour, so the diff's baseline is a run from before it.
    baseline_run_id = next(iter(alert.before_run_ids), None)
    diff_label = "Diff against a run from before" if baseline_run_id else "Diff against a typical run"
    items = [
        build_tag(
            "div.list-item.flex-row",
            build_tag(
                "span.grow.truncate",
                build_row_link(run_id, build_run_url(alert, run_id, against=baseline_run_id)),
            ),
            build_link(diff_label, build_run_url(alert, run_id, tab="diff", against=baseline_run_id)),
        )
        for run_id in alert.example_run_ids
    ]
    runs_url = build_url(
        "runs", alert, environment=alert.environment, since=format_time_param(alert.onset_at)
    )
    links = [build_add_link(context, runs=alert.example_run_ids), build_link("Every run since", runs_url)]
    return [
        build_heading("Example runs", build_tag("span.flex-row.wrapping", links)),
        build_tag("div.list-group", items),
    ]


def _render_alert(context: PageContext, alert: Alert) -> None:
    breadcrumbs = [
        build_link("Alerts", build_url("alerts", alert)),
        " / ",
        build_link(alert.workflow_id, build_url("workflow", alert)),
    ]
    render_title(
        TITLES_BY_TYPE[alert.type],
        _build_badges(context, alert),
        breadcrumbs=breadcrumbs,
        subtitle=_format_subtitle(alert),
    )
    render_html(build_tag("p.lead", build_alert_summary(alert)), _build_monitor_note(alert))
    if context.has_role("operator"):
        render_alert_actions(context, alert)
    render_html(build_alert_history(alert))
    if context.has_role("operator"):
        render_alert_explanation(context, alert)
    render_html(
        _build_causes_section(alert),
        _build_changes_section(alert.changes),
        _build_examples_section(context, alert),
    )


def render_page(context: PageContext) -> None:
    alert_id = context.get_param("alert")
    if alert_id is None:
        _render_feed(context)
    elif re.fullmatch("[0-9]{1,19}", alert_id) and context.selected_workflow:
        _render_alert(context, context.workflow_api.get_alert(int(alert_id)))
    else:
        render_html(
            build_empty_state("There is no such alert", build_link("Go to Alerts", build_url("alerts")))
        )
