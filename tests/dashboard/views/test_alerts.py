from playwright.sync_api import expect

from support.dashboard_data import ingest_runs_with_shift


def test_alert_links_to_cause_and_example_run(api, tenant, open_as_role):
    ingest_runs_with_shift(api, tenant)
    tab = open_as_role("viewer", view="experiments")
    tab.click_sidebar_link("Alerts")
    tab.click_link("Behaviour shifted")
    tab.assert_text_visible("Likely cause", "planner-v2 first appeared", "100%", "Example runs")
    tab.main.locator("a.stretched-link").first.click()
    tab.assert_text_visible("refund")
    assert int(tab.query["run_id"].removeprefix("run-")) >= 60
    tab.select_tab("Diff")
    tab.assert_text_visible("1 added, 1 missing, 1 changed")


def test_operator_acknowledges_reopens_and_accepts_alert(api, tenant, workflow_url, open_as_role):
    ingest_runs_with_shift(api, tenant)
    (alert,) = api.get(f"{workflow_url}/alerts", type="shift")["items"]
    tab = open_as_role("operator", view="alerts", alert=alert["id"])
    tab.fill_field("Note", "we shipped this")
    tab.click_button("Acknowledge")
    tab.assert_text_visible("Acknowledged by test operator", "we shipped this")
    tab.click_sidebar_link("Overview")
    tab.assert_text_visible("Mean latency")
    expect(tab.main.locator(".badge", has_text="shift")).to_have_count(0)
    tab.open_view(view="alerts", tenant_id=tenant, workflow_id="support", alert=alert["id"])
    tab.click_button("Reopen")
    tab.assert_text_visible("Reopened.")
    assert api.get(f"{workflow_url}/alerts/{alert['id']}")["state"] == "open"
    tab.click_button("Accept as normal")
    tab.assert_text_visible("Accepted by test operator")
    history = api.get(f"{workflow_url}/alerts/{alert['id']}")["history"]
    assert [(entry["action"], entry["note"]) for entry in history] == [
        ("acknowledge", "we shipped this"),
        ("reopen", None),
        ("accept", None),
    ]
    tab.click_button("Reopen")
    expect(tab.get_button("Resolve")).to_be_enabled()
    assert api.get(f"{workflow_url}/alerts/{alert['id']}")["state"] == "open"


def test_another_operators_action_reaches_the_feed_and_rejects_a_stale_click(
    api, tenant, workflow_url, open_as_role
):
    ingest_runs_with_shift(api, tenant)
    (alert,) = api.get(f"{workflow_url}/alerts", type="shift")["items"]
    alert_url = f"{workflow_url}/alerts/{alert['id']}"
    tab = open_as_role("operator", view="alerts", type="shift")
    tab.assert_text_visible("Behaviour shifted")
    api.post(f"{alert_url}/acknowledge")
    tab.assert_text_visible("acknowledged")

    tab.click_link("Behaviour shifted")
    tab.fill_field("Note", "intended")
    api.post(f"{alert_url}/resolve", {"note": "rolled back"})
    tab.click_button("Accept as normal")
    tab.assert_text_visible(
        "changed by admin in the meantime, and is resolved", "Resolved by admin", "rolled back"
    )
    expect(tab.page.get_by_label("Note", exact=True)).to_have_value("intended")
    assert api.get(alert_url)["state"] == "resolved"
