"""The Monitors page: a workflow's monitors, and the form and preview of one."""

from collections import Counter

import streamlit as st
from markupsafe import Markup

from aether.client import ApiError, Client
from aether.typed_client import MonitorApi, iterate_items
from aether.wire.error_codes import ErrorCode
from aether.wire.monitors import Monitor, MonitorDefinition
from aether_dashboard.components import controls, forms
from aether_dashboard.components.formatting import format_count, format_datetime
from aether_dashboard.components.markup import (
    build_badge,
    build_empty_state,
    build_link,
    build_row_link,
    build_tag,
    render_html,
    render_title,
)
from aether_dashboard.components.monitor_form import render_monitor_form
from aether_dashboard.components.monitor_preview import render_preview
from aether_dashboard.components.monitor_units import describe_condition, get_sample_noun, get_unit
from aether_dashboard.components.time_controls import render_time_range
from aether_dashboard.page_context import PageContext
from aether_dashboard.urls import build_url


def _build_state_badge(monitor: Monitor) -> Markup | None:
    return build_badge(monitor.state.replace("_", " "), "danger" if monitor.state == "firing" else None)


def _describe_value(monitor: Monitor) -> str | None:
    if monitor.value is None:
        return None
    text = get_unit(monitor.metric, monitor.label).format_value(monitor.value)
    if monitor.metric != "run_count":
        text += f" from {format_count(monitor.sample_count or 0, get_sample_noun(monitor.metric))}"
    return f"Last value {text}, at {format_datetime(monitor.evaluated_at)}"


def _build_monitor_card(context: PageContext, monitor: Monitor, alert_count: int) -> Markup:
    link = build_row_link(monitor.name, build_url("monitors", context.workflow, monitor=monitor.id))
    return build_tag(
        "div.card",
        build_tag("div.flex-row", link, _build_state_badge(monitor)),
        build_tag("div", f"{describe_condition(monitor)} · {monitor.severity} severity"),
        build_tag("div.muted.small", _describe_value(monitor)),
        build_tag("div.muted.small", f"{format_count(alert_count, 'alert')} in this time"),
    )


def _render_list(context: PageContext, monitors: list[Monitor]) -> None:
    firing_count = sum(monitor.state == "firing" for monitor in monitors)
    subtitle = f"{format_count(len(monitors), 'monitor')}, {firing_count} firing"
    render_title("Monitors", breadcrumbs=context.workflow.workflow_id, subtitle=subtitle)
    with controls.create_row():
        if context.has_role("operator"):
            st.button(
                "New monitor", type="primary", on_click=controls.update_query, kwargs={"monitor": "new"}
            )
        time_range = render_time_range(context)
    alerts = iterate_items(context.workflow_api.list_alerts, type="monitor", limit=1000, **time_range.bounds)
    alert_counts = Counter(alert.monitor_id for alert in alerts)
    firing_first = sorted(monitors, key=lambda monitor: monitor.state != "firing")
    description = "A monitor alerts when errors, latency, spend, volume or a score cross a threshold."
    cards = [_build_monitor_card(context, monitor, alert_counts[monitor.id]) for monitor in firing_first]
    render_html(cards or build_empty_state("No monitors yet", description))


def _open_list() -> None:
    controls.update_query(monitor=None)


def _save_monitor(
    context: PageContext, form: forms.Form, monitor: Monitor | None, definition: MonitorDefinition, verb: str
) -> None:
    api = context.monitor_api

    def restore_monitor(client: Client) -> None:
        undo_api = MonitorApi(client, **context.workflow_ids)
        if monitor:
            undo_api.replace_monitor(monitor.id, monitor.build_definition())
        else:
            undo_api.delete_monitor(saved.id)

    with form.guard_submission("save the monitor"):
        try:
            saved = api.replace_monitor(monitor.id, definition) if monitor else api.create_monitor(definition)
        except ApiError as error:
            if error.code != ErrorCode.CONFLICT:
                raise
            message = "another monitor has this name, or the workflow has reached its limit of monitors."
            raise ValueError(message) from None
        form.finish_submission(f"{verb} {saved.name}.", navigate=_open_list, undo_action=restore_monitor)


def _render_deletion(context: PageContext, monitor: Monitor) -> None:
    definition = monitor.build_definition()
    forms.render_confirmation(
        "Delete",
        f"Delete {monitor.name}? If it is firing, its alert resolves. Its past alerts stay.",
        lambda: context.monitor_api.delete_monitor(monitor.id),
        f"Deleted {monitor.name}.",
        key=f"monitor-{monitor.id}",
        navigate=_open_list,
        undo_action=lambda client: MonitorApi(client, **context.workflow_ids).create_monitor(definition),
    )


def _render_actions(
    context: PageContext, monitor: Monitor | None, definition: MonitorDefinition | None
) -> None:
    form, is_toggled = forms.Form("monitor"), False
    with controls.create_row():
        label = "Save" if monitor else "Create monitor"
        is_saved = st.button(label, f"{form.key}-save", type="primary", disabled=not definition)
        st.button("Cancel", on_click=_open_list)
        if monitor:
            is_toggled = st.button("Resume" if monitor.paused else "Pause")
            _render_deletion(context, monitor)
    if is_saved and definition:
        _save_monitor(context, form, monitor, definition, "Saved")
    elif is_toggled and monitor:
        toggled = monitor.build_definition(paused=not monitor.paused)
        _save_monitor(context, form, monitor, toggled, "Paused" if toggled.paused else "Resumed")


def _render_monitor(context: PageContext, api: MonitorApi, monitor: Monitor | None) -> None:
    """Render the page of `monitor`, or of a new one."""
    breadcrumbs = build_link("Monitors", build_url("monitors", context.workflow))
    definition = monitor.build_definition() if monitor else None
    if monitor is None:
        render_title("New monitor", breadcrumbs=breadcrumbs)
    else:
        alert_url = build_url("alerts", context.workflow, alert=monitor.alert_id)
        subtitle = [
            " · ".join(filter(None, (describe_condition(monitor), _describe_value(monitor)))),
            [" · ", build_link("Its alert", alert_url)] if monitor.alert_id else None,
        ]
        render_title(monitor.name, _build_state_badge(monitor), breadcrumbs=breadcrumbs, subtitle=subtitle)
    if context.has_role("operator"):
        definition = render_monitor_form(context, api, definition)
        _render_actions(context, monitor, definition)
    if definition:
        time_range = render_time_range(context)
        with controls.report_errors("preview the monitor"):
            render_preview(definition, api.preview_monitor(definition, **time_range.bounds), time_range)


def render_page(context: PageContext) -> None:
    api = context.monitor_api
    monitors = {str(monitor.id): monitor for monitor in iterate_items(api.list_monitors, limit=100)}
    monitor_id = context.get_param("monitor")
    if monitor_id is None:
        _render_list(context, list(monitors.values()))
    elif monitor_id in monitors or (monitor_id == "new" and context.has_role("operator")):
        _render_monitor(context, api, monitors.get(monitor_id))
    else:
        link = build_link("Go to Monitors", build_url("monitors", context.workflow))
        render_html(build_empty_state("This monitor was deleted, or never existed", link))
