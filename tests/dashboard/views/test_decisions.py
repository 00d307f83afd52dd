import argparse
import re
import shlex

import pytest

from aether.wire.stored_decisions import StoredDecision
from aether_dashboard.components.decision_detail import format_replay_command
from aether_stack.cli.commands import replay as replay_command
from support.rendered_page import RenderedPage
from support.runs import make_run


def test_clicking_discarded_alternative_shows_its_diff(api, tenant, open_as_role):
    api.ingest_runs([make_run(tenant)])
    tools = [
        {"name": "lookup", "type": "query", "outputs": {"tier": "gold"}},
        {"name": "pay", "type": "side_effect"},
    ]
    decision = {
        "chosen": {"action": "full_refund", "cost": 500},
        "alternatives": [{"action": "coupon", "cost": 120}, {"action": "escalate"}],
        "replay_payload": {"tools": tools},
    }
    api.post("/decisions", decision | {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-0"})
    tab = open_as_role("viewer", run_id="run-0", tab="decisions")
    tab.assert_text_visible("380 cheaper", "cost unknown")
    tab.click_link("coupon")
    tab.assert_text_visible("full_refund against coupon", "gold", "simulated")
    tab.click_sidebar_link("Decisions")
    tab.assert_text_visible("Potential saving", "380")


def test_decision_page_hides_no_replay_and_shows_only_produced_costs(api, tenant):
    decision = {"tenant_id": tenant, "decision_id": "d 1", "chosen": {"action": "refund", "cost": 500}}
    api.post("/decisions", decision | {"alternatives": [{"action": "coupon", "cost": 120}]})
    record_diff = api.get("/decisions/d 1/replay", tenant_id=tenant, index=0)
    side_effects = [
        {"name": f"pay-{index}", "type": "side_effect", "status": "SIMULATED"} for index in range(130)
    ]
    # The first two repeat the record's cost, as diffs that an earlier SDK stored do.
    outcomes = [{"error": "KeyError: 'amount'"}, {}, {"result": {"cost": 150}, "opportunity_cost": -350}]
    outcomes += [{"result": "done", "tools": side_effects}] + [{"result": "done"}] * 2
    for index, outcome in enumerate(outcomes):
        replay = record_diff | {"source": "handler", "handler": f"handler_{index}"} | outcome
        api.post("/decisions/d 1/replays", replay, tenant_id=tenant)
    query = {"view": "decisions", "tenant_id": tenant, "decision": "d 1", "alternative": "0"}
    first_page, last_page = RenderedPage(api.url, api.create_key("viewer", tenant), query).list_pages()
    assert "Decision id d 1" in first_page.text
    assert first_page.app.code[0].value == f"aether-observer replay 'd 1' coupon --tenant={tenant}"
    assert re.findall(r"handler_(\d)", first_page.text + last_page.text) == list("543210")
    assert len(first_page.list_rows("In replay")) == 130
    assert re.findall("The handler's result: (.*?)\\.", first_page.text) == ["350 cheaper"]
    assert "The handler returned nothing" in first_page.text
    costs = [row["Alternative"] for row in last_page.list_rows("Field") if row["Field"] == "cost"]
    assert costs == ["120", "not produced"]


@pytest.mark.parametrize("text", ["plain", 'it\'s $(date) `id` "x"; y', "--json", "-"])
def test_replay_command_is_parsed_back_to_its_arguments(text):
    decision = StoredDecision.model_construct(
        decision_id=text, tenant_id=text, alternatives=[{"action": text}] * 2
    )
    parser = argparse.ArgumentParser()
    replay_command.add_arguments(parser)
    args = parser.parse_args(shlex.split(format_replay_command(decision, 1))[2:])
    assert (args.decision, args.action, args.tenant, args.index) == (text, text, text, 1)
