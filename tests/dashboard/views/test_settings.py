import httpx

from support.archived_runs import ArchivedTenant
from support.webhooks import ROUTING_KEY, enqueue_events


def test_admin_creates_and_revokes_key_and_sets_retention(api, tenant, open_as_role):
    tab = open_as_role("admin", view="settings")
    tab.click_button("Create key")
    tab.assert_text_visible("Name is required.")
    tab.fill_field("Name", "billing bot")
    tab.get_button("Create key").dblclick()
    tab.assert_text_visible("AETHER_MONITORING_PASSWORD")
    _, url, username, password = (
        line.partition("=")[2] for line in tab.main.locator("code").inner_text().strip().splitlines()
    )
    assert httpx.get(f"{url}/me", auth=(username, password)).json()["tenant_id"] == tenant
    tab.select_option("Revoke a key", "billing bot")
    assert [key["name"] for key in api.get("/keys", tenant_id=tenant)["items"]].count("billing bot") == 1
    tab.page.get_by_role("button", name="Revoke").last.click()
    tab.click_button("Confirm")
    tab.assert_text_visible("Its sessions have ended")
    assert api.create_client((username, password)).get("/me").status_code == 401
    tab.select_tab("Retention")
    tab.fill_field("Days to keep", "90")
    tab.main.get_by_text("This cannot be undone").click()
    tab.click_button("Save")
    tab.assert_text_visible("Runs are deleted after 90 days")
    tab.click_button("Turn off retention")
    tab.assert_text_visible("Runs are kept indefinitely")
    assert api.get(f"/tenants/{tenant}/retention")["days"] is None


def test_admin_sets_the_archive(archive_api, s3_server, tenant, create_tab, create_dashboard):
    archive = ArchivedTenant(archive_api, s3_server, tenant)
    archive.ingest_turns(2)
    tab = create_tab(create_dashboard(archive_api.url))
    tab.sign_in(archive_api.create_key("admin", tenant), view="settings", tab="archive")
    tab.fill_field("Days before archiving", "30")
    tab.click_button("Save")
    tab.assert_text_visible("Runs are archived after 30 days")
    tab.assert_text_visible("Waiting: 2 runs")
    archive.run_job()
    tab.click_button("Turn off archiving")
    tab.assert_text_visible("The archive has 2 runs in")
    assert archive.get_status()["days"] is None


def test_operator_adds_tests_and_deletes_webhook(api, tenant, open_as_role):
    tab = open_as_role("operator", view="settings")
    tab.select_option("Format", "PagerDuty")
    tab.fill_field("Integration key", ROUTING_KEY)
    tab.fill_field("URL", f"{api.url}/nothing-here")
    tab.fill_field("Headers", "Host: example")
    tab.click_button("Add webhook")
    tab.assert_text_visible(
        "Could not add the webhook: Headers: header 1 has a name that Aether or HTTP reserves"
    )
    tab.fill_field("Headers", "X-Team: support")
    tab.select_option("Severity", "Medium and above")
    tab.click_button("Add webhook")
    tab.assert_text_visible("whsec_", f"No run has come from the tenant {tenant}")
    tab.click_button("Add webhook")
    tab.assert_text_visible("enter the integration key")
    [webhook] = api.get("/webhooks", tenant_id=tenant)["items"]
    assert (webhook["all_events"], webhook["min_severity"]) == (True, "medium")
    for summary in ("first event", "second event"):
        enqueue_events(api, tenant, "incident", summary, environment="prod")
    api.run_jobs()
    tab.click_link(f"key …{ROUTING_KEY[-4:]}")
    tab.click_button("Send a test")
    tab.assert_text_visible(
        "failed", "404", "failing", "first event", "second event", "X-Team", "1 to 2 of 2"
    )
    tab.page.get_by_role("button", name="Delete").click()
    tab.click_button("Confirm")
    tab.assert_text_visible("No webhooks yet")
    assert api.get("/webhooks", tenant_id=tenant)["items"] == []
