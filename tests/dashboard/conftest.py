"""Fixtures that run the dashboard in a subprocess and open it in Chromium."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support import CHROMIUM
from support.browser import DashboardTab

TIMEOUT_MS = 90_000


@contextmanager
def start_dashboard(api_url, log_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, log_path.open("w") as log_file:
        command = [sys.executable, "-m", "uvicorn", "aether_dashboard.app:app", "--log-level", "warning"]
        process = subprocess.Popen(
            [*command, "--fd", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | {"AETHER_API_URL": api_url},
            cwd=log_path.parent,
            stdout=log_file,
            stderr=log_file,
        )
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.wait()
    assert "Traceback" not in log_path.read_text(), log_path.read_text()


@pytest.fixture(scope="session")
def dashboard_url(api, tmp_path_factory):
    """The URL of a dashboard connected to `api`."""
    with start_dashboard(api.url, tmp_path_factory.mktemp("dashboard") / "log") as url:
        yield url


@pytest.fixture
def create_dashboard(tmp_path):
    """A factory that starts a dashboard for `api_url` and returns its URL."""
    with ExitStack() as stack:
        yield lambda api_url: stack.enter_context(start_dashboard(api_url, tmp_path / "log"))


# Module-scoped because Playwright keeps an event loop running in this thread, which breaks asyncio tests.
@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        pytest.skip("neither chromium-headless-shell nor chromium is on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        # --disable-gpu avoids emulating OpenGL.
        playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]) as browser,
    ):
        yield browser


@pytest.fixture
def create_tab(chromium, dashboard_url):
    """A factory for tabs without cookies. Teardown asserts that no tab recorded a security violation."""
    tabs = []

    def open_tab(url=dashboard_url):
        page = chromium.new_page(base_url=url, viewport={"width": 1440, "height": 1000})
        page.set_default_timeout(TIMEOUT_MS)
        tabs.append(DashboardTab(page, url))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.page.close()
    assert [violation for tab in tabs for violation in tab.security_violations] == []


@pytest.fixture
def open_as_role(create_tab, api, tenant):
    """A factory that signs in with a new `role` key for `tenant` and opens the workflow `support`."""

    def open_tab(role, **query):
        tab = create_tab()
        key = api.create_key(role, tenant)
        tab.sign_in(key, **{"tenant_id": tenant, "workflow_id": "support"} | query)
        return tab

    return open_tab
