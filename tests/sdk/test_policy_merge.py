import pytest

from aether.policy_merge import merge_edits, merge_suggestion

CONDITION = {"action": "refund", "argument": "amount", "max": 100}


def test_a_suggestion_adds_only_rules_for_what_the_policy_does_not_cover():
    policy = {
        "mode": "block",
        "allowed_tools": [],
        "argument_conditions": [CONDITION],
        "limits": [{"action": "refund", "max_calls": 1, "argument": "amount", "max_sum": 5}],
        "function_contracts": {"refund": {"required_keys": ["reason"]}},
        "dynamic_baseline": {"actions_from_history": True},
    }
    fee_condition = CONDITION | {"argument": "fee"}
    suggestion = {
        "mode": "warn",
        "allowed_tools": ["refund"],
        "allowed_actions": ["refund"],
        "argument_conditions": [CONDITION | {"max": 440}, fee_condition],
        "limits": [{"action": "refund", "max_calls": 4}],
        "function_contracts": {"refund": {}, "look": {}},
        "max_step_count": 8,
    }
    assert merge_suggestion(policy, suggestion) == policy | {
        "argument_conditions": [CONDITION, fee_condition],
        "function_contracts": policy["function_contracts"] | {"look": {}},
        "max_step_count": 8,
    }


@pytest.mark.parametrize(
    ("base", "edited", "latest", "expected"),
    [
        ({"mode": "warn"}, {"mode": "warn", "n": 1}, {"mode": "block"}, {"mode": "block", "n": 1}),
        ({"n": 1}, {"n": 2}, {"n": 3}, {"n": 2}),
        ({"n": 1, "m": 1}, {"m": 1}, {"n": 1}, {}),
        ({"list": ["a", "b"]}, {"list": ["b", "c"]}, {"list": ["a", "b", "d"]}, {"list": ["b", "d", "c"]}),
        ({}, {"list": ["a"]}, {"list": ["b"]}, {"list": ["b", "a"]}),
        ({"list": ["a"]}, {}, {"list": ["a", "b"]}, {"list": ["b"]}),
        ({"list": ["a"]}, {}, {"list": ["a"], "n": 1}, {"n": 1}),
        ({}, {"map": {"a": 1}}, {"map": {"b": 2}}, {"map": {"a": 1, "b": 2}}),
    ],
)
def test_concurrent_edits_are_both_kept(base, edited, latest, expected):
    assert merge_edits(base, edited, latest) == expected
