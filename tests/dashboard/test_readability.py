"""Every page fits a phone, and shows no internal name or unrounded number."""

import re

from playwright.sync_api import expect

from aether.wire.datasets import RunSelection
from aether.wire.experiments import ExperimentDefinition
from aether_dashboard.layout import DETAIL_VIEWS, VIEWS
from aether_dashboard.urls import build_url
from support import ROOT
from support.dashboard_data import ingest_runs_with_shift
from support.experiments import create_apis, make_result, make_session_runs
from support.runs import make_run

FIND_LAYOUT_DEFECTS = (ROOT / "tests" / "support" / "layout_defects.js").read_text()
# Opens a URL as the Back button does, which is faster than a reload.
SWITCH_VIEW = "(url) => { history.pushState(null, '', url); dispatchEvent(new PopStateEvent('popstate')); }"
# Opens every collapsed element. Code is excluded, because it shows commands and policy keys on purpose.
EXPAND_AND_READ = """(main) => {
  main.querySelectorAll(".ae details").forEach((details) => (details.open = true));
  const blocks = [...main.querySelectorAll(".ae")].map((block) => block.cloneNode(true));
  blocks.forEach((block) => block.querySelectorAll("code").forEach((code) => code.remove()));
  blocks.forEach((block) => block.querySelectorAll("*").forEach((element) => element.append(" ")));
  return blocks.map((block) => block.textContent).join(" ");
}"""
# The test's own names have no underscore, so each match comes from Aether.
INTERNAL_TEXT = re.compile(r"\b[a-z]+(?:_[a-z]+)+\b|\d\.\d*[1-9]\d{4,}")
LONG_NAME = "look-up-the-customers-latest-order-and-its-refund-status"
METADATA = {"llm.invocation.parameters.response.format": {"checkpoint": {"namespace": {"node": LONG_NAME}}}}


def store_records(api, tenant, workflow_url):
    """Store a record of each kind. Returns the queries of the pages that show one."""
    ingest_runs_with_shift(api, tenant)
    api.put(f"{workflow_url}/guardrails/policy", {"max_latency_ms": 3000, "blocked_actions": [LONG_NAME]})
    usage = {"model": "gpt-4o", "input_tokens": 123_456, "output_tokens": 789, "latency_ms": 3046.804874}
    steps = [
        {
            "step_id": "a",
            "name": "answer",
            "kind": "llm",
            "input_payload": "Hi",
            "metadata": METADATA,
            **usage,
        },
        {"name": LONG_NAME, "kind": "tool", "parent_step_id": "a", "status": "failed", "error": "timeout"},
    ]
    api.ingest_runs([make_run(tenant, 90, steps=steps, latency_ms=3046.804874, scores={"quality": 1 / 3})])
    runs = make_session_runs(tenant, "Late", "Which order?", "W17", "Sent.", first_number=100, session_id="s")
    api.ingest_runs(runs)
    run_id = runs[-1]["run_id"]
    datasets, experiments = create_apis(api, tenant)
    datasets.add_runs("refunds", RunSelection(run_ids=[run_id]))
    experiments.create_experiment(ExperimentDefinition(name="fix", dataset="refunds"))
    experiments.add_results("fix", [make_result(run_id, "No.", status="diverged", runs=runs[:1])])
    options = {
        "chosen": {"action": LONG_NAME, "cost": 2, "details": METADATA},
        "alternatives": [{"action": "wait", "cost": 1, "details": {"days": 3}}],
        "replay_payload": {"tool": LONG_NAME, "inputs": {"order": "W17"}, "outputs": METADATA},
    }
    ids = {"tenant_id": tenant, "workflow_id": "support", "run_id": "run-90", "decision_id": "d"}
    api.post("/decisions", ids | options | {"name": "route"})
    return [
        {"view": "alerts", "alert": api.get(f"{workflow_url}/alerts", type="shift")["items"][0]["id"]},
        {"view": "decisions", "decision": "d", "alternative": "0"},
        {"view": "run", "run_id": "run-90"},
        {"view": "session", "session_id": "s"},
        {"view": "dataset", "name": "refunds"},
        {"view": "dataset_case", "name": "refunds", "case": run_id},
        {"view": "dataset_add"},
        {"view": "experiment", "name": "fix"},
        {"view": "experiment_case", "name": "fix", "case": run_id},
    ]


def find_defects(tab):
    tab.wait_for_render()
    internal_texts = INTERNAL_TEXT.findall(tab.main.evaluate(EXPAND_AND_READ))
    return sorted(set(internal_texts)) + tab.page.evaluate(FIND_LAYOUT_DEFECTS)


def test_every_page_and_tab_is_readable_at_390_px(api, tenant, workflow_url, create_tab):
    queries = [*({"view": name} for name in VIEWS), *store_records(api, tenant, workflow_url)]
    assert {query["view"] for query in queries} >= DETAIL_VIEWS.keys()
    tab = create_tab()
    tab.page.set_viewport_size({"width": 390, "height": 844})
    tab.sign_in(api.create_key("operator", tenant), view="none")
    defects = {}
    for query in queries:
        tab.page.evaluate(SWITCH_VIEW, build_url(tenant_id=tenant, workflow_id="support", **query))
        expect(tab.main.locator(f".st-key-view-{query['view']}")).to_be_visible()
        defects[str(query)] = find_defects(tab)
        for label in tab.main.get_by_role("tab", selected=False).all_inner_texts():
            previous_url = tab.page.url
            tab.select_tab(label)
            expect(tab.page).not_to_have_url(previous_url)
            defects[f"{query} {label}"] = find_defects(tab)
    assert {page: found for page, found in defects.items() if found} == {}
