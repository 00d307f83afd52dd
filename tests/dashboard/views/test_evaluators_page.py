"""Trying, saving and deleting an evaluator in a browser."""

from playwright.sync_api import expect

from support.deployment import ADMIN
from support.judge_server import make_completion, serve_judge
from support.runs import make_run

REASON = "![x](https://example.invalid/x.png) **resolved**"


def test_evaluator_is_tried_saved_measured_and_deleted(create_api, create_dashboard, create_tab):
    with serve_judge() as judge:
        api = create_api(**judge.get_settings())
        judge.respond = lambda _: make_completion({"reason": REASON, "value": True})
        api.ingest_runs([make_run("acme", 0, input_payload="Hi")])
        tab, scope = create_tab(create_dashboard(api.url)), {"view": "evaluators", "workflow_id": "support"}
        tab.sign_in(ADMIN, **scope, new="1")
        tab.click_button("Save")
        tab.assert_text_visible("Could not save: Name is required.")
        tab.fill_field("Name", "solved")
        tab.fill_field("What should the judge decide?", "Was it solved?")
        tab.fill_field("Sample (% of runs)", "100")
        tab.click_button("Try on ten runs")
        tab.assert_text_visible(REASON, "Nothing was saved")
        tab.click_button("Save")
        tab.assert_text_visible("Samples 100% of runs")
        api.ingest_runs([make_run("acme", number, input_payload="Hi") for number in (1, 2)])
        api.run_jobs()
        for number in (1, 2):
            api.put(
                f"/workflows/acme/support/runs/run-{number}/feedback", {"scores": {"thumbs": number == 1}}
            )
        tab.open_view(**scope, evaluator="solved")
        tab.assert_text_visible("1 of 2 runs; kappa 0.00", "1 to 2 of 2", REASON)
        tab.select_tab("Edit")
        tab.fill_field("What should the judge decide?", "Was it polite?")
        tab.select_tab("Results")
        tab.assert_text_visible("1 to 2 of 2")
        tab.select_tab("Edit")
        expect(tab.page.get_by_label("What should the judge decide?")).to_have_value("Was it polite?")
        tab.main.get_by_test_id("stPopoverButton").click()
        tab.click_button("Confirm")
        expect(tab.main.get_by_text("No evaluators")).to_be_visible()
