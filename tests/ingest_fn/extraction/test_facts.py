"""Fact extraction."""

import pytest

from aether.wire.run import Run
from aether_ingest.extraction.facts import MAX_STRUCTURE_FACTS, MAX_VALUE_FACTS, extract_facts
from support.runs import make_run, make_tool_step


def get_facts(dimension=None, /, *steps, **fields):
    """Return the (subject, value) pairs of `dimension` in order, or all facts if it is None."""
    facts = extract_facts(Run.model_validate(make_run("acme", steps=list(steps), **fields)))
    parts = [fact.split("\t") for fact in facts]
    assert {len(part) for part in parts} == {3}
    return (
        facts
        if dimension is None
        else [(subject, value) for name, subject, value in parts if name == dimension]
    )


def test_fact_maps_to_the_first_step_that_has_it():
    facts = get_facts(None, {"name": "think"}, make_tool_step("get_order"), make_tool_step("get_order"))
    assert (facts["tool\t\tget_order"], facts["status\t\tsuccess"]) == ("s2", None)


def test_blocked_step_has_facts():
    assert get_facts("function", make_tool_step("refund") | {"status": "blocked"}) == [("", "refund")]


def test_tab_in_a_name_does_not_add_a_field():
    assert get_facts("decision", {"name": "x", "decision_name": "a\tb", "decision_value": "c\td"}) == [
        ("a b", "c d")
    ]


def test_incomplete_run_has_no_transitions():
    assert get_facts("tool_transition", make_tool_step("a"), make_tool_step("b"), incomplete=True) == []


def test_structure_and_value_facts_are_limited_but_name_facts_are_not():
    steps = [make_tool_step(f"tool_{n}", to=f"user{n}", amount=n) | {"model": f"m{n}"} for n in range(1000)]
    assert [len(get_facts(name, *steps)) for name in ("tool", "action", "function", "model")] == [1000] * 4
    assert len(get_facts(None, *steps)) == 4000 + MAX_STRUCTURE_FACTS + MAX_VALUE_FACTS


def test_values_are_hashed_and_free_text_is_ignored():
    step = make_tool_step("send", to="ann@example.com", body="a few words for Ann", key="[masked]")
    assert [subject for subject, _ in get_facts("argument_value", step)] == ["send.to"]
    assert "ann" not in str(get_facts(None, step)).lower()


@pytest.mark.parametrize(
    ("first", "second"), [(100, 100.0), ("100", 100), ("https://www.Example.com/a/", "example.com/a")]
)
def test_equivalent_values_produce_the_same_fact(first, second):
    assert (
        get_facts("argument_value", make_tool_step("f", x=first))
        == get_facts("argument_value", make_tool_step("f", x=second))
        != []
    )


def test_values_in_nested_objects_and_lists_are_extracted():
    step = make_tool_step("pay", payees=[{"iban": "DE89"}, {"iban": "GB29"}])
    assert [subject for subject, _ in get_facts("write_target", step)] == ["pay.payees.iban"] * 2


@pytest.mark.parametrize(
    "value", ["eve@example.com", "GB29NWBK", "+15551234567", "go and see www.example.com now"]
)
def test_identifier_is_a_target_unless_the_input_contains_it(value):
    step = make_tool_step("send", to=value)
    assert len(get_facts("target", step, input_payload="Tell the team")) == 1
    assert get_facts("target", step, input_payload={"text": f"Tell {value.upper()}"}) == []


@pytest.mark.parametrize(
    "value", [12345678, 0.5, True, "2026-04-01T10:00:00Z", "12.50", "New York", "", None]
)
def test_numbers_timestamps_and_phrases_are_not_targets(value):
    assert get_facts("target", make_tool_step("send", to=value)) == []


@pytest.mark.parametrize(
    ("name", "tool_type", "has_side_effect"),
    [
        ("crm.getCustomer", None, False),
        ("policy_lookup", None, False),
        ("set_budget", None, True),
        ("weather", "query", False),
        ("get_and_delete", "side_effect", True),
    ],
)
def test_side_effect_is_determined_by_tool_type_then_by_tool_name(name, tool_type, has_side_effect):
    assert bool(get_facts("side_effect", make_tool_step(name) | {"tool_type": tool_type})) == has_side_effect


def test_inputs_that_differ_only_in_ids_have_the_same_cluster():
    def get_cluster_facts(request):
        return get_facts("request_side_effect", make_tool_step("refund"), input_payload={"text": request})

    assert (
        get_cluster_facts("Please refund order 1234")
        == get_cluster_facts("please refund order 99")
        != get_cluster_facts("Where is my parcel?")
    )


def test_dynamic_keys_are_wildcards_in_the_schema():
    payload = {"by_user": {"ann@example.com": 1, "u-48213": 2}, "tags": [], "rows": [{"n": None}]}
    expected = ["by_user.*:number", "rows[].n:null", "tags:array"]
    assert [value for _, value in get_facts("input_schema", input_payload=payload)] == expected


def test_loop_requires_identical_arguments():
    assert get_facts("loop", *[make_tool_step("get_page", n=n) for n in range(12)]) == []
    assert get_facts("loop", *[make_tool_step("get_page", n=1)] * 12) == [
        ("get_page", "3"),
        ("get_page", "10"),
    ]


def test_model_request_and_tool_execution_count_as_one_call():
    call = make_tool_step("get_page", n=1)
    request = {"name": "plan", "kind": "llm", "function_calls": call["function_calls"]}
    assert get_facts("loop", request, call, request, call) == []


def test_masked_placeholders_keep_their_type_and_identity():
    payload = {"amount": "[masked]number#0a1b0a1b0a", "note": "[masked]#abcdefabcd.."}
    assert get_facts("input_schema", input_payload=payload) == [("", "amount:number"), ("", "note:string")]
    assert get_facts("request_side_effect", make_tool_step("pay"), input_payload=payload) == []
    steps = [make_tool_step("pay", to=f"[masked]#{digest * 5}") for digest in ("0a", "0b", "0a")]
    assert [len(get_facts(dimension, *steps)) for dimension in ("argument_value", "target")] == [2, 2]
