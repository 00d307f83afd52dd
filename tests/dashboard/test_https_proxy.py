"""The dashboard behind a proxy that terminates TLS, and the API reference without a browser prompt."""

import pytest
from playwright.sync_api import expect

from aether_dashboard.session_client import SESSION_COOKIE
from support.browser import DashboardTab
from support.deployment import ADMIN
from support.runs import make_run
from support.stack import start_stack
from support.tls import create_certificate, start_https_proxy


@pytest.fixture
def open_https_tab(chromium):
    tabs = []

    def open_tab(url):
        tabs.append(DashboardTab(chromium.new_page(base_url=url, ignore_https_errors=True), url))
        tabs[-1].page.set_default_timeout(90_000)
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.page.close()
        assert tab.security_violations == []


def test_link_survives_sign_in_and_the_cookie_is_secure(api, tenant, dashboard_url, open_https_tab, tmp_path):
    api.observe_run(make_run(tenant, steps=[{"name": "look_up_order"}]))
    with start_https_proxy(dashboard_url, *create_certificate(tmp_path)) as url:
        tab = open_https_tab(url)
        tab.sign_in(api.create_key("viewer", tenant), tenant_id=tenant, workflow_id="support", run_id="run-0")
        tab.assert_text_visible("look_up_order")
        [cookie] = [cookie for cookie in tab.page.context.cookies() if cookie["name"] == SESSION_COOKIE]
        assert (cookie["secure"], cookie["httpOnly"]) == (True, True)
        tab.click_sidebar_link("Alerts")
        tab.assert_text_visible("No alerts")
        assert tab.page.url.startswith(f"{url}/?")
        tab.click_button("Sign out")
        expect(tab.page.get_by_label("Username")).to_be_visible()
        assert tab.page.url.startswith(url)


def test_first_run_page_under_serve_shows_the_public_address(open_https_tab, migrated_url, tmp_path):
    with (
        start_stack(
            tmp_path / "data", "serve", AETHER_ADMIN_PASSWORD="chosen", AETHER_DATABASE_URL=migrated_url
        ) as stack,
        start_https_proxy(stack.url, *create_certificate(tmp_path)) as url,
    ):
        tab = open_https_tab(url)
        tab.sign_in(("admin", "chosen"))
        tab.assert_text_visible(f"AETHER_MONITORING_DASHBOARD_URL={url}", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE=32")
        tab.click_link("Create an agent key")
        tab.wait_for_render()
        assert tab.page.url.startswith(f"{url}/?view=settings")


def test_api_reference_asks_for_credentials_itself(api, chromium):
    # Swagger UI is on a CDN, which tests do not contact. The replacement displays the specification's title.
    script = "SwaggerUIBundle = ({spec, dom_id}) => document.querySelector(dom_id).append(spec.info.summary)"
    with chromium.new_page(base_url=api.url) as page:
        page.route("https://cdn.jsdelivr.net/**", lambda route: route.fulfill(body=script))
        assert "www-authenticate" not in page.goto("/docs").headers
        page.get_by_label("Username").fill(ADMIN[0])
        page.get_by_label("Password").fill("wrong")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("alert")).to_contain_text("password")
        page.get_by_label("Password").fill(ADMIN[1])
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#reference")).to_contain_text("Monitoring for AI agents")
        expect(page.locator("form")).to_be_hidden()
