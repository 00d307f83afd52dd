import subprocess
import sys

from playwright.sync_api import expect

from aether.client import workflow_path
from support.runs import make_run, make_tool_step


def test_config_file_cannot_override_streamlit_options(tmp_path):
    (tmp_path / ".streamlit").mkdir()
    (tmp_path / ".streamlit/config.toml").write_text('[client]\nshowErrorDetails = "full"')
    options = "map(streamlit.get_option, ('browser.gatherUsageStats', 'client.showErrorDetails'))"
    program = f"import aether_dashboard.app, streamlit; print(*{options})"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "False none\n"


def test_untrusted_text_is_escaped_on_every_page(api, tenant, create_tab, dashboard_url):
    text = f'![x]({dashboard_url}/ui/leak) <img src="/ui/leak"> **b** \\N" &amp;'
    workflow_ids = {"tenant_id": tenant, "workflow_id": text}

    def make_hostile_run(index, suffix):
        text_fields = dict.fromkeys(
            ("model", "prompt_name", "prompt_version", "error", "prompt_text"), text + suffix
        )
        step = (
            make_tool_step(text + suffix, **{text: text})
            | text_fields
            | {"input_tokens": 5, "output_tokens": 5}
        )
        fields = dict.fromkeys(("environment", "session_id", "user_id", "error", "input_payload"), text)
        return make_run(
            tenant, index, workflow_id=text, **fields, run_id=f"{text}{index}", steps=[step], scores={text: 1}
        )

    path = workflow_path(*workflow_ids.values())
    api.put(f"{path}/guardrails/policy", {"blocked_actions": [f"{text}2"], "description": text})
    api.ingest_runs([make_hostile_run(index, "1" if index < 40 else "2") for index in range(60)])
    options = {
        "chosen": {"action": text, "cost": 2},
        "alternatives": [{"action": text, "cost": 1, text: text}],
    }
    api.post(
        "/decisions", workflow_ids | options | {"decision_id": text, "name": text, "run_id": f"{text}40"}
    )
    (alert,) = api.get(f"{path}/alerts", type="shift")["items"]
    tab, leak_requests = create_tab(), []
    tab.page.on(
        "request",
        lambda request: "/ui/leak" in request.url.partition("?")[0] and leak_requests.append(request.url),
    )
    tab.sign_in(api.create_key("admin", tenant))
    views = [
        {"view": "experiments"},
        {"view": "alerts", "alert": alert["id"]},
        *({"view": "workflow", "tab": name} for name in ("time", "facts", "cost")),
        {"view": "runs", "tool": f"{text}1"},
        *({"run_id": f"{text}40", "tab": name} for name in ("transcript", "steps", "diff", "details")),
        {"view": "sessions"},
        {"view": "session", "session_id": text},
        {"view": "compare"},
        {"view": "decisions", "decision": text, "alternative": 0},
        *({"view": "guardrails", "tab": name} for name in ("policy", "versions", "incidents", "waivers")),
        {"view": "audit", "tab": "log"},
        {"view": "workflow", "tab": "graph"},
    ]
    for view in views:
        tab.open_view(**workflow_ids, **view)
        tab.assert_text_visible(text)
        assert tab.page.locator("img[src*=leak], a[href$='/ui/leak'], strong").count() == 0, view
    expect(tab.page.locator(".stGraphVizChart .node text", has_text="![x](").first).to_be_visible()
    tab.page.get_by_role("combobox", name="Current workflow").click()
    expect(tab.page.get_by_role("option")).to_have_text(text)
    tab.open_view(**workflow_ids, view="workflow")
    tab.page.locator(".stVegaLiteChart .mark-rule.role-mark line").first.dispatch_event("pointermove")
    expect(tab.page.locator("#vg-tooltip-element")).to_contain_text(text)
    assert leak_requests == []


def test_pages_render_after_referenced_runs_are_deleted(api, tenant, workflow_url, open_as_role):
    api.put(f"{workflow_url}/guardrails/policy", {"blocked_actions": ["refund"]})
    steps = [
        [make_tool_step("lookup" if index < 40 else "refund") | {"model": f"m{index // 40}"}]
        for index in range(60)
    ]
    api.ingest_runs(
        [make_run(tenant, index, user_id="deleted-user", steps=steps[index]) for index in range(60)]
    )
    (alert,) = api.get(f"{workflow_url}/alerts", type="shift")["items"]
    api.admin.delete(f"/tenants/{tenant}/users/deleted-user").raise_for_status()
    tab = open_as_role("operator", view="alerts", alert=alert["id"])
    tab.assert_text_visible("Since a deleted run")
    for view, expected_text in [
        ({"view": "experiments"}, "never"),
        ({"view": "workflow"}, "No runs were assessed"),
        ({"view": "workflow", "tab": "graph"}, "No run has used"),
        ({"view": "compare"}, "Choose two"),
        ({"view": "try_it"}, "Payload"),
        ({"run_id": "run-40"}, "This run is not stored"),
    ]:
        tab.open_view(tenant_id=tenant, workflow_id="support", **view)
        tab.assert_text_visible(expected_text)
