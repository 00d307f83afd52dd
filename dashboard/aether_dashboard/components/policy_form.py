"""The form that edits a draft policy. Each widget changes only its own field and preserves the others."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from aether.wire.guardrails import PolicyDocument
from aether.wire.policy import Policy
from aether_dashboard.components.policy_summary import FIELD_LABELS, strip_metadata
from aether_dashboard.components.rule_editor import render_rule_editor

MODE_LABELS = {"observe": "Observe", "warn": "Warn", "block": "Block"}
# These map each list field to the fact dimension whose values are offered as options.
ACTION_LISTS = dict.fromkeys(("allowed_actions", "blocked_actions", "require_approval_actions"), "action")
RESOURCE_LISTS = {
    "allowed_tools": "tool",
    "allowed_functions": "function",
    "allowed_models": "model",
    "allowed_prompts": "prompt",
    "blocked_tools": "tool",
    "blocked_functions": "function",
}
BUDGET_TYPES = {"max_step_count": int, "max_latency_ms": float, "max_tokens": int, "max_cost_usd": float}
LEARNABLE_LISTS = ("decisions", "actions", "functions", "tools", "models", "prompts")


def validate_policy(document: object) -> PolicyDocument:
    """Return `document` normalized as the API stores it, or raise a ValidationError."""
    return strip_metadata(Policy.model_validate(document).model_dump(mode="json", exclude_none=True))


def _set_field(draft: PolicyDocument, name: str, value: object) -> None:
    """Set `draft[name]`, or delete the key if `value` is empty."""
    if value in (None, [], {}):
        draft.pop(name, None)
    else:
        draft[name] = value


def _bind_to_field(
    draft: PolicyDocument,
    name: str,
    widget_value: object,
    convert: Callable[[Any], object] = lambda value: value,
) -> dict[str, Any]:
    """Return widget arguments that show `widget_value` and write `convert(new_value)` to `draft[name]`."""
    key = f"policy-{name}"
    st.session_state[key] = widget_value
    return {"key": key, "on_change": lambda: _set_field(draft, name, convert(st.session_state[key]))}


def _render_list_field(draft: PolicyDocument, name: str, observed_values: list[str]) -> None:
    selected = list(dict.fromkeys(draft.get(name, [])))
    st.multiselect(
        FIELD_LABELS[name],
        list(dict.fromkeys([*selected, *observed_values])),
        placeholder="Any" if name.startswith("allowed") and name not in draft else "None",
        wrap=True,
        accept_new_options=True,
        **_bind_to_field(draft, name, selected),
    )


def _render_budgets(draft: PolicyDocument) -> None:
    with st.grid(2, min_column_width=130):
        for name, number_type in BUDGET_TYPES.items():
            binding = _bind_to_field(draft, name, number_type(draft[name]) if name in draft else None)
            st.number_input(FIELD_LABELS[name], number_type(0), value=None, placeholder="No limit", **binding)


def _render_dynamic_baseline(draft: PolicyDocument) -> None:
    baseline = draft.get("dynamic_baseline", {})

    def build_baseline(selected: list[str]) -> PolicyDocument:
        return {**baseline, **{f"{name}_from_history": name in selected for name in LEARNABLE_LISTS}}

    enabled_lists = [name for name in LEARNABLE_LISTS if baseline.get(f"{name}_from_history")]
    binding = _bind_to_field(draft, "dynamic_baseline", enabled_lists, build_baseline)
    st.pills(
        "Also allow values learned from clean runs",
        LEARNABLE_LISTS,
        selection_mode="multi",
        wrap=True,
        **binding,
    )


def render_policy_form(draft: PolicyDocument, fetch_fact_values: Callable[[str], list[str]]) -> None:
    """`fetch_fact_values(dimension)` returns the values observed in the workflow's runs."""
    mode_binding = _bind_to_field(draft, "mode", draft["mode"])
    st.segmented_control(
        "Mode", MODE_LABELS, format_func=MODE_LABELS.__getitem__, required=True, **mode_binding
    )
    for name, dimension in ACTION_LISTS.items():
        _render_list_field(draft, name, fetch_fact_values(dimension))
    expander = st.expander("Tools, functions, models and prompts", key="lists", on_change="rerun")
    # Rendered only while open, because each dimension costs one API request.
    if expander.open:
        with expander:
            for name, dimension in RESOURCE_LISTS.items():
                _render_list_field(draft, name, fetch_fact_values(dimension))
    with st.expander("Conditions, sources, limits, order and contracts"):
        render_rule_editor(draft, fetch_fact_values)
    with st.expander("Budgets and learning"):
        _render_budgets(draft)
        _render_dynamic_baseline(draft)
