"""Conditions read text as numbers, and are violated by text that they cannot read."""

import operator
from decimal import Decimal
from itertools import product

import pytest

from support.runs import make_tool_step

OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
NUMBERS = [60, "60.00", "6e1", "500", 9.5, "-7", "1000000000000000000", "1000000000000000001"]
UNREADABLE_AMOUNTS = ["1,000.00", "$500", "5_00"]


def is_allowed(guarded, **arguments):
    return guarded.check_action("pay", arguments)["verdict"] == "pass"


@pytest.mark.parametrize("symbol", OPERATORS)
@pytest.mark.parametrize("template", ["$.a {} $.b", "!($.a {} $.b)"])
def test_a_comparison_of_arguments_agrees_with_decimal(guarded, symbol, template):
    guarded.put_policy(argument_conditions=[{"action": "pay", "path": template.format(symbol)}])
    for a, b in product(NUMBERS, repeat=2):
        expected = OPERATORS[symbol](Decimal(str(a)), Decimal(str(b))) != template.startswith("!")
        assert is_allowed(guarded, a=a, b=b) == expected, (a, b)
    for text, number in product(UNREADABLE_AMOUNTS, ["60.00", 60, "$60"]):
        assert not is_allowed(guarded, a=text, b=number), (text, number)
        assert not is_allowed(guarded, a=number, b=text), (text, number)


PATH_CASES = [
    (
        "$.amount <= $.balance",
        [{"amount": amount, "balance": "60.00"} for amount in ("0050", "5e1", " 60 ", "+.5")],
        [
            {"amount": amount, "balance": "60.00"}
            for amount in ("1e3", "0500", "NaN", "-inf", "", "1 000", True)
        ],
    ),
    ('$.amount <= "100"', [{"amount": "99"}, {"amount": 100}], [{"amount": "0500"}, {"amount": "$5"}]),
    ("$.amount != 0", [{"amount": "0.50"}], [{"amount": "0.00"}, {"amount": "zero"}]),
    ('$.amount != "0"', [{"amount": "5"}], [{"amount": "0.00"}, {"amount": "$0"}]),
    (
        "$.price * $.count - -$.fee <= 21",
        [{"price": "9.50", "count": "2", "fee": "2"}],
        [{"price": "9.50", "count": "2", "fee": "3"}],
    ),
    ("($.a + 1).abs() < $.b.floor()", [{"a": "-3", "b": "3.5"}], [{"a": "-4", "b": "3.5"}]),
    (
        "($.a-$.b).ABS()<=.5/* < */&&$.date[0]<>1e+1",
        [{"a": "1", "b": "1.5", "date": ["9"]}],
        [{"a": "1", "b": "2", "date": ["9"]}, {"a": 1, "b": 1, "date": ["10"]}],
    ),
    (
        '$.größe[*]*2<10&&$.to starts with"a"&&($.x>1)is unknown',
        [{"größe": ["4"], "to": "ann"}],
        [{"größe": ["5"], "to": "ann"}],
    ),
    ("$.a == $.b", [{"a": "ann", "b": "ann"}, {"a": "007", "b": "007"}], [{"a": "007", "b": "7"}]),
    ("$.a != $.b", [{"a": "ann", "b": "7"}, {"a": "007", "b": "008"}], [{"a": "007", "b": "7"}]),
    (
        '$.amount < 9 && $.id == "1234567890123456" && $.zip like_regex "^[0-9]{5}$"',
        [{"amount": "5.00", "id": "1234567890123456", "zip": "94107"}],
        [{"amount": "5.00", "id": "1234567890123457", "zip": "94107"}],
    ),
    (
        '$.limit == "none" || $.amount <= $.limit',
        [{"amount": "5", "limit": "none"}, {"amount": "5", "limit": "10"}],
        [{"amount": "5", "limit": "some"}],
    ),
    (
        '!exists($.items[*] ? (@.sku == "123" && @.price > 100))',
        [{"items": [{"sku": "123", "price": "99"}, {"sku": "7", "price": "$500"}]}],
        [{"items": [{"sku": "123", "price": price}]} for price in ("500", "$500", "1,000", None)],
    ),
    ("exists($.items[*] ? (@ > 100))", [{"items": ["$5", "500"]}], [{"items": ["$500"]}]),
    ('!exists($.items[*] ? (@.role == "admin"))', [{"items": [{}]}], [{"items": [{"role": "admin"}]}]),
    ("!exists($.** ? (@ > 100))", [{"a": {"b": "50"}}], [{"a": {"b": "500"}}]),
    ("$.items[last - 1] < $.items.size()", [{"items": ["1", 9]}], [{"items": ["10", 0]}]),
    (
        '$."a < (b" < 5 && $.note != "<1> && )"',
        [{"a < (b": "4", "note": ""}],
        [{"a < (b": 4, "note": "<1> && )"}],
    ),
    (
        "$.start < $.end",
        [
            {"start": "2026-01-09", "end": "2026-01-10"},
            {"start": "2026-01-09T10:00:00Z", "end": "2026-01-09T11:00:00Z"},
            {"start": "2026-01-09T12:00:00+02:00", "end": "2026-01-09T11:00:00+00:00"},
        ],
        [{"start": "2026-01-10", "end": "2026-01-09"}, {"start": "a", "end": "b"}],
    ),
    ('$.day.datetime() >= "2026-01-01".datetime()', [{"day": "2026-01-01"}], [{"day": "2025-12-31"}]),
    (
        "$.note != null && $.confirmed == true",
        [{"note": "", "confirmed": True}],
        [{"note": None, "confirmed": True}],
    ),
]
LIST_CASES = [
    (
        {"none_of": [1000]},
        [999, "1000.5"],
        [1000.0, "1e3", "01000", "1,000", "$1000", "1e003", "a lot", True],
    ),
    ({"none_of": ["60.00", "eve"]}, ["ann", 61, "a1"], [60, "60", "60.0", "$60"]),
    ({"none_of": ["1234567890123456789"]}, ["1234567890123456788"], ["1234567890123456789.0"]),
    ({"one_of": [60, "123"]}, ["60.00", 123], ["$60", "0123"]),
    ({"min": 0, "max": 60}, ["060", "60.00"], ["0500", "1e3", "60.0000000000000000001", *UNREADABLE_AMOUNTS]),
]


@pytest.mark.parametrize(
    ("condition", "valid", "invalid"),
    [({"path": path}, valid, invalid) for path, valid, invalid in PATH_CASES]
    + [
        (constraint | {"argument": "a"}, [{"a": a} for a in valid], [{"a": a} for a in invalid])
        for constraint, valid, invalid in LIST_CASES
    ],
)
def test_a_condition_in_checks_runs_and_backtests(guarded, condition, valid, invalid):
    policy = {"mode": "block", "argument_conditions": [{"action": "pay", **condition}]}
    guarded.put_policy(**policy)
    for arguments in valid + invalid:
        expected = "pass" if arguments in valid else "block"
        assert guarded.check_action("pay", arguments)["verdict"] == expected, arguments
        assert guarded.evaluate_run(make_tool_step("pay", **arguments))["verdict"] == expected, arguments
    assert guarded.run_backtest(policy)["blocked"] == len(invalid)


def test_a_sum_reads_text_exactly_and_is_violated_by_unreadable_text(guarded):
    guarded.put_policy(limits=[{"action": "pay", "argument": "amount", "max_sum": 0.3}])
    amounts = [*UNREADABLE_AMOUNTS, "1e3", "0500", "0.10", "2e-1", "0.0000000000000000001"]
    assert [amount for amount in amounts if is_allowed(guarded, amount=amount)] == ["0.10", "2e-1"]
