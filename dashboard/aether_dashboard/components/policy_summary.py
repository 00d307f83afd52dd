"""A readable description of a policy, and the diff between two policies."""

from typing import Any, NamedTuple

from markupsafe import Markup

from aether.wire.guardrails import PolicyDocument, PolicyRule
from aether_dashboard.components.formatting import format_count, format_label
from aether_dashboard.components.markup import build_definition_list, build_tag
from aether_dashboard.components.payloads import format_value

METADATA_FIELDS = ("version", "created_at", "created_by", "tenant_id", "workflow_id")
FIELD_LABELS = {
    "mode": "Mode",
    "description": "Description",
    "allowed_actions": "Allowed actions",
    "blocked_actions": "Blocked actions",
    "require_approval_actions": "Need approval",
    "approval_ttl_seconds": "Approvals last",
    "allowed_tools": "Allowed tools",
    "blocked_tools": "Blocked tools",
    "allowed_functions": "Allowed functions",
    "blocked_functions": "Blocked functions",
    "allowed_models": "Allowed models",
    "allowed_prompts": "Allowed prompts",
    "allowed_decisions": "Allowed decisions",
    "dataset_version_policies": "Dataset versions",
    "argument_conditions": "Conditions",
    "argument_sources": "Argument sources",
    "limits": "Limits",
    "required_order": "Order",
    "function_contracts": "Contracts",
    "max_step_count": "Most steps",
    "max_latency_ms": "Longest run (ms)",
    "max_tokens": "Most tokens",
    "max_cost_usd": "Highest cost (USD)",
    "dynamic_baseline": "Learned",
}
MAX_CHIPS = 200
_OPERATOR_LABELS = {
    "min": "at least",
    "max": "at most",
    "one_of": "one of",
    "none_of": "none of",
    "matches": "matching",
}


class FieldDiff(NamedTuple):
    removed: list[str]
    added: list[str]


def strip_metadata(policy: PolicyDocument) -> PolicyDocument:
    """Return `policy` without its version metadata and null fields."""
    return {
        name: value for name, value in policy.items() if name not in METADATA_FIELDS and value is not None
    }


def _format_operand(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_operand, value)) or "nothing"
    return format_value(int(value) if isinstance(value, float) and value.is_integer() else value)


def _format_seconds(seconds: float) -> str:
    """Format without rounding, so that a diff shows every change: 7,200 is "2 h", and 90 is "90 s"."""
    units = (("d", 86_400), ("h", 3_600), ("min", 60))
    unit, size = next(
        ((unit, size) for unit, size in units if seconds > size and not seconds % size), ("s", 1)
    )
    return f"{_format_operand(seconds / size)} {unit}"


def _describe_condition(rule: PolicyDocument) -> str:
    if "path" in rule:
        return f"{rule['action']}: {rule['path']}"
    constraints = [
        f"{label} {_format_operand(rule[name])}" for name, label in _OPERATOR_LABELS.items() if name in rule
    ]
    suffix = ", if given" if rule.get("optional") else ""
    return f"{rule['action']}: {rule['argument']} is {' and '.join(constraints)}{suffix}"


def _describe_source_rule(rule: PolicyDocument) -> str:
    sources = [
        "the user" if source == "input" else f"a field of {source.removeprefix('tool:')}"
        for source in rule["allowed_sources"]
    ]
    requirement = f"comes from {' or '.join(sources)}" if sources else "is absent"
    suffix = ", or needs approval" if rule.get("require_approval") else ""
    return f"{rule['action']}: {rule['argument']} {requirement}{suffix}"


def _describe_limit(rule: PolicyDocument) -> str:
    maximums = []
    if "max_calls" in rule:
        maximums.append(format_count(rule["max_calls"], "call"))
    if "max_sum" in rule:
        maximums.append(f"a total {rule['argument']} of {_format_operand(rule['max_sum'])}")
    period = f" in {_format_seconds(rule['period_seconds'])}" if "period_seconds" in rule else ""
    return f"{rule['action']}: at most {' and '.join(maximums)} per {rule.get('per', 'run')}{period}"


def _describe_contract(function_name: str, rule: PolicyDocument) -> str:
    required_keys = rule.get("required_keys", [])
    parameters = [
        *required_keys,
        *(f"{key}?" for key in rule.get("allowed_keys", []) if key not in required_keys),
    ]
    if rule.get("allow_additional_keys", "allowed_keys" not in rule):
        parameters.append("…")
    return f"{function_name}({', '.join(parameters)})"


def describe_field(name: str, value: Any) -> list[str]:
    """Return one description for each entry of the policy field `name`, in order."""
    match name, value:
        case "argument_conditions", _:
            return [_describe_condition(rule) for rule in value]
        case "argument_sources", _:
            return [_describe_source_rule(rule) for rule in value]
        case "limits", _:
            return [_describe_limit(rule) for rule in value]
        case "required_order", _:
            return [f"{rule['action']} only after {rule['after']}" for rule in value]
        case "function_contracts", _:
            return [_describe_contract(function_name, rule) for function_name, rule in value.items()]
        case "approval_ttl_seconds", _:
            return [_format_seconds(value)]
        case "dynamic_baseline", _:
            settings = {key.replace("_", " "): item for key, item in value.items() if item is not False}
            return [
                key if item is True else f"{key}: {_format_operand(item)}" for key, item in settings.items()
            ]
        case _, dict():
            return [f"{key}: {_format_operand(item)}" for key, item in value.items()]
        case _, list():
            return value or ["(none)"]
    return [_format_operand(value)]


def describe_rule_name(rule_name: str) -> str:
    field_name, _, subject = rule_name.partition(".")
    return ": ".join(filter(None, (FIELD_LABELS.get(field_name, field_name), subject)))


def describe_rule(rule: PolicyRule) -> str:
    """Describe a rule of the stored policy, so that two on one argument can be told apart."""
    if rule.settings is None or "error" in rule.settings:
        return describe_rule_name(rule.rule)
    field_name, settings = rule.rule.partition(".")[0], dict(rule.settings)
    if field_name == "limits":
        settings["max_sum" if "argument" in settings else "max_calls"] = settings["max"]
    return describe_field(field_name, [settings])[0]


def describe_policy(policy: PolicyDocument) -> dict[str, list[str]]:
    """Map the label of each field that `policy` sets to the descriptions of its entries."""
    rules = strip_metadata(policy)
    names = [name for name in dict.fromkeys([*FIELD_LABELS, *rules]) if name in rules and name != "policy_id"]
    return {FIELD_LABELS.get(name, format_label(name)): describe_field(name, rules[name]) for name in names}


def diff_policies(old_policy: PolicyDocument, new_policy: PolicyDocument) -> dict[str, FieldDiff]:
    """Map the label of each field that differs to its removed and added entries."""
    old_fields, new_fields = describe_policy(old_policy), describe_policy(new_policy)
    diffs = {}
    for label in dict.fromkeys([*new_fields, *old_fields]):
        # An absent allow-list allows everything, so its removal must not look like a stricter policy.
        default = ["(anything)"] if label.startswith("Allowed") else []
        old_entries = dict.fromkeys(old_fields.get(label, default))
        new_entries = dict.fromkeys(new_fields.get(label, default))
        if old_entries.keys() != new_entries.keys():
            diffs[label] = FieldDiff(
                removed=[entry for entry in old_entries if entry not in new_entries],
                added=[entry for entry in new_entries if entry not in old_entries],
            )
    return diffs


def _build_chips(entries: list[str], tone: str, prefix: str = "") -> list[Markup]:
    labels = entries[:MAX_CHIPS]
    if len(entries) > MAX_CHIPS:
        labels.append(f"and {len(entries) - MAX_CHIPS:,} more")
    return [build_tag(f"span.chip.{tone}", prefix, label) for label in labels]


def build_policy_summary(policy: PolicyDocument) -> Markup:
    return build_definition_list(
        {label: _build_chips(entries, "neutral") for label, entries in describe_policy(policy).items()}
    )


def build_policy_diff(old_policy: PolicyDocument, new_policy: PolicyDocument) -> Markup:
    chips_by_label = {
        label: _build_chips(diff.removed, "danger", "− ") + _build_chips(diff.added, "success", "+ ")
        for label, diff in diff_policies(old_policy, new_policy).items()
    }
    return (
        build_definition_list(chips_by_label) if chips_by_label else build_tag("p.muted", "No rule differs.")
    )
