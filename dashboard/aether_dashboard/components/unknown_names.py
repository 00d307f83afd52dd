"""The warning about a tenant, workflow or environment that no run has, because it may be misspelled."""

from collections.abc import Iterable
from difflib import get_close_matches

from markupsafe import Markup

from aether_dashboard.components.markup import build_notice
from aether_dashboard.page_context import PageContext


def _build_unknown_name_notice(noun: str, name: str, known_names: set[str]) -> Markup:
    matches = get_close_matches(name, known_names, n=1)
    advice = f"Did you mean {matches[0]}?" if matches else "Check its spelling."
    return build_notice(f"No run has come from the {noun} {name} yet. {advice}", "warning")


def build_unknown_scope_notice(
    context: PageContext, tenant_id: str, workflow_id: str | None = None, environments: Iterable[str] = ()
) -> Markup | None:
    workflows = [workflow for workflow in context.workflows if workflow.tenant_id == tenant_id]
    if not workflows:
        return _build_unknown_name_notice("tenant", tenant_id, {item.tenant_id for item in context.workflows})
    matching = [workflow for workflow in workflows if workflow_id in (None, workflow.workflow_id)]
    if workflow_id and not matching:
        return _build_unknown_name_notice("workflow", workflow_id, {item.workflow_id for item in workflows})
    known_environments = {name for workflow in matching for name in workflow.environments}
    if unknown_environments := sorted(set(environments) - known_environments):
        return _build_unknown_name_notice(
            "environment", " or ".join(unknown_environments), known_environments
        )
    return None
