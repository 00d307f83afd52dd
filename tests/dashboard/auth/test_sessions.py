from playwright.sync_api import expect

from support.runs import make_run


def test_revoking_key_ends_open_session(api, tenant, create_tab):
    api.ingest_runs([make_run(tenant)])
    key, tab = api.create_key("viewer", tenant), create_tab()
    tab.sign_in(key)
    api.admin.delete(f"/keys/{key[0]}")
    tab.click_sidebar_link("Runs")
    tab.assert_text_visible("Your session has ended")
    expect(tab.main).not_to_contain_text("run-0")


def test_page_data_is_not_shared_between_tenants(api, tenant, open_as_role, create_tab):
    api.ingest_runs([make_run(tenant, run_id="private-run")])
    open_as_role("viewer", view="runs").assert_text_visible("private-run")
    other_tenant_tab = create_tab()
    other_tenant_tab.sign_in(
        api.create_key("viewer", f"{tenant}-other"), view="runs", tenant_id=tenant, workflow_id="support"
    )
    other_tenant_tab.assert_text_visible("this key is for")
    assert "private-run" not in other_tenant_tab.page.content()
