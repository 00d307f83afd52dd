from support.monitored_runs import make_recent_run


def test_operator_previews_creates_and_pauses_a_monitor(api, tenant, workflow_url, open_as_role):
    api.ingest_runs([make_recent_run(tenant, index, latency_ms=4000) for index in range(10)])
    tab = open_as_role("operator", view="monitors")
    tab.click_button("New monitor")
    tab.assert_text_visible("Would not have fired")
    tab.select_option("Metric", "p95 latency")
    tab.fill_field("Threshold (seconds)", "2.5")
    tab.assert_text_visible("Would have fired 1 time", "still firing")
    tab.fill_field("Name", "Slow *answers*")
    tab.wait_for_render()
    tab.click_button("Create monitor")
    tab.assert_text_visible("1 monitor, 1 firing", "Last value 4 s from 10 runs")
    [monitor] = api.get(f"{workflow_url}/monitors")["items"]
    assert (monitor["metric"], monitor["threshold"]) == ("latency_p95_ms", 2500)

    tab.click_sidebar_link("Alerts")
    tab.click_link("Monitor fired")
    tab.assert_text_visible("Slow *answers*: p95 latency is 4 s", "Example runs")
    tab.click_link("Open the monitor")
    tab.click_button("Pause")
    tab.assert_text_visible("1 monitor, 0 firing")
    assert api.get(f"{workflow_url}/alerts/{monitor['alert_id']}")["state"] == "resolved"
    tab.click_button("Undo")
    tab.assert_text_visible("Undone.", "1 monitor, 1 firing")
