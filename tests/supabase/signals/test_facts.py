"""Fact search and the transition graph."""

from datetime import datetime, timedelta

import pytest

from support.runs import START, make_run, make_tool_step


def get_start_time(index):
    return START + timedelta(minutes=10 * index)


@pytest.fixture
def search_facts(api, tenant):
    """Thirty runs on one model and path, then thirty on another."""

    def make_steps(model, tool):
        return [{"name": "plan", "model": model}, make_tool_step("get_order", id=7), make_tool_step(tool)]

    old, new = make_steps("gpt-4o", "issue_refund"), make_steps("claude-opus", "send_voucher")
    api.ingest_runs([make_run(tenant, index, steps=old if index < 30 else new) for index in range(60)])
    return lambda **params: api.get("/facts", tenant_id=tenant, workflow_id="support", **params)


def get_values(page):
    return {item["value"] for item in page["items"]}


def test_a_fact_has_its_validity_period_and_first_step(search_facts):
    [fact] = search_facts(query="refund", dimension="tool")["items"]
    assert fact["fact"] == "Tool issue_refund was called."
    assert (fact["run_count"], fact["first_run_id"], fact["step_id"]) == (30, "run-0", "s3")
    assert datetime.fromisoformat(fact["first_seen"]) == get_start_time(0)
    assert (fact["state"], datetime.fromisoformat(fact["valid_until"])) == ("vanished", get_start_time(29))


@pytest.mark.parametrize("query", ["gpt-4o", "GPT", "gp", "models gpt", " 4o ", "model: 'gpt' & !(\\"])
def test_search_matches_words_stems_and_prefixes(search_facts, query):
    assert get_values(search_facts(query=query)) == {"gpt-4o"}


@pytest.mark.parametrize("query", ["gemini", "gpt voucher", "%", "'"])
def test_search_requires_every_word(search_facts, query):
    assert search_facts(query=query)["items"] == []


def test_search_supports_non_latin_scripts(api, tenant, search_facts):
    api.observe_run(make_run(tenant, 60, steps=[make_tool_step("환불_처리")]))
    assert get_values(search_facts(query="환불", dimension="tool")) == {"환불_처리"}


def test_as_of_returns_the_facts_valid_at_that_time(search_facts):
    def list_models(index):
        return get_values(search_facts(dimension="model", as_of=get_start_time(index).isoformat()))

    assert [list_models(-1), list_models(10), list_models(45)] == [set(), {"gpt-4o"}, {"claude-opus"}]


def test_pagination_returns_every_fact_newest_first(search_facts):
    all_items, paged, cursor = search_facts(limit=1000)["items"], [], ""
    while cursor is not None:
        page = search_facts(limit=7, cursor=cursor)
        paged, cursor = paged + page["items"], page["next"]
    assert paged == all_items
    assert len(all_items) > 14
    assert [all_items[0]["first_run_id"], all_items[-1]["first_run_id"]] == ["run-30", "run-0"]


def test_digests_are_listed_only_when_their_dimension_is_requested(search_facts):
    assert "argument_value" not in {item["dimension"] for item in search_facts(limit=1000)["items"]}
    assert [item["subject"] for item in search_facts(dimension="argument_value")["items"]] == ["get_order.id"]


def test_the_graph_marks_new_and_vanished_paths(api, workflow_url, search_facts):
    graph = api.get(workflow_url + "/graph")
    assert {
        (edge["source"], edge["target"]): (edge["run_count"], edge["state"]) for edge in graph["edges"]
    } == {
        ("(start)", "get_order"): (60, "established"),
        ("get_order", "issue_refund"): (30, "vanished"),
        ("issue_refund", "(end)"): (30, "vanished"),
        ("get_order", "send_voucher"): (30, "new"),
        ("send_voucher", "(end)"): (30, "new"),
    }
    counts = {"(start)": 60, "get_order": 60, "issue_refund": 30, "send_voucher": 30, "(end)": 60}
    assert {node["id"]: node["run_count"] for node in graph["nodes"]} == counts
    assert (graph["runs"], graph["environment"], graph["truncated"]) == (60, "default", False)


def test_the_graph_supports_of_as_of_and_limit(api, workflow_url, search_facts):
    past = api.get(workflow_url + "/graph", of="action", as_of=get_start_time(5).isoformat())
    assert {node["id"] for node in past["nodes"]} == {"(start)", "get_order", "issue_refund", "(end)"}
    truncated = api.get(workflow_url + "/graph", limit=1)
    assert (truncated["truncated"], [edge["target"] for edge in truncated["edges"]]) == (True, ["get_order"])


def test_each_environment_has_its_own_facts(api, tenant, workflow_url, search_facts):
    api.observe_run(make_run(tenant, 99, environment="staging"))
    assert get_values(search_facts(dimension="tool", environment="staging")) == {"lookup"}
    assert api.get(workflow_url + "/graph")["environment"] == "default"
    assert len(api.get(workflow_url + "/graph", environment="staging")["edges"]) == 2
    assert api.get(workflow_url + "/graph", environment="nowhere")["edges"] == []


def test_an_unknown_workflow_has_no_facts(api, tenant, workflow_url):
    assert api.get("/facts", tenant_id=tenant, workflow_id="support")["items"] == []
    assert api.get(workflow_url + "/graph")["nodes"] == []


def test_facts_require_the_viewer_role_in_their_tenant(api, tenant, workflow_url):
    for path in (f"/facts?tenant_id={tenant}&workflow_id=support", workflow_url + "/graph"):
        keys = [("viewer", tenant), ("viewer", "other"), ("agent", tenant)]
        assert [api.create_role_client(*key).get(path).status_code for key in keys] == [200, 403, 403]


@pytest.mark.parametrize("parameter", ["as_of=soon", "cursor=x"])
def test_an_invalid_parameter_is_rejected(api, tenant, search_facts, parameter):
    assert api.admin.get(f"/facts?tenant_id={tenant}&workflow_id=support&{parameter}").status_code == 422


def test_the_public_view_returns_the_same_facts(api, tenant, search_facts):
    query = (
        "select value, run_count from aether_facts where tenant_id = %s and dimension = 'model' order by 1"
    )
    assert [tuple(row.values()) for row in api.execute_sql(query, tenant)] == [
        ("claude-opus", 30),
        ("gpt-4o", 30),
    ]
