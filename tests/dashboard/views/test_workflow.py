from playwright.sync_api import expect

from aether.wire.workflows import UsageTotals
from aether_dashboard.components.cost_report import build_usage_table
from support.dashboard_data import WORKFLOW, ingest_runs_with_shift
from support.runs import make_run


def test_shift_appears_in_timeline_graph_facts_and_comparison(api, tenant, open_as_role):
    ingest_runs_with_shift(api, tenant)
    tab = open_as_role("viewer", view="workflow")
    tab.assert_text_visible("planner-v2 first appeared", "shift")
    tab.select_tab("Graph")
    expect(tab.page.get_by_test_id("stGraphVizChart")).to_contain_text("refund")
    tab.select_tab("Facts")
    tab.fill_field("Search facts", "refund")
    expect(tab.main.locator("table")).not_to_contain_text("gpt-4o")
    tab.click_sidebar_link("Compare")
    tab.assert_text_visible("tool: refund", "changed", "not significant")


def test_timeline_bar_of_first_run_is_visible(api, tenant, open_as_role):
    api.ingest_runs([make_run(tenant)])
    bar = open_as_role("viewer").main.locator(".mark-rect.role-mark path").first
    expect(bar).to_be_visible()
    assert 20 < bar.bounding_box()["width"] < 200


def test_unpriced_usage_has_token_bar_and_unknown_cost():
    usage = UsageTotals(
        key="m",
        calls=2,
        unpriced_calls=2,
        input_tokens=7,
        output_tokens=3,
        cached_input_tokens=0,
        cost_usd=None,
    )
    html = build_usage_table(WORKFLOW, [usage], "model", usage)
    assert "width:100.00%" in html
    assert "–" in html
    assert "$" not in html
