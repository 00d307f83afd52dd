import asyncio
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pytest
from pydantic import BaseModel, Field, SecretStr

import aether
from support.replay_tools import (
    Order,
    executed,
    get_statuses,
    increment_counter,
    lookup,
    read_credentials,
    refund,
)

if TYPE_CHECKING:
    from uuid import UUID as OrderId


@pytest.mark.parametrize("by_id", [False, True])
def test_queries_return_recorded_outputs_and_side_effects_are_simulated(api, decision, by_id):
    def handler(alternative, context):
        amount = lookup(order_id=context["order_id"]).amount * alternative["share"]
        return {"cost": amount, "receipt": refund(amount)["id"], "other": lookup("o2")}

    diff = aether.replay(decision.decision_id if by_id else decision, "partial", handler)
    assert (executed, diff.error, diff.opportunity_cost, diff.result["other"]) == ([], None, -350, None)
    assert get_statuses(diff.tools) == [
        ("lookup", "RECORDED"),
        ("refund", "SIMULATED"),
        ("lookup", "RECORDED"),
    ]
    assert (diff.tools[1].inputs, diff.chosen_tools[-1].inputs) == ({"amount": 150}, {"amount": 500})
    assert "SIMULATED" in diff.result["receipt"]
    [stored_replay] = api.get(f"/decisions/{decision.decision_id}")["replays"]
    assert (stored_replay["replay_id"], stored_replay["opportunity_cost"], diff.stored) == (
        diff.replay_id,
        -350,
        True,
    )


@pytest.mark.parametrize(
    ("handler", "expected_message"),
    [
        (lambda _: lookup("o3"), "no call with these inputs"),
        (lambda _: lookup("o1", "USD"), "no call with these inputs"),
        (lambda _: read_credentials(), "masked"),
        (lambda _: "paid" if refund(1)["ok"] else "failed", "refund was simulated"),
        (lambda _: 1 + refund(1)["fee"], "refund was simulated"),
    ],
)
def test_unrecorded_value_raises_in_handler(decision, handler, expected_message):
    diff = aether.replay(decision, "partial", handler)
    assert (executed, diff.result) == ([], None)
    assert diff.error.startswith("NotRecorded")
    assert expected_message in diff.error


@pytest.mark.parametrize("get_cost", [lambda: lookup("o3").amount, lambda: int(refund(1)["fee"])])
def test_fallback_for_unrecorded_value_gives_unknown_cost(decision, get_cost):
    def handler(_):
        try:
            return {"cost": get_cost()}
        except Exception:
            return {"cost": 0}

    diff = aether.replay(decision, "partial", handler)
    cost = diff.fields[1]
    assert (diff.result, diff.opportunity_cost) == ({"cost": 0}, None)
    assert (cost.name, cost.alternative, cost.status) == ("cost", None, "UNKNOWN")


@pytest.mark.parametrize("handler", [lambda _: 1 / 0, lambda _: None, lambda _: {"note": "sent"}])
def test_handler_that_returns_no_cost_has_unknown_cost(decision, handler):
    diff = aether.replay(decision, "partial", handler, store=False)
    cost = diff.fields[1]
    assert (diff.opportunity_cost, cost.name, cost.alternative, cost.status) == (
        None,
        "cost",
        None,
        "UNKNOWN",
    )
    assert diff.alternative["cost"] is not None


def test_handler_that_calls_sys_exit_returns_diff(decision):
    diff = aether.replay(decision, "partial", lambda _: sys.exit(refund(1) is None))
    assert (diff.error, get_statuses(diff.tools)) == ("SystemExit: False", [("refund", "SIMULATED")])


class Account(BaseModel):
    credit: int = Field(0, alias="creditLimit")
    tags: set[str] = {"a", "b", "c"}
    orders: dict[int, Order] = {7: Order(1)}


@dataclass
class Invoice:
    number: int
    total: int = field(default=0, repr=False)


def replay_query_output(tenant, value, annotation, expected):
    """Compare in the handler, because its result reaches the caller as JSON."""

    def query() -> annotation:
        return value

    query = aether.tool(query=True)(query)
    with aether.run("support", tenant):
        query()
        record = aether.record_decision(chosen="a", alternatives=["b"])
    diff = aether.replay(record, "b", lambda _: query() == expected, store=False)
    return diff.error == expected if diff.error else diff.result


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (Account(creditLimit=900), Account, Account(creditLimit=900)),
        ([Invoice(1, 77)], list[Invoice], [{"number": 1}]),
        ("007", int, "007"),
        (SecretStr("pin"), SecretStr, "NotRecorded: query: the recorded output was masked"),
    ],
)
def test_deserialized_output_has_no_added_defaults_or_coerced_values(
    configured, tenant, value, annotation, expected
):
    assert replay_query_output(tenant, value, annotation, expected) is True


@pytest.mark.parametrize("by_id", [False, True])
def test_each_decision_replays_query_outputs_from_its_position_in_run(configured, tenant, by_id):
    account, records = [300], []
    balance = aether.tool("balance", query=True)(lambda: account[0])
    with aether.run("support", tenant):
        lookup("o1")
        for _ in range(3):
            balance()
            records.append(aether.record_decision(chosen="pay", alternatives=["wait"]))
            refund(100)
            account[0] -= 100
    diffs = [
        aether.replay(
            record.decision_id if by_id else record, "wait", lambda _: [balance(), lookup("o1").amount]
        )
        for record in records
    ]
    assert [diff.result for diff in diffs] == [[300, 500], [200, 500], [100, 500]]


def test_repeated_query_returns_outputs_in_order_inside_running_loop(decision):
    async def handler(_):
        return [await increment_counter() for _ in range(3)]

    async def run_notebook_cell():
        return aether.replay(decision, "partial", handler)

    assert asyncio.run(run_notebook_cell()).result == [1, 2, 2]


def test_type_checking_only_annotations_do_not_break_replay(configured, tenant):
    @aether.tool(query=True)
    def find_order(order_id: OrderId) -> Order:
        return Order(500)

    @aether.step
    def handler(alternative: OrderId):
        return find_order("o1").amount

    with aether.run("support", tenant):
        find_order("o1")
        record = aether.record_decision(chosen="full", alternatives=["partial"])
    assert aether.replay(record, "partial", handler).result == 500


def test_queries_with_identical_masked_inputs_replay_as_unknown(configured, tenant):
    aether.set_mask(lambda value: {"who": "***"} if "who" in str(value) else value)
    length = aether.tool("length", query=True)(lambda who: len(who))
    with aether.run("support", tenant):
        length("Al"), length("Grace")
        record = aether.record_decision(chosen="a", alternatives=["b"], context={"who": "Grace"})
    diff = aether.replay(record.decision_id, "b", lambda _, context: length(context["who"]))
    assert (diff.result, get_statuses(diff.tools)) == (None, [("length", "UNKNOWN")])
