"""Warnings about a name in a policy that no run has shown. A misspelled name silently disables its rule."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import partial

from aether.typed_client import DeploymentApi, iterate_items
from aether.wire.guardrails import PolicyDocument

MAX_WARNINGS = 10
_NAME_FIELDS = (
    *("blocked_actions", "blocked_tools", "blocked_functions", "require_approval_actions"),
    *("allowed_actions", "allowed_tools", "allowed_functions", "function_contracts"),
)
_RULE_FIELDS = ("argument_conditions", "argument_sources", "limits", "required_order")


def fetch_call_names(api: DeploymentApi, tenant_id: str, workflow_id: str) -> set[str]:
    """Return the actions, tools and functions of the workflow's assessed runs."""
    list_facts = partial(api.list_facts, tenant_id, workflow_id, dimension=["action", "tool", "function"])
    return {fact.value for fact in iterate_items(list_facts, limit=1000)}


def suggest_nearest_name(name: str, observed_names: Collection[str]) -> str:
    """Return a question to append to a warning, or "" if none of `observed_names` resembles `name`."""
    names_by_lowercase = {observed.lower(): observed for observed in sorted(observed_names)}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1)
    return f" Did you mean {names_by_lowercase[matches[0]]!r}?" if matches else ""


def _iterate_call_names(policy: PolicyDocument) -> Iterator[str]:
    for field in _RULE_FIELDS:
        for rule in policy.get(field) or ():
            yield from filter(None, (rule["action"], rule.get("after")))
            sources = rule.get("allowed_sources", ())
            yield from (source.removeprefix("tool:") for source in sources if source != "input")
    for field in _NAME_FIELDS:
        yield from policy.get(field) or ()


def describe_unobserved_names(policy: PolicyDocument, observed_names: Collection[str]) -> list[str]:
    """Return a sentence for each call name in the valid `policy` that is not in `observed_names`."""
    names = [name for name in dict.fromkeys(_iterate_call_names(policy)) if name not in observed_names]
    warnings = [
        f"No stored run has called {name!r}.{suggest_nearest_name(name, observed_names)}"
        for name in names[:MAX_WARNINGS]
    ]
    if len(names) > MAX_WARNINGS:
        warnings.append(f"No stored run has called {len(names) - MAX_WARNINGS:,} more of the names.")
    return warnings
