"""The inputs of one page render: the caller, the URL's query, and the API client."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from aether.typed_client import DeploymentApi, MonitorApi, WorkflowApi, iterate_items
from aether.wire.access import CallerIdentity, Role
from aether.wire.facts import Fact
from aether.wire.workflows import WorkflowSummary
from aether_dashboard.time_range import TimeBounds, TimeRange, parse_time_range
from aether_dashboard.time_zone import get_time_zone
from aether_dashboard.urls import Query, WorkflowScoped, build_url, get_workflow_key

MAX_WORKFLOWS = 1_000
ROLES_BY_PRIVILEGE: tuple[Role, ...] = ("viewer", "auditor", "operator", "admin")


class WorkflowIds(TypedDict, total=False):
    """Keyword arguments that restrict an API list to one workflow. An empty dict selects all workflows."""

    tenant_id: str
    workflow_id: str


class SeriesRange(TimeBounds):
    time_zone: str


@dataclass(frozen=True)
class PageContext:
    api: DeploymentApi
    caller: CallerIdentity
    query: Query
    workflows: list[WorkflowSummary]
    selected_workflow: WorkflowSummary | None
    """The workflow in the URL or, if the URL has none, the one with the most runs."""

    @property
    def workflow(self) -> WorkflowSummary:
        """The selected workflow. The layout renders a view with `requires_workflow` only if there is one."""
        if self.selected_workflow is None:
            raise LookupError("no workflow is selected")
        return self.selected_workflow

    @property
    def workflow_api(self) -> WorkflowApi:
        return WorkflowApi(self.api.client, self.workflow.tenant_id, self.workflow.workflow_id)

    @property
    def monitor_api(self) -> MonitorApi:
        return MonitorApi(self.api.client, self.workflow.tenant_id, self.workflow.workflow_id)

    @property
    def workflow_ids(self) -> WorkflowIds:
        if self.selected_workflow is None:
            return {}
        return {"tenant_id": self.workflow.tenant_id, "workflow_id": self.workflow.workflow_id}

    @cached_property
    def time_range(self) -> TimeRange:
        """Raises InvalidTimeRangeError, which the layout shows in place of the rest of the page."""
        return parse_time_range(self.query, get_time_zone())

    @property
    def series_range(self) -> SeriesRange:
        """Keyword arguments for an API call that groups the time range by day."""
        return {**self.time_range.bounds, "time_zone": get_time_zone().key}

    @property
    def cursor(self) -> str | None:
        return self.get_param("cursor")

    def get_param(self, name: str) -> str | None:
        """Return the last value of the query parameter `name`, or None if it is absent or empty."""
        return self.query.get(name, [""])[-1] or None

    def has_role(self, minimum_role: Role) -> bool:
        return self.caller.role in ROLES_BY_PRIVILEGE[ROLES_BY_PRIVILEGE.index(minimum_role) :]

    def build_current_url(self, **overrides: object) -> str:
        """Return the current URL with `overrides` applied. None removes a parameter."""
        return build_url(None, None, **{**self.query, **overrides})

    def is_simulated(self, scope: WorkflowScoped) -> bool:
        key = get_workflow_key(scope)
        return any(workflow.simulated and get_workflow_key(workflow) == key for workflow in self.workflows)

    def fetch_facts(self, dimensions: list[str], environment: str | None = None) -> list[Fact]:
        tenant_id, workflow_id = self.workflow.tenant_id, self.workflow.workflow_id
        return list(
            iterate_items(
                self.api.list_facts,
                tenant_id,
                workflow_id,
                dimension=dimensions,
                environment=environment,
                limit=1000,
            )
        )

    def fetch_fact_values(self, dimension: str) -> list[str]:
        """Return the values of `dimension`, such as `tool` or `model`, observed in the workflow's runs."""
        return sorted({fact.value for fact in self.fetch_facts([dimension])})
