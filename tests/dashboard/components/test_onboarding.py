import os
import subprocess
import sys

from playwright.sync_api import expect

from support import UV
from support.stack import start_stack


def test_empty_deployment_shows_onboarding_and_seeds_demo(tenant, api, create_tab):
    tab = create_tab()
    tab.sign_in(api.create_key("operator", tenant))
    tab.assert_text_visible("Send your first run", "pip install", "aether.instrument()")
    expect(tab.main).to_contain_text(f"AETHER_MONITORING_DASHBOARD_URL={api.url}")
    for view, expected_text in {
        "Alerts": "No alerts",
        "Decisions": "No decisions",
        "Overview": "Record a run",
    }.items():
        tab.click_sidebar_link(view)
        tab.assert_text_visible(expected_text)
    tab.click_link("Seed the demo")
    tab.click_button("Seed the demo")
    tab.assert_text_visible("Download CSV", "simulated")


def test_commands_install_the_sdk_in_a_new_environment_and_record_a_run(tenant, api, create_tab, tmp_path):
    tab = create_tab()
    tab.sign_in(api.create_key("viewer", tenant))
    expect(tab.main.locator("pre")).to_have_count(4)
    install_command, exports, program, _ = tab.main.locator("pre").all_inner_texts()
    username, password = api.create_key("agent", tenant)
    (tmp_path / "agent.py").write_text(program)
    script = [
        f"{UV} venv -q --python {sys.executable} && . .venv/bin/activate",
        f"{UV} {install_command}",
        exports.replace("=USERNAME", f"={username}").replace("=PASSWORD", f"={password}"),
        "python agent.py",
    ]
    environment = os.environ | {"AETHER_DATA_DIR": str(tmp_path / "data"), "PYTHONPATH": ""}
    subprocess.run(["bash", "-ec", "\n".join(script)], cwd=tmp_path, env=environment, check=True)
    (run,) = api.get(f"/workflows/{tenant}/my-agent/history")["items"]
    assert run["step_count"] == 1
    installed_names = {path.name for path in tmp_path.glob(".venv/lib/*/site-packages/*")}
    assert not installed_names & {"aether_ingest", "aether_dashboard", "streamlit"}


def test_onboarding_under_serve_uses_browser_origin_as_api_url(create_tab, migrated_url, tmp_path):
    with start_stack(
        tmp_path / "data", "serve", AETHER_ADMIN_PASSWORD="chosen", AETHER_DATABASE_URL=migrated_url
    ) as stack:
        url = stack.url.replace("127.0.0.1", "localhost")
        tab = create_tab(url)
        tab.sign_in(("admin", "chosen"))
        tab.assert_text_visible("Send your first run", f"AETHER_MONITORING_DASHBOARD_URL={url}")
