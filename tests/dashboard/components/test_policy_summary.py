from aether.wire.policy import Policy
from aether_dashboard.components.policy_form import validate_policy
from aether_dashboard.components.policy_summary import FIELD_LABELS, describe_policy, diff_policies


def test_every_policy_field_has_label():
    assert set(Policy.model_fields) - set(FIELD_LABELS) == {"policy_id", "tenant_id", "workflow_id"}


def test_structured_rules_are_described():
    policy = {
        "argument_conditions": [{"action": "refund", "argument": "amount", "max": 100}],
        "limits": [{"action": "refund", "per": "user", "period_seconds": 60, "max_calls": 1}],
        "approval_ttl_seconds": 2_592_000,
        "required_order": [{"action": "refund", "after": "verify"}],
        "function_contracts": {"route": {"required_keys": ["a"], "allowed_keys": ["a", "b"]}},
    }
    assert describe_policy(validate_policy(policy)) == {
        "Mode": ["warn"],
        "Conditions": ["refund: amount is at most 100"],
        "Limits": ["refund: at most 1 call per user in 60 s"],
        "Approvals last": ["30 d"],
        "Order": ["refund only after verify"],
        "Contracts": ["route(a, b?)"],
    }


def test_diff_distinguishes_empty_from_absent_allow_list_and_ignores_metadata():
    old_policy = {"version": 1, "mode": "warn", "blocked_actions": ["a", "b"]}
    new_policy = {"version": 2, "mode": "warn", "blocked_actions": ["b", "c"], "allowed_tools": []}
    assert diff_policies(old_policy, new_policy) == {
        "Blocked actions": (["a"], ["c"]),
        "Allowed tools": (["(anything)"], ["(none)"]),
    }


def test_diff_shows_removed_allow_list_as_allowing_anything():
    assert diff_policies({"allowed_tools": ["a"]}, {}) == {"Allowed tools": (["a"], ["(anything)"])}
