"""The names of rules that restrict the same argument, and what a waiver covers."""

from datetime import UTC, datetime, timedelta

from aether.wire.guardrails import RevokedWaiver

SHARED_NAME = "argument_conditions.refund.amount"
LOOSE, STRICT = ({"action": "refund", "argument": "amount", "max": maximum} for maximum in (440, 100))


def get_names_by_maximum(guarded):
    return {
        rule["settings"]["max"]: rule["rule"] for rule in guarded.api.get(f"{guarded.path}/rules")["items"]
    }


def create_waiver(guarded, rule, hours=1):
    expires_at = (datetime.now(UTC) + timedelta(hours=hours)).isoformat()
    return guarded.api.post(
        f"{guarded.path}/waivers", {"rule": rule, "reason": "r", "expires_at": expires_at}
    )


def revoke_waiver(guarded, waiver):
    response = guarded.api.admin.delete(f"{guarded.path}/waivers/{waiver['id']}")
    return RevokedWaiver.model_validate(response.json()).describe_effect(lambda _: "T")


def list_enforced_maximums(guarded):
    violations = guarded.check_action("refund", {"amount": 500})["violations"]
    return [violation["expected"]["max"] for violation in violations if not violation["waived"]]


def test_the_strictest_violated_condition_is_reported_first(guarded):
    guarded.put_policy(argument_conditions=[LOOSE, STRICT, LOOSE])
    assert list_enforced_maximums(guarded) == [100, 440]
    assert guarded.list_incidents()[0]["summary"] == "amount of refund (500) is above 100"


def test_a_waiver_stays_with_its_condition_when_others_are_added_or_removed(guarded):
    guarded.put_policy(argument_conditions=[LOOSE, STRICT])
    waiver = create_waiver(guarded, get_names_by_maximum(guarded)[440])
    for conditions, expected in (([STRICT, LOOSE], [100]), ([LOOSE], []), ([STRICT], [100])):
        guarded.put_policy(argument_conditions=conditions)
        assert list_enforced_maximums(guarded) == expected
    assert revoke_waiver(guarded, waiver).endswith("is no longer in the policy")
    assert get_names_by_maximum(guarded) == {100: SHARED_NAME}
    create_waiver(guarded, SHARED_NAME)
    guarded.put_policy(argument_conditions=[LOOSE, STRICT])
    assert list_enforced_maximums(guarded) == [440]


def test_a_waiver_of_the_shared_name_covers_each_condition(guarded):
    guarded.put_policy(argument_conditions=[LOOSE, STRICT])
    names = get_names_by_maximum(guarded)
    waiver = create_waiver(guarded, SHARED_NAME)
    assert list_enforced_maximums(guarded) == []
    create_waiver(guarded, names[440])
    expected = f"{names[100]} applies again; {names[440]} is still waived by admin until T"
    assert revoke_waiver(guarded, waiver) == expected
    assert list_enforced_maximums(guarded) == [100]


def test_limits_with_the_same_scope_are_waived_separately(guarded):
    guarded.put_policy(limits=[{"action": "refund", "argument": "amount", "max_sum": n} for n in (440, 100)])
    create_waiver(guarded, get_names_by_maximum(guarded)[100])
    assert list_enforced_maximums(guarded) == [440]


def test_a_rule_applies_again_only_after_its_last_waiver_is_revoked(guarded):
    guarded.put_policy(argument_conditions=[STRICT])
    first, second = (create_waiver(guarded, SHARED_NAME, hours) for hours in (1, 2))
    assert revoke_waiver(guarded, second) == f"{SHARED_NAME} is still waived by admin until T"
    assert list_enforced_maximums(guarded) == []
    assert revoke_waiver(guarded, first) == f"{SHARED_NAME} applies again"
    assert list_enforced_maximums(guarded) == [100]
