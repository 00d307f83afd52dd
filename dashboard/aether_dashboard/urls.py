"""URLs of the dashboard's views."""

from collections.abc import Mapping
from typing import Any, Protocol
from urllib.parse import urlencode

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

from aether_dashboard.time_range import TIME_RANGE_PARAMS

type Query = dict[str, list[str]]
"""A parsed query string: all values of each parameter."""


class WorkflowScoped(Protocol):
    """A model that belongs to a workflow, such as an alert, a run or the workflow's summary."""

    @property
    def tenant_id(self) -> str: ...

    @property
    def workflow_id(self) -> str | None: ...


def get_workflow_key(scope: WorkflowScoped) -> tuple[str, str | None]:
    return scope.tenant_id, scope.workflow_id


def carry_time_range(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the non-empty `params` with the current page's time range, unless they name one themselves."""
    if get_script_run_ctx(suppress_warning=True) and params.keys().isdisjoint(TIME_RANGE_PARAMS):
        params = {**params, **{name: st.query_params.get(name) for name in TIME_RANGE_PARAMS}}
    return {name: value for name, value in params.items() if value}


def open_query(params: Mapping[str, Any]) -> None:
    """Navigate to the view that `params` select, keeping the time range."""
    st.query_params.from_dict(carry_time_range(params))


def build_url(view: str | None = None, scope: WorkflowScoped | None = None, /, **query: object) -> str:
    """Return the URL of `view` for the workflow of `scope`. Empty parameters are omitted.

    The URL keeps the current time range, unless `query` has `period`, `since` or `until` (even as None).
    """
    tenant_id, workflow_id = get_workflow_key(scope) if scope else (None, None)
    params = {"view": view, "tenant_id": tenant_id, "workflow_id": workflow_id, **query}
    return f"/?{urlencode(carry_time_range(params), doseq=True)}"


def build_run_url(scope: WorkflowScoped, run_id: str, **query: object) -> str:
    return build_url(None, scope, run_id=run_id, **query)
