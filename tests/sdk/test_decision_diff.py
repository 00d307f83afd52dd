import pytest
from pydantic import ValidationError

from aether.decision_diff import AlternativeNotFoundError, attach_tool_calls, diff_decision
from aether.masking import MASKED, TRUNCATED
from aether.wire.decision import DecisionRecord
from aether.wire.fields import format_validation_error


def make_decision(**fields):
    chosen = {"action": "full_refund", "cost": 500}
    return DecisionRecord(
        **{"chosen": chosen, "alternatives": [{"action": "escalate", "cost": 120}]} | fields
    )


@pytest.mark.parametrize(
    ("chosen", "alternative", "expected"),
    [
        (500, 120, -380),
        (0.1, 0.3, 0.2),
        ("12.50", 0, -12.5),
        (None, 120, None),
        (500, None, None),
        (500, "NaN", None),
        (500, True, None),
        (500, "1e999999999", None),
    ],
)
def test_opportunity_cost_is_alternative_minus_chosen_or_unknown(chosen, alternative, expected):
    record = make_decision(
        chosen={"action": "a", "cost": chosen}, alternatives=[{"action": "b", "cost": alternative}]
    )
    assert record.opportunity_costs()[0]["opportunity_cost"] == expected


def test_fields_recorded_on_one_side_only_or_masked_are_unknown():
    chosen = {"action": "a", "cost": 5, "queue": {"x": 1, "y": 2}, "csat": 0.9, "token": MASKED, "sent": True}
    alternative = {"action": "b", "cost": None, "queue": {"y": 2, "x": 1}, "token": MASKED, "sent": 1}
    fields = diff_decision(make_decision(chosen=chosen, alternatives=[alternative]), "b").fields
    assert {field.name: field.status for field in fields} == {
        "action": "CHANGED",
        "cost": "UNKNOWN",
        "queue": "SAME",
        "csat": "UNKNOWN",
        "token": "UNKNOWN",
        "sent": "CHANGED",
    }


@pytest.mark.parametrize(
    ("call", "status", "outputs"),
    [
        ({"type": "query", "outputs": {"paid": True}}, "RECORDED", {"paid": True}),
        ({"type": "Query", "outputs": None}, "RECORDED", None),
        ({"type": "query"}, "UNKNOWN", None),
        ({"type": "query", "outputs": {"card": MASKED}}, "UNKNOWN", None),
        ({"type": "query", "outputs": f"abc{TRUNCATED}"}, "UNKNOWN", None),
        ({"type": "query", "inputs": [MASKED], "outputs": 1}, "UNKNOWN", None),
        ({"type": "side_effect", "outputs": {"refund_id": 7}}, "SIMULATED", None),
        ({"outputs": 1}, "SIMULATED", None),
    ],
)
def test_only_a_fully_recorded_query_has_an_output(call, status, outputs):
    [tool] = diff_decision(make_decision(replay_payload={"tools": [{"name": "t", **call}]}), "escalate").tools
    assert (tool.status, tool.outputs, bool(tool.reason)) == (status, outputs, status == "UNKNOWN")


def test_the_single_tool_form_is_a_query():
    [tool] = diff_decision(
        make_decision(replay_payload={"tool": "policy", "inputs": {}, "outputs": [1]})
    ).tools
    assert (tool.name, tool.status, tool.outputs) == ("policy", "RECORDED", [1])


def test_decision_without_tools_uses_the_run_tool_calls_and_a_failed_query_is_unknown():
    lookup = {"name": "lookup", "kind": "tool", "tool_type": "query", "output_payload": 3}
    steps = [{"name": "plan"}, lookup, lookup | {"status": "failed"}, {"name": "x", "tool_name": "refund"}]
    tools = diff_decision(attach_tool_calls(make_decision(), steps)).tools
    assert [(tool.name, tool.status) for tool in tools] == [
        ("lookup", "RECORDED"),
        ("lookup", "UNKNOWN"),
        ("refund", "SIMULATED"),
    ]


def test_repeated_action_is_selected_by_index_and_an_unknown_action_lists_the_alternatives():
    record = make_decision(
        alternatives=[{"action": "part", "cost": 100}, {"action": "part", "cost": 200}, "deny"]
    )
    assert diff_decision(record, "part", 1).opportunity_cost == -300
    with pytest.raises(AlternativeNotFoundError, match=r"indexes \[0, 1\]"):
        diff_decision(record, "part")
    with pytest.raises(AlternativeNotFoundError, match="'deny'"):
        diff_decision(record, "full_refund")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chosen": {"cost": 1}}, 'chosen: needs an "action"'),
        ({"alternatives": ["a", 3]}, "alternatives[1]: needs"),
        ({"replay_payload": {"tools": [{"type": "query"}]}}, "replay_payload.tools[0].name"),
        ({"timestamp": "yesterday"}, "timestamp"),
        ({"schema_version": 2}, "schema_version"),
    ],
)
def test_validation_error_names_the_invalid_field(fields, message):
    with pytest.raises(ValidationError) as raised:
        make_decision(**fields)
    assert message in format_validation_error(raised.value)


@pytest.mark.parametrize(("costs", "status"), [(("500.00", 500), "SAME"), (("NaN", "NaN"), "UNKNOWN")])
def test_costs_are_compared_numerically(costs, status):
    chosen, alternative = ({"action": "a", "cost": cost} for cost in costs)
    assert (
        diff_decision(DecisionRecord(chosen=chosen, alternatives=[alternative]), "a").fields[1].status
        == status
    )
