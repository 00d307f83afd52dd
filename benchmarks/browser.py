"""Renders dashboard pages in Chromium. As a script, it renders them in a loop until stdin is closed."""

import os
import select
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import CHROMIUM

IS_RENDERED_SCRIPT = """() => document.querySelector('[data-test-script-state=notRunning] .stMain .ae')
    && !document.querySelector('[data-testid=stSkeleton], .stVegaLiteChart:not(:has(.marks)),'
        + '.stGraphVizChart:not(:has(.node))')"""
WAIT_FOR_PAINT_SCRIPT = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
ERROR_MESSAGES = ("Could not", "could not be shown", "not responding")


@contextmanager
def open_dashboard(url, credentials, workflow_id):
    """Sign in and yield `render_view(view)`, which returns once the page is painted without an error."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM) as browser,
    ):
        page = browser.new_page(base_url=url, viewport={"width": 1440, "height": 1000})
        page.request.post("/ui/sign-in", form=dict(zip(("username", "password"), credentials, strict=True)))

        def render_view(view):
            page.goto(f"/?tenant_id=bench&workflow_id={workflow_id}&view={view}", wait_until="commit")
            page.wait_for_function(IS_RENDERED_SCRIPT)
            page.evaluate(WAIT_FOR_PAINT_SCRIPT)
            text = page.get_by_test_id("stMain").inner_text()
            is_complete = page.locator("h1").count() and not page.get_by_test_id("stException").count()
            if not is_complete or any(message in text for message in ERROR_MESSAGES):
                raise SystemExit(f"error: {view} failed to render: {text[-300:]}")

        yield render_view


def _lower_process_tree_priority(pid):
    """Linux schedules by session (autogroup) before nice, and Chromium runs in its own session."""
    with suppress(FileNotFoundError):
        time.sleep(0.11)  # the kernel allows ten autogroup changes per second
        Path(f"/proc/{pid}/autogroup").write_text("19")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        _lower_process_tree_priority(child)


if __name__ == "__main__":
    # A real browser runs on another machine, so this one must not compete with the server for CPU.
    os.setsid()
    os.nice(19)
    url, *credentials = (
        os.environ[f"AETHER_MONITORING_{name}"] for name in ("DASHBOARD_URL", "USERNAME", "PASSWORD")
    )
    with open_dashboard(url, credentials, "standard") as render_view:
        _lower_process_tree_priority(os.getpid())
        while not select.select([sys.stdin], [], [], 0)[0]:
            for view in ("workflow", "runs", "experiments"):
                render_view(view)
            print("rendered", flush=True)
