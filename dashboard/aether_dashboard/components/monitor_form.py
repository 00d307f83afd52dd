"""The fields of a monitor. They are outside `st.form`, so that the preview follows every change."""

from collections.abc import Iterable
from typing import Any, get_args

import streamlit as st
from pydantic import ValidationError

from aether.limits import MAX_ID_LENGTH
from aether.typed_client import MonitorApi, iterate_items
from aether.wire.monitors import (
    MAX_THRESHOLD,
    SCORE_PREFIX,
    MonitorDefinition,
    MonitorSeverity,
    ScoreTimeline,
    is_rate_metric,
)
from aether_dashboard.components import controls
from aether_dashboard.components.error_messages import describe_error
from aether_dashboard.components.formatting import truncate_text
from aether_dashboard.components.markup import build_notice, render_html
from aether_dashboard.components.monitor_units import (
    METRIC_LABELS,
    OPERATOR_LABELS,
    describe_condition,
    format_window,
    get_sample_noun,
    get_unit,
)
from aether_dashboard.page_context import PageContext

WINDOW_MINUTES = (1, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440)
DEFAULT_THRESHOLDS = {"%": 10.0, "seconds": 30.0, "$": 10.0, "runs": 1.0, "mean": 0.5}
NEW_MONITOR = MonitorDefinition(
    name="New", metric="error_rate", operator=">", threshold=0.1, window_seconds=900, min_count=10
)


def _render_name_select(
    label: str, known_names: Iterable[str], initial: str | None, placeholder: str = "Any"
) -> str | None:
    """Render a choice among `known_names` that accepts any other name, with a warning."""
    known_names = set(known_names)
    options = sorted(known_names | {initial} if initial else known_names)
    index = options.index(initial) if initial else None
    name = st.selectbox(label, options, index, placeholder=placeholder, accept_new_options=True, width=200)
    if name and name not in known_names:
        render_html(build_notice(f"No run has shown the {label.lower()} {name}.", "warning"))
    return name or None


def _render_metric_fields(initial: MonitorDefinition, scores: list[ScoreTimeline]) -> tuple[str, str | None]:
    """Return the metric, and the label of a score that has labels."""
    labels_by_metric = {
        SCORE_PREFIX + score.name: {point.label for point in score.points} for score in scores
    }
    metrics = list(dict.fromkeys([*METRIC_LABELS, *labels_by_metric, initial.metric]))
    metric = st.selectbox(
        "Metric",
        metrics,
        metrics.index(initial.metric),
        format_func=lambda name: METRIC_LABELS.get(name) or f"Score: {name.removeprefix(SCORE_PREFIX)}",
        width=220,
    )
    initial_label = initial.label if metric == initial.metric else None
    known_labels = labels_by_metric.get(metric, set())
    labels = sorted(filter(None, known_labels))
    if not labels and not initial_label:
        return metric, None
    if None not in known_labels:
        initial_label = initial_label or labels[0]
    return metric, _render_name_select("Label", labels, initial_label, "The mean of its numbers")


def _render_threshold_input(initial: MonitorDefinition, metric: str, label: str | None) -> float:
    unit = get_unit(metric, label)
    is_rate = is_rate_metric(metric, label)
    limit = 100.0 if is_rate else MAX_THRESHOLD / unit.size
    minimum = -limit if metric.startswith(SCORE_PREFIX) and not is_rate else 0.0
    is_unchanged = unit.name == get_unit(initial.metric, initial.label).name
    value = round(initial.threshold / unit.size, 12) if is_unchanged else DEFAULT_THRESHOLDS[unit.name]
    quantity = st.number_input(f"Threshold ({unit.name})", minimum, limit, value, 1.0, "%g", width=170)
    return round(quantity * unit.size, 12)


def _render_condition_fields(initial: MonitorDefinition, scores: list[ScoreTimeline]) -> dict[str, Any]:
    metric, label = _render_metric_fields(initial, scores)
    operators = list(OPERATOR_LABELS)
    operator = st.selectbox(
        "Fires when", operators, operators.index(initial.operator), OPERATOR_LABELS.__getitem__, width=120
    )
    threshold = _render_threshold_input(initial, metric, label)
    windows = sorted({minutes * 60 for minutes in WINDOW_MINUTES} | {initial.window_seconds})
    window_seconds = st.selectbox(
        "Window", windows, windows.index(initial.window_seconds), format_window, width=150
    )
    # A minimum count would keep a low total from firing, so a total starts without one.
    is_total = metric in ("run_count", "cost_usd")
    min_count = initial.min_count if metric == initial.metric or not is_total else 0
    if metric == "run_count" and operator == "<":
        min_count = 0
    else:
        min_count = st.number_input(f"Minimum {get_sample_noun(metric)}s", 0, 10**9, min_count, width=150)
    return {
        "metric": metric,
        "label": label,
        "operator": operator,
        "threshold": threshold,
        "window_seconds": window_seconds,
        "min_count": min_count,
    }


def _render_filter_fields(context: PageContext, initial: MonitorDefinition, metric: str) -> dict[str, Any]:
    filters = {"tool": None} | {
        "environment": _render_name_select("Environment", context.workflow.environments, initial.environment),
        "version": st.text_input("Workflow version", initial.version, placeholder="Any", width=200) or None,
        "model": _render_name_select("Model", context.fetch_fact_values("model"), initial.model),
    }
    if metric == "tool_error_rate":
        filters["tool"] = _render_name_select("Tool", context.fetch_fact_values("tool"), initial.tool)
    return filters


def render_monitor_form(
    context: PageContext, api: MonitorApi, stored: MonitorDefinition | None
) -> MonitorDefinition | None:
    """Return the definition that the fields hold, or None if it is invalid. `stored` is the one to edit."""
    initial = stored or NEW_MONITOR
    with controls.create_row():
        fields = _render_condition_fields(initial, list(iterate_items(api.list_score_timelines)))
    with controls.create_row():
        fields |= _render_filter_fields(context, initial, fields["metric"])
    with controls.create_row():
        name = st.text_input(
            "Name", stored.name if stored else "", MAX_ID_LENGTH, placeholder="Optional", width=416
        )
        severities = get_args(MonitorSeverity)
        fields["severity"] = st.selectbox(
            "Severity", severities, severities.index(initial.severity), str.capitalize, width=150
        )
    try:
        definition = MonitorDefinition.model_validate(initial.model_dump() | fields)
        name = name.strip() or truncate_text(describe_condition(definition), MAX_ID_LENGTH)
        return MonitorDefinition.model_validate(definition.model_dump() | {"name": name})
    except ValidationError as error:
        message = describe_error(error, {"version": "Workflow version"})
        render_html(build_notice(message, "danger"))
        return None
