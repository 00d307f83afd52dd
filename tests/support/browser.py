"""A Playwright page object for the dashboard."""

from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect

from support.deployment import wait_until


class DashboardTab:
    """One browser tab. `security_violations` records external requests, CSP violations and dialogs."""

    def __init__(self, page, base_url):
        self.page = page
        self.main = page.get_by_test_id("stMain")
        self.security_violations = []
        self._allowed_url_prefixes = (base_url, "data:", "blob:")
        page.on("request", self._record_external_request)
        page.on("console", self._record_csp_violation)
        page.on("dialog", self._record_dialog)

    def _record_external_request(self, request):
        if not request.url.startswith(self._allowed_url_prefixes):
            self.security_violations.append(request.url)

    def _record_csp_violation(self, message):
        # A request that the content security policy blocked appears only in the console.
        if "Content Security" in message.text:
            self.security_violations.append(message.text)

    def _record_dialog(self, dialog):
        self.security_violations.append(dialog.message)
        dialog.dismiss()

    def sign_in(self, credentials, **query):
        username, password = credentials
        self.page.goto(f"/?{urlencode(query)}")
        self.page.get_by_label("Username").fill(username)
        self.page.get_by_label("Password").fill(password)
        self.page.get_by_role("button", name="Sign in").click()
        self.wait_for_render()

    def open_view(self, **query):
        self.page.goto(f"/?{urlencode(query)}")
        self.wait_for_render()

    def wait_for_render(self):
        expect(self.main.locator(".ae").first).to_be_visible()
        expect(self.page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
        expect(self.page.get_by_test_id("stSkeleton")).to_have_count(0)
        assert not self.page.get_by_test_id("stException").count()

    @property
    def query(self):
        return {name: values[-1] for name, values in parse_qs(urlsplit(self.page.url).query).items()}

    def assert_text_visible(self, *texts):
        for text in texts:
            expect(self.main.get_by_text(text).filter(visible=True).first).to_be_visible()
        self.wait_for_render()

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def click_button(self, name):
        self.get_button(name).click()

    def click_link(self, name):
        self.main.get_by_role("link", name=name).first.click()

    def click_sidebar_link(self, name):
        self.page.get_by_test_id("stSidebar").get_by_role("link", name=name).click()

    def select_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def fill_field(self, label, text):
        field = self.page.get_by_label(label, exact=True)
        field.fill(text)
        field.blur()

    def select_option(self, label, option):
        field = self.page.get_by_role("combobox", name=label, exact=True)
        items = self.page.get_by_role("option", name=option)

        def click_option():
            # A layout shift, such as an expander opening, closes the dropdown.
            if field.get_attribute("aria-expanded") != "true":
                field.click()
                field.clear()
                field.fill(option)
            # One step in the page, so that the dropdown cannot close between the lookup and the click.
            return items.evaluate_all("([item]) => { item?.click(); return Boolean(item); }")

        field.click()
        field.fill(option)
        wait_until(click_option, seconds=90)
        field.blur()
