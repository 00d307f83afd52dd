from contextlib import ExitStack

from playwright.sync_api import expect

from aether_ingest.app import create_app
from support.deployment import serve_app
from support.runs import make_run, make_tool_step


def test_viewer_role_has_no_write_controls(api, tenant, workflow_url, open_as_role):
    api.put(f"{workflow_url}/guardrails/policy", {"mode": "warn", "blocked_actions": ["refund"]})
    api.ingest_runs(
        [
            make_run(tenant, index, steps=[make_tool_step("lookup" if index < 40 else "refund")])
            for index in range(60)
        ]
    )
    tab = open_as_role("viewer", view="guardrails", tab="policy")
    tab.assert_text_visible("Blocked actions")
    sidebar = tab.page.get_by_test_id("stSidebar").inner_text()
    assert [view for view in ("Runs", "Audit", "Try it", "Settings") if view in sidebar] == ["Runs"]
    expect(tab.main.get_by_role("button")).to_have_count(0)
    tab.click_sidebar_link("Alerts")
    tab.click_link("Behaviour shifted")
    tab.assert_text_visible("Likely cause")
    expect(tab.main.get_by_role("button")).to_have_count(0)
    tab.open_view(view="settings")
    tab.assert_text_visible("needs the operator role")


def test_api_outage_shows_error_and_retry_button(api, tenant, create_dashboard, create_tab):
    api.ingest_runs([make_run(tenant)])
    app = create_app(api.db.settings)
    with ExitStack() as api_server:
        api_server.callback(app.state.db.close)
        tab = create_tab(create_dashboard(api_server.enter_context(serve_app(app))))
        tab.sign_in(api.create_key("viewer", tenant))
    tab.click_sidebar_link("Runs")
    tab.assert_text_visible("Aether's API is not responding")
    expect(tab.get_button("Try again")).to_be_visible()
