from playwright.sync_api import expect

from aether.wire.history import RunSummary
from aether_dashboard.views.run import compute_page_offsets, select_typical_run_id
from support.runs import make_run, make_tool_step


def test_long_run_is_paginated_and_violation_links_to_its_step(api, tenant, workflow_url, open_as_role):
    api.put(f"{workflow_url}/guardrails/policy", {"blocked_actions": ["wire"]})
    steps = [make_tool_step(f"read_{index % 7}", page=index) | {"latency_ms": 5} for index in range(2000)]
    steps[1734] = make_tool_step("wire", amount=2**64 + 1)
    api.ingest_runs([make_run(tenant, steps=steps), make_run(tenant, 1, steps=steps[:1734] + steps[1735:])])
    tab = open_as_role("viewer", run_id="run-0")
    expect(tab.main.locator("details.step")).to_have_count(100)
    tab.click_link("Go to step")
    expect(tab.main.locator("details.step[open]")).to_contain_text("18446744073709551617")
    expect(tab.main.locator("details.step[open]")).to_be_in_viewport()
    tab.fill_field("Find a step", "wire")
    expect(tab.main.locator("details.step")).to_have_count(1)
    tab.select_tab("Diff")
    tab.assert_text_visible("1 added, 1,999 same", "Only in this run")


def test_score_comment_is_shown_as_text(api, tenant, open_as_role):
    score = make_run(tenant) | {"name": "tone", "value": 0, "comment": "<b>Too curt</b>"}
    api.post("/api/ingest", {"runs": [make_run(tenant)], "scores": [score]}, assess=True)
    tab = open_as_role("viewer", run_id="run-0", tab="details")
    tab.assert_text_visible("Comment: tone", "<b>Too curt</b>")


def test_typical_run_is_newest_compliant_run_with_most_common_step_count():
    rows = [
        ("current", 3, None),
        ("violating", 3, "warn"),
        ("long", 9, "pass"),
        ("typical", 3, "pass"),
        ("older", 3, None),
    ]
    candidates = [
        RunSummary.model_construct(run_id=run_id, step_count=step_count, guardrail_verdict=verdict)
        for run_id, step_count, verdict in rows
    ]
    assert select_typical_run_id(candidates, "current") == "typical"
    assert select_typical_run_id(candidates[:2], "current") is None


def test_focused_step_gets_extra_page_that_starts_just_before_it():
    assert compute_page_offsets(250, 140) == ([0, 100, 138, 200], 138)
    assert compute_page_offsets(20, 3) == ([0], 0)


def test_retried_run_opens_at_its_latest_attempt_and_links_to_the_earlier_one(api, tenant, open_as_role):
    steps = [make_tool_step("first_tool"), make_tool_step("second_tool")]
    api.ingest_runs([make_run(tenant, index, run_id="job", steps=[step]) for index, step in enumerate(steps)])
    tab = open_as_role("viewer", run_id="job")
    tab.assert_text_visible("This is attempt 2 of 2.", "second_tool")
    tab.main.get_by_role("link", name="Attempt 1").click()
    tab.assert_text_visible("This is attempt 1 of 2.", "first_tool")
