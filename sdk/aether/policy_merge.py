"""Merging policy documents: a suggestion into a policy, and concurrent edits of one policy."""

from typing import Any

from aether.wire.guardrails import PolicyDocument
from aether.wire.policy import MAX_RULES

_KEYED_FIELDS = ("function_contracts", "dataset_version_policies", "allowed_decisions")
_RULE_FIELDS = ("argument_conditions", "argument_sources", "limits")


def _get_rule_subject(rule: dict[str, Any]) -> tuple[str, str | None]:
    """The action and argument that `rule` restricts. A limit on the call count has no argument."""
    return rule["action"], None if "max_calls" in rule else rule.get("argument", rule.get("path"))


def merge_suggestion(policy: PolicyDocument, suggestion: PolicyDocument) -> PolicyDocument:
    """Return `policy` with the suggested rules for what it does not cover. None of its settings changes."""
    merged = dict(policy)
    learned_lists = {
        f"allowed_{name.removesuffix('_from_history')}"
        for name, setting in policy.get("dynamic_baseline", {}).items()
        if setting is True
    }
    for name, suggested in suggestion.items():
        existing = policy.get(name)
        if name in learned_lists:
            continue
        if existing is None:
            merged[name] = suggested
        elif name in _RULE_FIELDS:
            subjects = set(map(_get_rule_subject, existing))
            additions = [rule for rule in suggested if _get_rule_subject(rule) not in subjects]
            merged[name] = [*existing, *additions][:MAX_RULES]
        elif name in _KEYED_FIELDS and isinstance(existing, dict):
            new_keys = [key for key in suggested if key not in existing][: max(MAX_RULES - len(existing), 0)]
            merged[name] = existing | {key: suggested[key] for key in new_keys}
    return merged


def merge_edits(base: Any, edited: Any, latest: Any) -> Any:
    """Apply the changes from `base` to `edited` to `latest`. Where both set one value, `edited` wins."""
    if edited in (base, latest):
        return latest
    if isinstance(edited, dict) and isinstance(latest, dict):
        base = base if isinstance(base, dict) else {}
        merged = {
            key: merge_edits(base.get(key), edited.get(key), latest.get(key)) for key in latest | edited
        }
        return {key: value for key, value in merged.items() if value is not None}
    if latest != base and all(isinstance(value, list | None) for value in (base, edited, latest)):
        base, edited, latest = base or [], edited or [], latest or []
        kept = [item for item in latest if item in edited or item not in base]
        return kept + [item for item in edited if item not in base and item not in kept]
    return edited
