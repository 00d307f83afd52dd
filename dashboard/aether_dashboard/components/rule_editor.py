"""The list of a draft policy's structured rules, and the form that adds or edits one."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import streamlit as st
from pydantic import BaseModel, ValidationError

from aether.wire.guardrails import PolicyDocument
from aether.wire.policy import ArgumentCondition, ArgumentSource, Limit, RequiredOrder
from aether_dashboard.components import controls
from aether_dashboard.components.error_messages import describe_error
from aether_dashboard.components.markup import build_tag, render_html
from aether_dashboard.components.payloads import format_value
from aether_dashboard.components.policy_summary import FIELD_LABELS, describe_field

type Rule = dict[str, Any]
type FactFetcher = Callable[[str], list[str]]


class RuleType(NamedTuple):
    label: str
    model: type[BaseModel]


RULE_TYPES = {
    "argument_conditions": RuleType("Condition", ArgumentCondition),
    "argument_sources": RuleType("Source", ArgumentSource),
    "limits": RuleType("Limit", Limit),
    "required_order": RuleType("Order", RequiredOrder),
}
STRUCTURED_FIELDS = (*RULE_TYPES, "function_contracts", "dataset_version_policies", "allowed_decisions")
INPUT_LABELS = {
    "action": "Action",
    "argument": "Argument",
    "after": "Only after",
    "min": "At least",
    "max": "At most",
    "one_of": "One of",
    "none_of": "None of",
    "matches": "Matches pattern",
    "path": "JSON path test",
    "period_seconds": "Period (seconds)",
    "max_calls": "Most calls",
    "max_sum": "Highest sum",
    "allowed_sources": "From a field of",
}
SCOPES = ("run", "session", "user")
MAX_LISTED_RULES = 40
_EDITED_RULE_KEY = "edited-rule"


def _render_value_list(name: str, values: list[object]) -> list[object] | None:
    """New values are strings. Existing ones keep their type."""
    values_by_text = {format_value(value): value for value in values}
    texts = st.multiselect(
        INPUT_LABELS[name],
        values_by_text,
        list(values_by_text),
        accept_new_options=True,
        placeholder="Not set",
    )
    return [values_by_text.get(text, text) for text in texts] or None


def _render_rule_inputs(form_key: str, rule_type: str, initial: Rule, fetch_fact_values: FactFetcher) -> Rule:
    """Render the inputs of a rule with the values of `initial`, and return the rule that they describe."""
    rule = dict(initial)

    def render_text(name: str, **options: Any) -> None:
        rule[name] = st.text_input(INPUT_LABELS[name], initial.get(name, ""), **options) or None

    def render_number(name: str, number_type: type, **options: Any) -> None:
        # Only an input whose default is None can be cleared, so the initial value is set through its key.
        key = f"{form_key}-{name}"
        st.session_state.setdefault(key, number_type(initial[name]) if name in initial else None)
        rule[name] = st.number_input(INPUT_LABELS[name], value=None, step=number_type(1), key=key, **options)

    render_text("action")
    match rule_type:
        case "required_order":
            render_text("after")
        case "limits":
            rule["per"] = st.selectbox("Per", SCOPES, SCOPES.index(initial.get("per", "run")))
            render_number("period_seconds", int, placeholder="Not per run")
            render_number("max_calls", int)
            render_text("argument", placeholder="To sum")
            render_number("max_sum", float, format="%g")
        case "argument_sources":
            render_text("argument")
            sources = initial.get("allowed_sources", ["input"])
            tools = [source.removeprefix("tool:") for source in sources if source != "input"]
            options = dict.fromkeys([*tools, *fetch_fact_values("tool")])
            tools = st.multiselect(
                INPUT_LABELS["allowed_sources"],
                options,
                tools,
                accept_new_options=True,
                placeholder="No tool",
            )
            user_sources = ["input"] if st.checkbox("From the user", "input" in sources) else []
            rule["allowed_sources"] = [*user_sources, *(f"tool:{tool}" for tool in tools)]
            rule["require_approval"] = st.checkbox(
                "Otherwise ask for approval", initial.get("require_approval", False)
            )
        case "argument_conditions" if "path" in initial:
            render_text("path")
        case "argument_conditions":
            render_text("argument")
            render_number("min", float, format="%g")
            render_number("max", float, format="%g")
            for name in ("one_of", "none_of"):
                values = _render_value_list(name, initial.get(name, []))
                rule[name] = [] if initial.get(name) == [] and not values else values
            render_text("matches")
            rule["optional"] = st.checkbox("May be absent", initial.get("optional", False)) or None
    return {name: value for name, value in rule.items() if value is not None}


def validate_rule(rule_type: str, rule: Rule) -> Rule:
    """Return `rule` as the API stores it, or raise a ValueError that uses the labels of the inputs."""
    try:
        return RULE_TYPES[rule_type].model.model_validate(rule).model_dump(mode="json", exclude_none=True)
    except ValidationError as error:
        field_names = rf"\b({'|'.join(INPUT_LABELS)})\b"
        message = describe_error(error, INPUT_LABELS)
        raise ValueError(re.sub(field_names, lambda match: f"“{INPUT_LABELS[match[0]]}”", message)) from None


def _select_rule(selection: tuple[str, int, Rule] | None) -> None:
    st.session_state[_EDITED_RULE_KEY] = selection


def _render_rule_form(
    draft: PolicyDocument, rule_type: str, index: int, fetch_fact_values: FactFetcher
) -> None:
    """Render the form for the rule at `index`. An index past the last rule adds one."""
    rules = draft.get(rule_type, [])
    initial = rules[index] if index < len(rules) else {}
    # The index and the rule in the key clear the form after it succeeds, but not after a validation error.
    form_key = f"rule-{rule_type}-{index}-{hash(str(initial))}"
    with st.form(form_key, border=bool(initial)):
        with st.grid(2, min_column_width=130):
            rule = _render_rule_inputs(form_key, rule_type, initial, fetch_fact_values)
        with controls.create_row():
            is_submitted = st.form_submit_button("Apply" if initial else "Add")
            if initial:
                st.form_submit_button("Cancel", type="tertiary", on_click=_select_rule, args=(None,))
    if is_submitted:
        with controls.report_errors("change the rule" if initial else "add the rule"):
            draft[rule_type] = [*rules[:index], validate_rule(rule_type, rule), *rules[index + 1 :]]
            _select_rule(None)
            st.rerun()


def _remove_entry(draft: PolicyDocument, name: str, entries: list[Any] | dict[str, Any], index: int) -> None:
    items = list(entries.items() if isinstance(entries, dict) else entries)
    del items[index]
    draft[name] = type(entries)(items)
    if not items:
        del draft[name]


def _render_rule_row(draft: PolicyDocument, name: str, index: int, description: str) -> None:
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        render_html(build_tag("div", build_tag("span.muted", f"{FIELD_LABELS[name]} · "), description))
        if name in RULE_TYPES:
            selection = (name, index, draft[name][index])
            st.button(
                "Edit", f"edit-{name}-{index}", type="tertiary", on_click=_select_rule, args=(selection,)
            )
        arguments = (draft, name, draft[name], index)
        st.button("Remove", f"remove-{name}-{index}", type="tertiary", on_click=_remove_entry, args=arguments)


def render_rule_editor(draft: PolicyDocument, fetch_fact_values: FactFetcher) -> None:
    rules = [
        (name, index, description)
        for name in STRUCTURED_FIELDS
        if draft.get(name)
        for index, description in enumerate(describe_field(name, draft[name]))
    ]
    if len(rules) > MAX_LISTED_RULES:
        query = st.text_input("Find a rule", placeholder="An action or an argument").strip().lower()
        rules = [rule for rule in rules if query in rule[2].lower()]
    selection = st.session_state.get(_EDITED_RULE_KEY)
    is_editing = False
    for name, index, description in rules[:MAX_LISTED_RULES]:
        if name in RULE_TYPES and selection == (name, index, draft[name][index]):
            is_editing = True
            _render_rule_form(draft, name, index, fetch_fact_values)
        else:
            _render_rule_row(draft, name, index, description)
    if len(rules) > MAX_LISTED_RULES:
        render_html(build_tag("p.muted", f"{MAX_LISTED_RULES} of {len(rules):,} rules. Find one to see it."))
    if not is_editing and (
        rule_type := st.segmented_control(
            "Add a rule", RULE_TYPES, format_func=lambda name: RULE_TYPES[name].label
        )
    ):
        _render_rule_form(draft, rule_type, len(draft.get(rule_type, [])), fetch_fact_values)
