"""Shared widgets. Most store their value in a query parameter, so that a view can be reloaded and shared."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from aether.client import ApiError
from aether_dashboard.components.error_messages import describe_error
from aether_dashboard.components.markup import build_notice, render_html
from aether_dashboard.components.toast import Toast, set_toast
from aether_dashboard.page_context import PageContext, WorkflowIds


def update_query(**overrides: Any) -> None:
    """Update the URL's query. None removes a parameter, and pagination restarts unless `cursor` is given."""
    params = {name: st.query_params.get_all(name) for name in st.query_params if name != "cursor"}
    st.query_params.from_dict({name: value for name, value in (params | overrides).items() if value})


def _bind_to_param(
    name: str,
    widget_value: object,
    convert: Callable[[Any], object] = lambda value: value,
    dependent_params: Sequence[str] = (),
) -> dict[str, Any]:
    """Return widget arguments that show `widget_value` and write `convert(new_value)` to parameter `name`.

    A change also removes `dependent_params`.
    """
    key = f"param-{name}"
    st.session_state[key] = widget_value

    def write_param() -> None:
        update_query(**dict.fromkeys(dependent_params), **{name: convert(st.session_state[key])})

    return {"key": key, "on_change": write_param}


def create_row() -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="bottom")


def render_text_input(
    context: PageContext, name: str, label: str, default: str = "", **widget_options: Any
) -> str:
    binding = _bind_to_param(name, context.get_param(name) or default)
    return (st.text_input(label, **binding, **widget_options) or "").strip()


def render_select[Value: str](
    context: PageContext,
    name: str,
    label: str,
    labels_by_value: Mapping[Value, str],
    default: Value | None = None,
    dependent_params: Sequence[str] = (),
    **widget_options: Any,
) -> Value:
    """Return the value in the query parameter `name` if it is valid, else `default`, else the first value."""
    values = list(labels_by_value)
    selected = next((value for value in values if value == context.get_param(name)), default or values[0])
    binding = _bind_to_param(name, selected, dependent_params=dependent_params)
    st.selectbox(
        label,
        values,
        format_func=lambda value: labels_by_value.get(value, value),
        **binding,
        **widget_options,
    )
    return selected


def render_multiselect(
    context: PageContext, name: str, label: str, options: Sequence[str], **widget_options: Any
) -> None:
    selected = list(dict.fromkeys(filter(None, context.query.get(name, []))))
    widget_options.setdefault("placeholder", "Any")
    st.multiselect(
        label, list(dict.fromkeys([*options, *selected])), **_bind_to_param(name, selected), **widget_options
    )


def render_tabs(context: PageContext, labels_by_name: Mapping[str, str], default: str | None = None) -> str:
    """Render a tab bar and return the name of the active tab. The caller renders that tab's content."""
    active_name = context.get_param("tab") or ""
    if active_name not in labels_by_name:
        active_name = default or next(iter(labels_by_name))
    names_by_label = {label: name for name, label in labels_by_name.items()}
    st.tabs(list(names_by_label), **_bind_to_param("tab", labels_by_name[active_name], names_by_label.get))
    return active_name


def render_environment_select(context: PageContext, default_label: str = "All environments") -> str | None:
    """Return the selected environment. Renders nothing unless the workflow has several."""
    environments = context.workflow.environments
    if len(environments) <= 1:
        return None
    labels = {"": default_label} | {name: name for name in environments}
    return render_select(context, "environment", "Environment", labels, width=190) or None


def render_scope_select(context: PageContext, *, has_no_workflow_option: bool = False) -> WorkflowIds:
    """Render the choice between all workflows and the selected one, and return the matching filter.

    "No workflow" selects the items without one, of the tenant in the URL if it has one.
    """
    labels, default = {"all": "All workflows"}, "all"
    if context.selected_workflow:
        labels["one"] = context.selected_workflow.workflow_id
        if context.get_param("workflow_id"):
            default = "one"
    tenant_id = context.get_param("tenant_id")
    if has_no_workflow_option:
        labels["none"] = f"No workflow · {tenant_id}" if tenant_id else "No workflow"
    scope = render_select(context, "scope", "Workflows", labels, default, width=220)
    if scope == "none":
        return {"tenant_id": tenant_id, "workflow_id": ""} if tenant_id else {"workflow_id": ""}
    return context.workflow_ids if scope == "one" else {}


def render_tenant_input(context: PageContext, default: str | None = None, **widget_options: Any) -> str:
    """Render a form's tenant field, which is read-only for a key that is restricted to one tenant."""
    tenant_id = context.caller.tenant_id
    text = st.text_input("Tenant", tenant_id or default or "", disabled=bool(tenant_id), **widget_options)
    return (text or "").strip()


def render_note_input(key: str | None = None) -> str | None:
    return st.text_input("Note", key=key, placeholder="Note (optional)", label_visibility="collapsed") or None


@contextmanager
def report_errors(action: str, field_labels: Mapping[str, str] | None = None) -> Iterator[None]:
    """Show an API or validation error as "Could not `action`", and continue rendering the page."""
    try:
        yield
    except (ApiError, ValueError) as error:
        render_html(build_notice(f"Could not {action}: {describe_error(error, field_labels)}", "danger"))


def rerun_with_toast(message: str) -> None:
    """Rerun the page after a successful write, and show `message` once."""
    set_toast(Toast(message))
    st.rerun()
